"""Whether copies between devices arrive, which a faulty driver or IOMMU prevents."""

import contextlib
import itertools
from collections.abc import Iterable

import torch

from autoplace._torch import operator_api
from autoplace.errors import PlacementError
from autoplace.hardware.devices import CPU, is_accelerator

REMEDY = (
    "This is a fault of the machine, and any program that uses both devices gets wrong results. Update the driver, "
    "and turn off the IOMMU (VT-d, AMD-Vi) and PCIe ACS in the firmware. Until then, use one of the devices."
)
_probes = itertools.count(1)
_checked: set[tuple[torch.device, torch.device]] = set()


def delivers(source: torch.device, target: torch.device, count: int = 16) -> bool:
    # New values each time, so that what an earlier probe left in memory cannot pass for them.
    sent = torch.arange(count, dtype=torch.int32, device=CPU) + next(_probes)
    return torch.equal(sent.to(source).to(target).cpu(), sent)


def check_links(devices: Iterable[torch.device]) -> None:
    for source, target in itertools.permutations(sorted(filter(is_accelerator, set(devices)), key=str), 2):
        _check_link(source, target)


def check_once(source: torch.device, target: torch.device) -> None:
    """Before a copy. It is quick for a link that has been checked, and for what is no link between two cards."""
    if (source, target) in _checked or source == target or source.type != target.type:
        return
    if is_accelerator(source):
        with operator_api.unobserved():
            _check_link(source, target)


def _check_link(source: torch.device, target: torch.device) -> None:
    with contextlib.suppress(torch.OutOfMemoryError):  # the copy that comes next reports a full device better
        if not delivers(source, target):
            raise PlacementError(f"A copy from {source} to {target} arrived with other values. {REMEDY}")
        _checked.add((source, target))
