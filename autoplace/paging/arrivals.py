"""Decides which weights of a model that does not fit are uploaded as it loads, and which wait on the host.

Those that are uploaded stay, and need no copy in RAM. They are spread evenly through the model, so that the link has
work all through a pass. So are the pinned ones among the rest, so that the host stages some while others cross.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence

from autoplace.paging.page import Page

_STAYING = 0.6  # of the budget; the rest is for activations, and for weights that come and go
_HUGE = 1 / 8  # of the budget; such a weight stays if it can, or as much room would be kept free for its visits
_SMALLEST_LOAD = 0.25  # of the budget; a script that swaps its own blocks needs each at once
_PINNED_FOR_OTHERS = 0.15  # of the budget, since a download into ordinary memory stops the host


class Place(enum.Enum):
    PINNED = enum.auto()
    UNPINNED = enum.auto()


class _EvenShare:
    """Says yes to a share of the bytes that it is asked about, evenly spaced."""

    def __init__(self, share: float) -> None:
        self._share, self._credit = min(max(share, 0), 1), 0.0

    def takes(self, nbytes: int, insists: bool = False) -> bool:
        self._credit += self._share * nbytes
        if self._credit < nbytes / 2 and not insists:
            return False
        self._credit -= nbytes
        return True


def choose_staying(weights: Sequence[Page], index: int, room: float, budget: int) -> None:
    """For frozen weights that have just been dealt to a card, of whose budget other tensors leave `room`."""
    staying = _EvenShare((room - (1 - _STAYING) * budget) / max(sum(page.nbytes for page in weights), 1))
    for page in weights:
        page.note_dealt(staying.takes(page.nbytes, insists=page.index == index and page.copy is None))


class Arrivals:
    def __init__(self) -> None:
        self._left = 0  # of the load that was announced
        self.bytes_to_wait = 0.0  # of those, on the host
        self._huge = 0.0  # bytes
        self._uploaded = self._pinned = _EvenShare(1)

    def announce(self, nbytes: int, room: int, budget: int, pinnable: float) -> bool:
        """So many bytes of weights are about to arrive. True if they do not fit."""
        self._left = nbytes if nbytes > max(room, _SMALLEST_LOAD * budget) else 0
        self._huge = _HUGE * budget
        if self._left:
            staying = max(room - (1 - _STAYING) * budget, 0)
            self.bytes_to_wait = nbytes - staying
            self._uploaded = _EvenShare(staying / nbytes)
            self._pinned = _EvenShare((pinnable - _PINNED_FOR_OTHERS * budget) / self.bytes_to_wait)
        return bool(self._left)

    def end(self) -> None:
        self._left = self.bytes_to_wait = 0

    def place_for(self, nbytes: int, room: int, is_parameter: bool) -> Place | None:
        """Where a weight should wait. None if it should be uploaded."""
        if self._left <= 0:
            return None if is_parameter or nbytes <= room else Place.PINNED
        self._left -= nbytes
        if self._uploaded.takes(nbytes, insists=self._huge <= nbytes <= room - self._huge):
            return None
        self.bytes_to_wait -= nbytes
        return Place.PINNED if self._pinned.takes(nbytes) else Place.UNPINNED
