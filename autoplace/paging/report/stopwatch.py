"""Measures one step: how long it took, how long its devices waited for copies, and what it moved."""

from __future__ import annotations

import time
from typing import NamedTuple

import torch

from autoplace.paging.pager import Pager


class MeasuredStep(NamedTuple):
    seconds: float
    waiting: float | None  # seconds, on the device that waited longest; None if it cannot time its events
    work: dict[torch.device, float]  # each device's share, of the arithmetic
    operators: int
    uploaded: int  # bytes
    downloaded: int
    read: int  # from files
    scripts_own: int  # what the script itself has sent to the devices


class Stopwatch:
    """It waits for the devices at both ends. It is used under the pager's lock."""

    def __init__(self, pager: Pager) -> None:
        self._pager, self._before = pager, pager.readings()
        pager.time_stalls()
        self._start = self._now()

    def stop(self) -> MeasuredStep:
        seconds, waiting = self._now() - self._start, self._pager.take_stalls()
        cards = self._pager.readings()

        def rise(field: str, index: int) -> float:
            return float(getattr(cards[index], field) - getattr(self._before.get(index), field, 0))

        def total(field: str) -> int:
            return int(sum(rise(field, index) for index in cards))

        computed = {card.device: rise("flops", index) for index, card in cards.items()}
        work = {device: own / sum(computed.values()) for device, own in computed.items() if own > 0}
        amounts = map(total, ("position", "uploaded", "downloaded", "read", "scripts_own"))
        return MeasuredStep(seconds, waiting and min(waiting, seconds), work, *amounts)

    def _now(self) -> float:
        for index in self._pager.readings():
            torch.accelerator.synchronize(index)
        return time.perf_counter()
