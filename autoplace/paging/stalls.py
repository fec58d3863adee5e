"""Times how long a device stands still while operators are prepared, which is its wait for copies."""

from __future__ import annotations

from typing import Any

import torch

_MOST = 50_000  # operators


class Stalls:
    def __init__(self, device: torch.device) -> None:
        self._device, self._backend = device, torch.get_device_module(device.type)
        self._pairs: list[tuple[Any, Any]] = []

    def mark(self) -> Any:
        if len(self._pairs) >= _MOST:
            return None
        event = self._backend.Event(enable_timing=True)
        event.record(self._backend.current_stream(self._device))
        return event

    def note_since(self, start: Any) -> None:
        if start is not None:
            self._pairs.append((start, self.mark()))

    def seconds(self) -> float | None:
        """The device must have finished. None if the step was too long, or its events cannot be timed."""
        try:
            return None if len(self._pairs) >= _MOST else sum(a.elapsed_time(b) for a, b in self._pairs) / 1000
        except RuntimeError:
            return None
