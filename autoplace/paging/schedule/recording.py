"""The latest operators on one device, and the pages that each used.

A *position* counts operators, and a *slot* counts their tensors, both from the start of paging. The columns are flat
arrays of names, so that a long recording is small and gives the garbage collector nothing to do. The older half is
dropped when it is full.
"""

from __future__ import annotations

import bisect
import collections
from array import array
from collections.abc import Sequence

from autoplace.paging.page import Page

LONGEST = 1 << 18  # operators
UNKNOWN = 0  # as a slot's next_use. A position p + 1 means "used at p", and -(p + 1) means "dead by p".
_PLACES_KEPT = 32


class Recording:
    def __init__(self) -> None:
        self.start = self.end = 0  # the positions that it holds
        self.codes = array("q")  # what the operator was
        self.clock = array("d", [0.0])  # the seconds of compute before it; one entry longer than the rest
        self.seconds = array("d")  # of its arithmetic; the clock also counts its writes, and unrecorded operators
        self.made = array("q")  # the bytes of its new tensors
        self.first_slot = array("q", [0])  # one entry longer, too
        self.slot_start = 0
        self.names = array("q")  # of the page in each slot, or 0 for a tensor that is none
        self.next_uses = array("q")
        self._places: dict[int, collections.deque[int]] = {}  # the latest positions of each code

    def add(self, code: int, seconds: float, made: int, pages: Sequence[Page | None]) -> None:
        position, slot, names, next_uses = self.end, self.first_slot[-1], self.names, self.next_uses
        for page in pages:
            next_uses.append(UNKNOWN)
            if page is None:
                names.append(0)
            else:
                names.append(page.name)
                # A page that appears twice here gets its next_use in the last of its slots.
                if page.last_slot >= self.slot_start and page.last_use != position:
                    next_uses[page.last_slot - self.slot_start] = position + 1
                page.last_slot, page.last_use = slot, position
            slot += 1
        self.first_slot.append(slot)
        self.clock.append(self.clock[-1] + seconds)
        self.seconds.append(seconds)
        self.made.append(made)
        self.codes.append(code)
        self.end += 1
        places = self._places.get(code)
        if places is None:
            places = self._places[code] = collections.deque(maxlen=_PLACES_KEPT)
        places.append(position)
        if len(self.codes) >= LONGEST:
            self._drop_older_half()

    def note_death(self, page: Page) -> None:
        if page.last_slot >= self.slot_start:
            self.next_uses[page.last_slot - self.slot_start] = -(self.end + 1)

    def next_uses_at(self, position: int) -> Sequence[int]:
        """What became of each tensor of the operator at a position."""
        index = position - self.start
        return self.next_uses[self.first_slot[index] - self.slot_start : self.first_slot[index + 1] - self.slot_start]

    def time_at(self, position: int) -> float:
        return self.clock[max(position - self.start, 0)]

    def places_of(self, code: int) -> list[int]:
        return [position for position in self._places.get(code, ()) if position >= self.start]

    def slots_from(self, position: int) -> int:
        return self.first_slot[-1] - self.first_slot[position - self.start]

    def first_slots(self, position: int) -> dict[int, int]:
        """For each page's name, the first slot in which it appears from `position` on."""
        first = self.first_slot[position - self.start]
        names = self.names[first - self.slot_start :]
        return dict(zip(reversed(names), reversed(range(first, first + len(names))), strict=True))

    def position_of(self, slot: int) -> int:
        return self.start + bisect.bisect_right(self.first_slot, slot) - 1

    def is_whole(self) -> bool:
        """False if an interrupt has left an operator half written."""
        count, slots = self.end - self.start, self.first_slot[-1] - self.slot_start
        rows = len(self.codes), len(self.seconds), len(self.made), len(self.clock) - 1, len(self.first_slot) - 1
        return rows == (count,) * 5 and len(self.names) == len(self.next_uses) == slots

    def _drop_older_half(self) -> None:
        count = len(self.codes) // 2
        slots = self.first_slot[count] - self.slot_start
        for column in (self.codes, self.clock, self.seconds, self.made, self.first_slot):
            del column[:count]
        del self.names[:slots], self.next_uses[:slots]
        self.start += count
        self.slot_start += slots
        self._places = {code: places for code, places in self._places.items() if places[-1] >= self.start}
