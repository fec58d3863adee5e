"""When each block of memory lived in a run, and so what a device with any set of units would hold."""

import collections
import copy
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from autoplace.planning.solve.partition import Floats

Ints: TypeAlias = NDArray[np.int64]
HOST = -1  # the place of what no plan moves, such as a plain attribute
FOREVER = 2**62


@dataclasses.dataclass(slots=True)
class Allocation:
    nbytes: int
    owner: int  # the place that made it
    born: int
    died: int = FOREVER  # the first moment without it
    readers: set[int] = dataclasses.field(default_factory=set)  # other places whose devices hold it too
    copy_of: int = HOST  # a copy is not made on the device of this place


class Timeline:
    def __init__(self, allocations: Iterable[Allocation], moments: Sequence[tuple[int, int]]) -> None:
        """`moments` are the times at which a device may peak, in order, each with the place at work then."""
        times = self._times = np.array([time for time, _ in moments], dtype=np.int64)
        self._more = np.zeros(len(times))  # bytes at each moment, on the device that is at work then
        self._working = np.array([place for _, place in moments], dtype=np.int64)
        allocations = list(allocations)
        spans = np.searchsorted(times, np.array([(x.born, x.died) for x in allocations]).reshape(-1, 2)).tolist()
        merged = collections.Counter[tuple[int, int, int, int, tuple[int, ...]]]()
        for x, (first, end) in zip(allocations, spans, strict=True):
            if first < end or x.readers or x.copy_of != HOST:
                merged[x.owner, x.copy_of, first, end, tuple(sorted(x.readers))] += x.nbytes
        self._nbytes = np.array(list(merged.values()), dtype=np.float64)
        columns = np.array([key[:4] for key in merged], dtype=np.int64).reshape(-1, 4).T
        self._owner, self._copy_of, self._first, self._end = columns
        self._is_copy = self._copy_of != HOST
        users = [(key[0], *key[4]) for key in merged]
        self._users = np.array([user for group in users for user in group], dtype=np.int64)
        self._user_starts = np.cumsum([0, *map(len, users)])[:-1]

    def in_units(self, unit_of_place: Ints) -> Self:
        twin = copy.copy(self)
        twin._working, twin._users = unit_of_place[self._working], unit_of_place[self._users]
        twin._owner, twin._copy_of = unit_of_place[self._owner], unit_of_place[self._copy_of]
        return twin

    def with_more(self, spans: Iterable[tuple[int, int, int]]) -> Self:
        """As if the device at work held so many more bytes, from the first time of each span to its last."""
        twin = copy.copy(self)
        twin._more = np.zeros(len(self._times))
        for first, last, nbytes in spans:
            twin._more[self._moments(first, last)] += nbytes
        return twin

    def peaks_within(self, joins: Ints, spans: Iterable[tuple[int, int]]) -> list[float]:
        """From the first time of each span to its last, for a device with the units that have 0 in `joins`."""
        live, _ = self._live(joins, 1)
        return [float(live[self._moments(first, last)].max(initial=0)) for first, last in spans]

    def _moments(self, first: int, last: int) -> slice:
        return slice(int(np.searchsorted(self._times, first)), int(np.searchsorted(self._times, last, "right")))

    def peak_by_prefix(self, joins: Ints, stages: int) -> tuple[Floats, Floats]:
        """A device's peak bytes and received bytes at each stage, when unit u is on it from stage `joins[u]` on.

        A unit that never joins has `stages` there.
        """
        live, received = self._live(joins, stages)
        return live.max(axis=0, initial=0), received

    def _live(self, joins: Ints, stages: int) -> tuple[Floats, Floats]:
        """The bytes by moment and stage, and those received. A moment at which another device works has 0."""
        joins, width = np.append(joins, stages), stages + 1  # the host never joins
        held_from = np.minimum.reduceat(joins[self._users], self._user_starts)
        held_until = np.maximum(joins[self._copy_of], held_from)
        local_from = np.where(self._is_copy, held_until, joins[self._owner])
        received = np.bincount(held_from, self._nbytes, width) - np.bincount(local_from, self._nbytes, width)

        # A device peaks while one of its own units is at work, so the other moments can go.
        counts_from = joins[self._working]
        matters = counts_from < stages
        row, held = np.concatenate([[0], np.cumsum(matters)]) * width, held_from < held_until
        first, end, nbytes = row[self._first[held]], row[self._end[held]], self._nbytes[held]
        held_from, held_until = held_from[held], held_until[held]
        corners = np.concatenate([first + held_from, end + held_from, first + held_until, end + held_until])
        changes = np.bincount(corners, np.concatenate([nbytes, -nbytes, -nbytes, nbytes]), row[-1] + width)
        live = changes.reshape(-1, width).cumsum(axis=0).cumsum(axis=1)[:-1, :-1] + self._more[matters, None]
        by_moment = np.zeros((len(matters), stages))
        by_moment[matters] = np.where(counts_from[matters, None] <= np.arange(stages), live, 0)
        return by_moment, received.cumsum()[:-1].astype(np.float64)
