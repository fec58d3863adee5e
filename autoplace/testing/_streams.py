"""`torch.sim.Stream` and `torch.sim.Event`. Work is done at once, so they only tell the timeline what waits."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from autoplace.testing._machine import machine
from autoplace.testing._races import Clock

_ids = itertools.count(1)


class Event:
    def __init__(self, *options: Any, **named: Any) -> None:
        self._moment, self._timeline = Clock(), machine.timeline

    @property
    def moment(self) -> Clock:
        return self._moment if self._timeline is machine.timeline else Clock()

    def record(self, stream: Stream | None = None) -> None:
        if timeline := machine.timeline:
            self._moment, self._timeline = timeline.moment((stream or current_stream()).key), timeline

    def wait(self, stream: Stream | None = None) -> None:
        (stream or current_stream()).wait_event(self)

    def synchronize(self) -> None:
        machine.syncs += 1
        if machine.timeline:
            machine.timeline.host_waits_for(self.moment)

    def query(self) -> bool:
        return machine.timeline is None or machine.timeline.has_passed(self.moment)

    def elapsed_time(self, end: Event) -> float:
        """Milliseconds on the modelled clock."""
        return 1000 * (end._moment.time - self._moment.time)


class Stream(torch.Stream):
    def __new__(cls, device: Any = None, priority: int = 0, *, stream_id: int | None = None) -> Stream:
        device = machine.card(device).device
        number, kind = next(_ids) if stream_id is None else stream_id, torch.Stream(device).device_type
        return super().__new__(cls, stream_id=number, device_index=device.index, device_type=kind)

    def __init__(self, *options: Any, **named: Any) -> None:
        self.key = self.device_index, self.stream_id

    def record_event(self, event: Event | None = None) -> Event:  # type: ignore[override]
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:  # type: ignore[override]
        if machine.timeline:
            machine.timeline.stream_waits(self.key, event.moment)

    def wait_stream(self, stream: Stream) -> None:  # type: ignore[override]
        self.wait_event(stream.record_event())

    def synchronize(self) -> None:
        self.record_event().synchronize()

    def query(self) -> bool:
        return self.record_event().query()

    def __enter__(self) -> Stream:
        self._entered = stream(self)
        self._entered.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._entered.__exit__(*exception)


def current_stream(device: Any = None) -> Stream:
    index = machine.card(device).index
    return Stream(index, stream_id=machine.stream_of(index)[1])


def default_stream(device: Any = None) -> Stream:
    return Stream(device, stream_id=0)


def set_stream(chosen: Stream) -> None:
    machine.make_stream_current(chosen.key)
    machine.make_current(chosen.device_index)


@contextlib.contextmanager
def stream(chosen: Stream | None) -> Iterator[None]:
    device, before = machine.current, machine.stream_of(machine.current if chosen is None else chosen.device_index)
    try:
        if chosen is not None:
            set_stream(chosen)
        yield
    finally:
        machine.make_stream_current(before)
        machine.make_current(device)


def record_stream(tensor: torch.Tensor, user: torch.Stream) -> None:
    if machine.timeline:
        machine.timeline.checker.record_stream(tensor, (user.device_index, user.stream_id))
