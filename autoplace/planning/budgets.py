"""How much memory each device offers."""

import contextlib
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from autoplace.errors import PlacementError
from autoplace.hardware.amounts import free_and_total, read_amounts, total_of
from autoplace.hardware.devices import (
    CPU,
    accelerator_type,
    accelerators,
    device_count,
    rank_variable,
)
from autoplace.text.lists import listed
from autoplace.text.sizes import format_size

RESERVE = 0.05  # of a device, for fragmentation. Free memory is measured with the context already in place.
MARGIN = 0.08  # of a device, for both. On 24 GiB, that is half a GiB of context and the reserve.
ABOUT_MARGIN = f"a margin of {MARGIN:.0%} of each device for the driver's context and the allocator's fragmentation"


class Budget(NamedTuple):
    nbytes: int
    reserve: int = 0  # already taken off `nbytes`


def read_budgets(max_memory: object, held: Mapping[torch.device, int]) -> dict[torch.device, Budget]:
    """Budgets in the order in which to fill them. `held` is what the model's weights take up at present."""
    if max_memory is None:
        measured = {device: _measure(device, held.get(device, 0)) for device in own_devices() or [CPU]}
        if rank_variable("WORLD_SIZE", default=1) > 1:
            # DistributedDataParallel needs every rank to cut at the same place. Equal budgets do, whatever their size.
            return dict.fromkeys(measured, min(measured.values()))
        return measured
    budgets = {device: Budget(nbytes) for device, nbytes in read_amounts(max_memory, own_devices).items()}
    if not budgets:
        raise PlacementError(
            f"max_memory={max_memory!r} names no device. Give a dict such as {{0: '32GiB', 1: '32GiB'}}."
        )
    if len(kinds := {device.type for device in budgets} - {"cpu"}) > 1:
        raise PlacementError(f"max_memory mixes {' and '.join(sorted(kinds))} devices. Plan for one kind.")
    return budgets


def with_margin(need: int) -> int:
    """The size of a device that has room for `need`."""
    return math.ceil(need / (1 - MARGIN))


def lack_of_margin(budgets: Mapping[torch.device, Budget]) -> str | None:
    """A warning of given budgets that take nearly all of a device that is here."""
    tight = []
    for device, budget in budgets.items():
        if not budget.reserve and device in accelerators():
            with contextlib.suppress(PlacementError):
                total = total_of("100%", device)
                if budget.nbytes > total - int(total * RESERVE):
                    tight.append(f"{format_size(budget.nbytes)} of the {format_size(total)} on {device}")
    if not tight:
        return None
    return (
        f"A budget of {listed(tight)} leaves no margin, so a plan that fills it can run out of memory. "
        f"Give '{1 - MARGIN:.0%}', which leaves {ABOUT_MARGIN}."
    )


def host_budget(budgets: Mapping[torch.device, Budget], held: int) -> Budget | None:
    """This process's share of the host's memory, unless the plan is for another machine."""
    if not set(budgets) <= {CPU, *accelerators()}:
        return None
    free, total = free_and_total(CPU)
    ranks, reserve = max(rank_variable("LOCAL_WORLD_SIZE", default=1), 1), int(total * RESERVE)
    return Budget(max(min(free // ranks + held, total // ranks) - reserve // ranks, 0), reserve // ranks)


def own_devices() -> list[torch.device]:
    """This process's accelerators: all of them, or its share of the node's under torchrun."""
    kind = accelerator_type()
    if kind is None:
        return []
    count, ranks = device_count(kind), max(rank_variable("LOCAL_WORLD_SIZE", default=1), 1)
    rank = rank_variable("LOCAL_RANK", default=0) if ranks > 1 else 0
    if rank >= ranks or count < ranks:
        raise PlacementError(
            f"This is local rank {rank} of {ranks}, and the node's {count} {kind} devices leave it no share. "
            f"Start at most {count} processes on the node, or name this one's devices in max_memory."
        )
    share = count // ranks
    return [torch.device(kind, index) for index in range(rank * share, (rank + 1) * share)]


def _measure(device: torch.device, held: int) -> Budget:
    free, total = free_and_total(device)
    reserve = int(total * RESERVE)
    return Budget(max(min(free + held, total) - reserve, 0), reserve)
