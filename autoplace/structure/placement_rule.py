"""Where a module and an operator run. The runtime asks about real devices, and the planner about planned ones."""

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import nn

from autoplace._torch import tensor_api
from autoplace.hardware.devices import CPU

Device = TypeVar("Device", bound=Hashable)


class Claim(NamedTuple):
    """One tensor's say in where an operator runs."""

    nbytes: int
    is_anchor: bool


def choose_home(
    own: Sequence[Device], with_descendants: Collection[Device], own_may_travel: bool = False
) -> Device | None:
    """The device to which a module's inputs go. Without one, they stay where they are."""
    if own and not own_may_travel:
        return own[0]
    return next(iter(with_descendants)) if len(with_descendants) == 1 else None


def may_travel(own_values: int, values_below: int) -> bool:
    """Whether operator repair should fetch a parent's own weights, as a lighter load than its inputs would be."""
    return own_values < values_below


def is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(tensor_api.view_base(tensor), nn.Parameter)


def claim_of(tensor: torch.Tensor) -> Claim:
    """A weight anchors an operator, unless it is a single number."""
    return Claim(tensor.numel() * tensor.element_size(), tensor.numel() > 1 and is_weight(tensor))


def choose_device(claims: Sequence[tuple[Device, Claim]], preferred: object) -> Device | torch.device:
    """Where most bytes of the anchors are, else the accelerator with most bytes of all.

    A weight on the host anchors nothing that outweighs it. Less crosses that way, and the result stays off the CPU.
    """
    on_accelerators = [each for each in claims if each[0] != CPU]
    outweighing = sum(claim.nbytes for _, claim in on_accelerators)
    anchors = [(x, claim) for x, claim in claims if claim.is_anchor and (x != CPU or claim.nbytes >= outweighing)]
    held: dict[Device, int] = {}
    for device, claim in anchors or on_accelerators:
        held[device] = held.get(device, 0) + claim.nbytes
    return max(held, key=lambda device: (held[device], device == preferred), default=CPU)
