"""Amounts of memory for devices, as people write them. They mean the same to `plan`, `enable` and the command."""

import numbers
import re
from collections.abc import Callable, Mapping
from fractions import Fraction

import torch

from autoplace.errors import PlacementError
from autoplace.hardware import host_memory
from autoplace.hardware.devices import CPU, existing_device, parse_device
from autoplace.text.sizes import NUMBER, parse_size

FEWEST_BYTES = 1024  # a smaller number in text has surely lost its unit
_LARGEST = 2**53  # the planner's search counts bytes in doubles


def read_amounts(given: object, cards: Callable[[], list[torch.device]]) -> dict[torch.device, int]:
    """The bytes for each device, in the order given.

    `given` is a dict, a list, one amount, or text such as `16GiB,24GiB` or `0=24GB,2=90%,cpu=64GiB`. If one amount
    without a name is all that it says of the cards, that is for each of `cards()`, or for card 0 if there are none.
    """
    entries = _entries(given)
    of_cards = [entry for entry in entries if entry[0] is None or plannable_device(entry[0]) != CPU]
    is_for_each = len(of_cards) == 1 and of_cards[0][0] is None
    amounts: dict[torch.device, int] = {}
    following = 0  # the index for the next amount without a name
    for name, amount in entries:
        named = plannable_device(following if name is None else name)
        for device in (name is None and is_for_each and cards()) or [named]:
            if device in amounts:
                raise PlacementError(f"{device} has two budgets, the second as {name or amount!r}. Keep one.")
            amounts[device] = parse_amount(amount, device)
            if isinstance(given, str) and str(amount).strip().isdecimal() and 0 < amounts[device] < FEWEST_BYTES:
                raise PlacementError(f"{amount} has no unit. Write {amount}GiB, and decimals with a point: 31.5GiB.")
        following = following if named == CPU else named.index + 1
    return amounts


def _entries(given: object) -> list[tuple[object, object]]:
    """Each amount, after its device's name or None."""
    if isinstance(given, Mapping):
        return [("None" if name is None else name, amount) for name, amount in given.items()]
    if isinstance(given, str):
        return [(name or None, amount) for name, _, amount in (entry.rpartition("=") for entry in given.split(","))]
    return list(enumerate(given)) if isinstance(given, (list, tuple)) else [(None, given)]


def plannable_device(name: object) -> torch.device:
    if str(name).strip().lower() in ("disk", "meta"):
        raise PlacementError(
            f"Nothing can compute on {name!r}, so a plan cannot use it. To offload weights, use accelerate's "
            "infer_auto_device_map and dispatch_model."
        )
    device = parse_device(name)
    return device if device == CPU else torch.device(device.type, device.index or 0)


def parse_amount(amount: object, device: torch.device) -> int:
    nbytes = None
    if isinstance(amount, numbers.Real) and not isinstance(amount, bool):
        # A fraction such as 0.9 or 31.5 was not meant as bytes.
        if amount < _LARGEST and not amount < 0 and (float(amount).is_integer() or float(amount) > 2**10):
            nbytes = int(float(amount))
    elif isinstance(amount, str) and (share := re.fullmatch(NUMBER + "%", amount.strip())):
        nbytes = int(Fraction(share[1]) * total_of(amount, device) / 100) if Fraction(share[1]) <= 100 else None
    elif isinstance(amount, str):
        nbytes = parse_size(amount)
    if nbytes is None or nbytes >= _LARGEST:
        raise PlacementError(
            f"{amount!r} is not an amount of memory for {device}. "
            "Give bytes, or text such as '32GiB', '31.5 GB' or '90%'. To name a card, write '0=32GiB'."
        )
    return nbytes


def total_of(amount: str, device: torch.device) -> int:
    try:
        backend = torch.get_device_module(existing_device(device).type)
        if hasattr(backend, "get_device_properties"):  # unlike free memory, these are read without a context
            return int(backend.get_device_properties(device.index).total_memory)
        return free_and_total(device)[1]
    except PlacementError:
        raise PlacementError(
            f"{amount!r} is a share of {device}, whose memory cannot be read here. Give a size such as '32GiB'."
        ) from None


def free_and_total(device: torch.device) -> tuple[int, int]:
    if device == CPU:
        return host_memory.free_bytes(), host_memory.total_bytes()
    try:
        free, total = torch.accelerator.get_memory_info(device.index)
        cached = torch.accelerator.memory_reserved(device.index) - torch.accelerator.memory_allocated(device.index)
        # A hole in a segment that is partly in use cannot be given back, or joined to another.
        cached -= torch.accelerator.memory_stats(device.index).get("inactive_split_bytes.all.current", 0)
    except RuntimeError as error:
        raise PlacementError(
            f"The memory of {device} cannot be read ({error}). Give it, as in max_memory={{{device.index}: '32GiB'}}."
        ) from error
    return free + cached, total
