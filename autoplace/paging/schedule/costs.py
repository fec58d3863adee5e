"""How long a device takes to compute and to copy. A rough answer serves, since it only times the uploads."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from autoplace._torch import operator_api
from autoplace.hardware.devices import CPU
from autoplace.transfer import speeds
from autoplace.transfer.speeds import Product, Speeds

Count = Callable[[Sequence[Any]], int]  # from an operator's arguments to its floating-point operations

_USUAL = Speeds(link=12e9, flops=50e12)  # for a device that is too full to be measured
_LARGE_PRODUCT = Product(torch.float16, 4096, 4096, 4096)
_TRAFFIC = 1 / 15  # the time to make a byte on a device, over the time to upload one
_measured: dict[torch.device, Speeds] = {}


def rates_of(device: torch.device, given: Mapping[str, float], capacity: int) -> Speeds:
    """What the user gave, and for the rest what the device is measured to do, once for the process."""
    if not {"link", "flops"} <= given.keys() and device not in _measured:
        room = max(min(capacity // 128, 32 << 20), 1)
        with contextlib.suppress(RuntimeError), operator_api.unobserved():
            link = speeds.bytes_per_second(CPU, device, room)
            _measured[device] = Speeds(link, speeds.flops_per_second(device, _LARGE_PRODUCT, room))
    found = _measured.get(device, _USUAL)
    return Speeds(given.get("link", found.link), given.get("flops", found.flops))


def seconds_to_make(nbytes: int, rates: Speeds) -> float:
    return _TRAFFIC * nbytes / rates.link


def flop_counter(name: str) -> Count | None:
    """How to count the work of the ATen operator with this name. None for those that mostly move bytes."""
    if name in ("mm", "bmm", "_scaled_mm", "_int_mm", "_grouped_mm"):
        return lambda args: 2 * args[0].numel() * args[1].size(-1)
    if name in ("addmm", "baddbmm", "_addmm_activation"):
        return lambda args: 2 * args[1].numel() * args[2].size(-1)
    if name == "convolution":
        return lambda args: _convolution(args[0], args[1], args[3], args[6])
    if name == "convolution_backward":
        return lambda args: sum(args[10][:2]) * _convolution(args[1], args[2], args[4], args[7])
    if name.startswith("_scaled_dot_product") and name.endswith("backward"):
        return lambda args: 10 * args[1].numel() * args[2].size(-2)
    if name.startswith("_scaled_dot_product"):
        return lambda args: 4 * args[0].numel() * args[1].size(-2)
    return None


def _convolution(batch: torch.Tensor, weight: torch.Tensor, stride: Sequence[int], is_transposed: bool) -> int:
    positions = batch.numel() // max(batch.size(1), 1)
    return 2 * weight.numel() * (positions if is_transposed else positions // math.prod(stride))
