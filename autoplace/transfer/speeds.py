"""How fast devices compute and copy. Streaming, paging and planning all measure here."""

from __future__ import annotations

import contextlib
import math
import numbers
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from autoplace.errors import PlacementError
from autoplace.hardware.devices import is_accelerator

_FIRST_SIDE = 128
_LONG_ENOUGH = 0.02  # seconds, for work whose time says how fast a device is
_MOST_REPEATS = 64
_SURELY_IN_GIGA = 10_000  # a pair of smaller speeds was written as GB and TFLOPS


class Speeds(NamedTuple):
    link: float  # bytes a second, between the host and a device
    flops: float


class Product(NamedTuple):
    """The size of a matrix product, which decides its speed: one row is bound by memory, many by arithmetic."""

    dtype: torch.dtype
    rows: int
    inner: int
    columns: int

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * (self.rows * self.inner + self.inner * self.columns + self.rows * self.columns)

    def within(self, side: int) -> Product:
        return Product(self.dtype, min(self.rows, side), min(self.inner, side), min(self.columns, side))


def read_speeds(given: object) -> Speeds | None:
    """The speeds that a user gave."""
    if given is None:
        return None
    rates = dict(given) if isinstance(given, Mapping) else {}
    is_whole = set(rates) == set(Speeds._fields) and all(map(_is_a_rate, rates.values()))
    if is_whole and max(rates.values()) > _SURELY_IN_GIGA:
        return Speeds(**rates)
    raise PlacementError(
        f"speeds={given!r} is not understood. Give the bytes and the FLOPs of a second, "
        "as in {'link': 24e9, 'flops': 150e12}."
    )


def _is_a_rate(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 < float(value) < math.inf


def bytes_per_second(source: torch.device, target: torch.device, nbytes: int = 32 << 20) -> float:
    """Of a copy, through pinned memory if the host is one end. Both ends may be one device."""
    ends = [torch.zeros(nbytes, dtype=torch.uint8, device=device) for device in (source, target)]
    with contextlib.suppress(RuntimeError):  # not every backend can pin
        ends = [end.pin_memory() if end.is_cpu else end for end in ends]
    return nbytes / _seconds_each(lambda _: ends[1].copy_(ends[0]), source, target)


def flops_per_second(device: torch.device, product: Product, room: int = 128 << 20) -> float:
    """On this product, or on as large a part of it as `room` bytes hold.

    The part starts small and grows, so that a slow device answers quickly.
    """
    side = _FIRST_SIDE
    while side > 1 and product.within(side).nbytes > room:
        side //= 2
    while True:
        part, larger = product.within(side), product.within(2 * side)
        seconds = _time_product(device, part, room)
        if seconds >= _LONG_ENOUGH or larger == part or larger.nbytes > room:
            return 2 * part.rows * part.inner * part.columns / seconds
        side *= 2


def _time_product(device: torch.device, product: Product, room: int) -> float:
    # A model reads each weight once for a call, so a CPU must not find the sample's weight in its cache.
    count = 1 if is_accelerator(device) else min(max(room // product.nbytes, 1), _MOST_REPEATS)
    inputs = torch.ones(product.rows, product.inner, dtype=product.dtype, device=device)
    weights = torch.ones(count, product.columns, product.inner, dtype=product.dtype, device=device).unbind()
    with torch.autocast(device.type, enabled=False):
        return _seconds_each(lambda number: torch.nn.functional.linear(inputs, weights[number % count]), device)


def _seconds_each(work: Callable[[int], object], *devices: torch.device) -> float:
    """The time of one call, in the quicker of two rounds. A first call warms up, and sets the length of a round."""

    def wait() -> None:
        for device in filter(is_accelerator, devices):
            torch.accelerator.synchronize(device.index)

    def one_round(repeats: int) -> float:
        wait()
        start = time.perf_counter()
        for number in range(repeats):
            work(number)
        wait()
        return max(time.perf_counter() - start, 1e-9) / repeats

    seconds = one_round(1)
    for_rounds = []
    for _ in range(2):
        seconds = one_round(min(math.ceil(_LONG_ENOUGH / seconds), _MOST_REPEATS))
        for_rounds.append(seconds)
    return min(for_rounds)
