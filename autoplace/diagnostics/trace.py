"""`trace()` and what it collects."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Iterator

from torch.utils.weak import WeakIdKeyDictionary

from autoplace.diagnostics import trace_table
from autoplace.diagnostics.trace_table import Clues, Copy

# Empty while nothing is traced, which is all that the rest of the runtime looks at.
active: list[Trace] = []

_lock = threading.RLock()
made_at = WeakIdKeyDictionary()  # host tensor -> the line that made it, or the tensor that it comes from


class Trace:
    """The copies made inside a `with autoplace.trace()` block. It prints as a table that ends with what to change."""

    def __init__(self) -> None:
        self._rows: dict[tuple[object, ...], tuple[Copy, Clues]] = {}

    @property
    def copies(self) -> list[Copy]:
        """One entry for each place that copied, in the order of their first copies."""
        return [copy for copy, _ in self._rows.values()]

    def __iter__(self) -> Iterator[Copy]:
        return iter(self.copies)

    def __repr__(self) -> str:
        return trace_table.render(list(self._rows.values()))

    def _add(self, copy: Copy, clues: Clues) -> None:
        key = copy.module, copy.kind, copy.name, copy.location, copy.source, copy.target, clues.held_as, clues.made_at
        if key in self._rows:
            earlier, earlier_clues = self._rows[key]
            copy = dataclasses.replace(copy, bytes=earlier.bytes + copy.bytes, count=earlier.count + 1)
            clues = earlier_clues
        self._rows[key] = copy, clues


@contextlib.contextmanager
def trace() -> Iterator[Trace]:
    """Record every copy that autoplace makes inside the block, on any thread."""
    result = Trace()
    active.append(result)
    try:
        yield result
    finally:
        active.remove(result)
        if not active:
            made_at.clear()


def publish(copy: Copy, clues: Clues) -> None:
    with _lock:
        for each in list(active):
            each._add(copy, clues)
