"""A device's new tensors, which are only counted until they have lived long enough to be worth following.

Most tensors die within a few operators, and making each a page would take Python longer than the device takes to
compute them. A *young* storage stays on its device. It becomes a page with age, when the young take too much room, or
when something other than an operator asks for its page.
"""

from __future__ import annotations

import weakref

from torch import UntypedStorage

from autoplace.paging.schedule.costs import seconds_to_make
from autoplace.transfer.speeds import Speeds

AGE = 32  # recorded operators; a checkpointed block should be recomputed and used up within them
_LARGEST = 1 / 64  # of the budget, so that making one unforeseen cannot exceed the capacity
_MOST = 1 / 4  # of the budget, for all of them


class Young(weakref.ref[UntypedStorage]):
    __slots__ = ("born", "key", "nbytes")
    born: int  # a position of the schedule
    key: int
    nbytes: int


class Nursery:
    """Threads add to it without the ledger's lock, and storages die anywhere. So each change is one step."""

    def __init__(self) -> None:
        self.members: dict[int, Young] = {}  # by key, oldest first
        self.nbytes = 0
        self.largest = self.most = 0  # bytes
        # Since the last recorded operator: how many have run, their seconds of arithmetic, and the bytes they made.
        self.operators, self.seconds, self.made = 0, 0.0, 0

    def fit(self, budget: int) -> None:
        """Also count afresh, since Ctrl-C may have come between two lines here."""
        self.largest, self.most = int(_LARGEST * budget), int(_MOST * budget)
        self.nbytes = sum([young.nbytes for young in list(self.members.values())])

    def add(self, storage: UntypedStorage, key: int, nbytes: int, position: int) -> None:
        young = Young(storage, self.on_death)
        young.key, young.nbytes, young.born = key, nbytes, position
        self.members[key] = young
        self.nbytes += nbytes

    def remove(self, key: int) -> bool:
        """False if it was not young."""
        young = self.members.pop(key, None)
        if young is not None:
            self.nbytes -= young.nbytes
        return young is not None

    def grown_up(self, born_by: float) -> list[UntypedStorage]:
        """Those that were born by a position. If the young take too much room, the oldest half of the bytes too."""
        excess = self.nbytes - self.most // 2 if self.nbytes > self.most else 0
        found: list[UntypedStorage] = []
        for young in list(self.members.values()):
            if young.born > born_by and excess <= 0:
                break
            excess -= young.nbytes
            if (storage := young()) is not None:
                found.append(storage)
        return found

    def take_seconds(self, rates: Speeds) -> float:
        seconds = self.seconds + seconds_to_make(self.made, rates)
        self.operators, self.seconds, self.made = 0, 0.0, 0
        return seconds

    def on_death(self, young: Young) -> None:
        if self.members.get(young.key) is young and self.members.pop(young.key, None) is young:
            self.nbytes -= young.nbytes
