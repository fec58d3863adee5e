"""Where a module runs. Its weights may be stored elsewhere, if something fetches them for each call."""

import dataclasses
import operator
import weakref
from typing import Any

import torch
from torch import nn

from autoplace._torch import module_api
from autoplace.streaming import Block, BlockOrder


def compute_devices(module: nn.Module, fetched_to: torch.device | None) -> list[torch.device]:
    """Where each of a module's own weights computes, parameters first."""
    devices = [fetched_to or weight.device for weight in module_api.own_weights(module) if weight is not None]
    return [device for device in devices if device.type != "meta"]


@dataclasses.dataclass(slots=True)
class ModuleScan:
    """What `scanner.py` found in a module and its descendants."""

    skip_keys: frozenset[str] = frozenset()
    fetched_to: torch.device | None = None
    block: Block | None = None  # the streamed module that this is, or is in
    hides_weight: bool = False
    block_orders: frozenset[BlockOrder] = frozenset()  # of all the streamed blocks in it
    home: torch.device | None = None
    devices: frozenset[torch.device] = frozenset()
    weight_values: int = 0
    holds_user_code: bool = False
    is_simple: bool = False  # made of torch.nn's own layers alone, which run about one operator each
    holds_reader_of_lengths: bool = False
    unwatchable: bool = False
    is_encoder_layer: bool = False  # torch's, whose result may need zeros at padded positions
    fetches: bool = False  # it has a layer on the host that may send its own weights to its inputs
    # One weight that is stored at home, as its owner, store and key. The store too, if the owner is this module.
    sample_weight: tuple[weakref.ref[Any], int, str] | None = None
    own_store: dict[str, Any] | None = None
    own_key: str = ""
    # Every descendant and weight. Only a module at which a scan began has it.
    snapshot: tuple[list[weakref.ref[Any]], object] | None = None

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """The second release saved whole scans. All but these two fields are found again at the first call."""
        ModuleScan.__init__(self, state[1]["skip_keys"], block=state[1]["block"])

    def has_left_home(self) -> bool:
        """A quick look at one weight, which catches a block that is swapped in during a forward pass."""
        if self.sample_weight is None:
            return False
        reference, index, key = self.sample_weight
        owner = reference()
        weight = None if owner is None else module_api.weight_at(owner, index, key)
        return weight is None or bool(weight.device != self.home)

    def has_changed(self) -> bool:
        """A full look at every weight and child."""
        if self.snapshot is None:
            return True
        modules = list(map(operator.call, self.snapshot[0]))
        return None in modules or module_api.layout(modules) != self.snapshot[1]
