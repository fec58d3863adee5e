"""Timing in interleaved rounds, and counting Python calls."""

import gc
import statistics
import sys
import time
from typing import NamedTuple

import torch


class Spread(NamedTuple):
    low: float
    median: float
    high: float

    @classmethod
    def of(cls, values):
        return cls(*statistics.quantiles(values, n=4))

    def __format__(self, spec):
        return f"{self.median:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def interleaved(steps, rounds, device, warm_up=3):
    """Seconds for each step in each round. The order rotates, so that a drift favours none."""
    names = list(steps)
    seconds = {name: [] for name in names}
    gc.collect()
    gc.freeze()  # or each round's collection would walk every imported library
    for round_ in range(-warm_up, rounds):
        gc.collect()
        gc.disable()
        for name in names[round_ % len(names) :] + names[: round_ % len(names)]:
            start = _now(device)
            steps[name]()
            if round_ >= 0:
                seconds[name].append(_now(device) - start)
        gc.enable()
    gc.unfreeze()
    return seconds


def _now(device):
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def ratios(seconds, name, baseline):
    """Round by round, since neighbours in time share their noise."""
    return Spread.of([ours / bare for ours, bare in zip(seconds[name], seconds[baseline], strict=True)])


def python_calls(step):
    """Calls of Python functions, without the simulated devices' kernels and what they call."""
    count, skipping = 0, None

    def on_event(frame, event, _):
        nonlocal count, skipping
        if event == "return" and frame is skipping:
            skipping = None
        elif event == "call" and skipping is None:
            if frame.f_globals.get("__name__", "").startswith("autoplace.testing"):
                skipping = frame
            else:
                count += 1

    sys.setprofile(on_event)
    try:
        step()
    finally:
        sys.setprofile(None)
    return count
