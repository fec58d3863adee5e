"""When each block of memory lived in a run, and so what a device with any set of units would hold."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from autoplace.planning.solve.partition import Floats

Ints: TypeAlias = NDArray[np.int64]


@dataclasses.dataclass(slots=True)
class Allocation:
    nbytes: int
    owner: int  # the unit that made it
    born: int
    died: int = 2**62  # the first moment without it
    readers: set[int] = dataclasses.field(default_factory=set)  # other units: their devices need a copy


class Timeline:
    def __init__(self, allocations: Iterable[Allocation], moments: Sequence[tuple[int, int]]) -> None:
        """`moments` are the times at which a device may peak, in order, each with the unit at work then."""
        times = np.array([time for time, _ in moments], dtype=np.int64)
        self._working = np.array([unit for _, unit in moments], dtype=np.int64)
        allocations = list(allocations)
        spans = np.searchsorted(times, np.array([(x.born, x.died) for x in allocations]).reshape(-1, 2)).tolist()
        merged = collections.Counter[tuple[int, int, int, tuple[int, ...]]]()
        for allocation, (first, end) in zip(allocations, spans, strict=True):
            if first < end or allocation.readers:
                merged[allocation.owner, first, end, tuple(sorted(allocation.readers))] += allocation.nbytes
        self._nbytes = np.array(list(merged.values()), dtype=np.float64)
        self._owner, self._first, self._end = np.array([key[:3] for key in merged], dtype=np.int64).reshape(-1, 3).T
        users = [(owner, *readers) for owner, _, _, readers in merged]
        self._users = np.array([user for group in users for user in group], dtype=np.int64)
        self._user_starts = np.cumsum([0, *map(len, users)])[:-1]

    def peak_by_prefix(self, joins: Ints, stages: int) -> tuple[Floats, Floats]:
        """A device's peak bytes and received bytes at each stage, when unit u is on it from stage `joins[u]` on.

        A unit that never joins has `stages` there. A copy is taken to live as long as its source.
        """
        owned_from = joins[self._owner]
        held_from = np.minimum.reduceat(joins[self._users], self._user_starts)
        received = np.bincount(held_from, self._nbytes, stages + 1) - np.bincount(owned_from, self._nbytes, stages + 1)

        # A device peaks while one of its own units is at work, so the other moments can go.
        counts_from = joins[self._working]
        matters = counts_from < stages
        row, width = np.concatenate([[0], np.cumsum(matters)]), stages + 1
        corners = np.concatenate([row[self._first] * width + held_from, row[self._end] * width + held_from])
        changes = np.bincount(corners, np.concatenate([self._nbytes, -self._nbytes]), (row[-1] + 1) * width)
        live = changes.reshape(-1, width).cumsum(axis=0).cumsum(axis=1)[:-1, :-1]
        peaks = live.max(axis=0, initial=0, where=counts_from[matters, None] <= np.arange(stages))
        return peaks, received.cumsum()[:-1].astype(np.float64)
