"""The memory that the user allows each device, and the devices that this process may use."""

import torch

from autoplace.errors import PlacementError
from autoplace.hardware.amounts import FEWEST_BYTES, read_amounts
from autoplace.hardware.devices import accelerators, existing_device, local_device, rank_variable
from autoplace.launch.settings import missing_unit

Limits = dict[int | None, int]  # by an accelerator's index, and None stands for the host


def read(memory: object) -> Limits:
    """The limits of `enable(memory=...)`, for devices that must be here."""
    if memory is None:
        return {}
    amounts = read_amounts(memory, accelerators)
    if isinstance(memory, str) and (complaint := missing_unit(memory)):
        raise PlacementError(complaint)
    for device, nbytes in amounts.items():
        existing_device(device)
        if not nbytes:
            hint = "leave it out" if device.type == "cpu" else "name only the other devices"
            raise PlacementError(f"A limit of 0 leaves no memory on {device}. Give a size such as 16GiB, or {hint}.")
        if nbytes < FEWEST_BYTES:
            raise PlacementError(f"{nbytes} bytes is too little for {device}. Give a unit, as in '{nbytes}GiB'.")
    return {device.index: nbytes for device, nbytes in amounts.items()}


def own_accelerators(limits: Limits) -> list[torch.device]:
    """Those that the limits name, or else all. A replica has one: DistributedDataParallel fixes where gradients are."""
    present = accelerators()
    if present and rank_variable("WORLD_SIZE", default=1) > 1:
        return [local_device()]
    return [device for device in present if device.index in limits] or present
