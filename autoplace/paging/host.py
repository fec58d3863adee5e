"""The host memory in which pages rest: pinned slabs first, then ordinary memory, up to a limit.

Pinning is slow, and torch rounds each pinned allocation up to a power of two. So pages take parts of slabs, which
are reused. Each device has slabs of its own, because only its own streams are ordered against each other.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from autoplace.hardware import host_memory
from autoplace.transfer import pinned
from autoplace.transfer.extents import Extent, Extents
from autoplace.transfer.pinned import LARGEST_SLAB

_PINNED_SHARE_OF_LIMIT = 0.75
_SPARE_SHARE_OF_RAM = 0.05
_CACHED_SHARE_OF_LIMIT, _UNCACHED_SHARE_OF_RAM = 0.9, 0.2
_ROOMIEST_SLAB = 2 * LARGEST_SLAB  # for pages of which only one would fit in a usual slab
_FRESH_FOR = 0.25  # seconds, for a reading of the free RAM, which takes longer than an operator
_BETWEEN_RELEASES = 1.0  # seconds
FIRST_PATIENCE = 64  # operators, for which an empty slab is kept


class HostIsFull(Exception):
    """A page cannot leave its device."""


class Host:
    """Counts what the pages of all devices take."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.used = self.pinned = self.peak = 0
        self._total = self._available = 0  # the second is what was free at the last reading, with what we used then
        self._read_at = self._released_at = -math.inf
        self._refused = (math.inf, 0)  # a slab's size, and how much was pinned when it was refused

    def has_room(self, nbytes: int) -> bool:
        if self.limit is not None and self.used + nbytes > self.limit:
            return False
        if self._free() - nbytes < _SPARE_SHARE_OF_RAM * self._total:
            self._read_at = -math.inf  # a refusal may end the script, so it never rests on an old reading
            self._release_mapped_files()
        return self._free() - nbytes >= _SPARE_SHARE_OF_RAM * self._total

    def has_room_to_spare(self, nbytes: int) -> bool:
        """For bytes that a file holds too. The rest of the machine, and pages that have no file, come first."""
        if self.limit is not None:
            return self.used + nbytes <= _CACHED_SHARE_OF_LIMIT * self.limit and self.has_room(nbytes)
        return self._free() - nbytes > _UNCACHED_SHARE_OF_RAM * self._total

    def pinnable(self) -> float:
        """The bytes that may still be pinned."""
        by_limit = math.inf if self.limit is None else _PINNED_SHARE_OF_LIMIT * self.limit - self.pinned
        return min(by_limit, pinned.room_for_slabs())

    def pin(self, nbytes: int) -> Tensor | None:
        """A slab, if the host's limit and the budget for pinned memory both allow it."""
        if nbytes >= self._refused[0] and pinned.pinned_bytes() >= self._refused[1]:
            return None
        if nbytes > self.pinnable():
            self._refused = nbytes, pinned.pinned_bytes()
            return None
        slab = pinned.slab(nbytes) if self.has_room(nbytes) else None
        if slab is not None:
            self.take(nbytes)
            self.pinned += nbytes
        return slab

    def take(self, nbytes: int) -> None:
        self.used += nbytes
        self.peak = max(self.peak, self.used)

    def unpin(self, nbytes: int) -> None:
        self.used -= nbytes
        self.pinned -= nbytes

    def _release_mapped_files(self) -> None:
        if time.monotonic() - self._released_at > _BETWEEN_RELEASES:
            host_memory.release_mapped_files()
            self._released_at = time.monotonic()

    def _free(self) -> int:
        if time.monotonic() - self._read_at > _FRESH_FOR:
            self._total, self._available = host_memory.total_bytes(), host_memory.free_bytes() + self.used
            self._read_at = time.monotonic()
        return self._available - self.used


class HostCopy:
    """A page's bytes in the host's memory."""

    __slots__ = ("_extent", "_pool", "_row", "is_pinned")
    takes_memory, is_in_a_file = True, False

    def __init__(self, pool: HostPool, row: Tensor, extent: Extent | None) -> None:
        self._pool, self._row, self._extent = pool, row, extent
        self.is_pinned = extent is not None

    def read(self) -> Tensor:
        return self._row

    def address(self) -> int:
        return self._row.data_ptr()

    def release(self) -> None:
        if self._extent is None:
            self._pool.host.used -= len(self._row)
        else:
            self._pool.give_back(self._extent)


class HostPool:
    """One device's share of the host.

    An empty slab goes back to the system after some operators. A step's activations empty their slabs and fill them
    again, so each time that a slab is missed, the pool learns to wait longer.
    """

    def __init__(self, host: Host, device_bytes: int) -> None:
        self.host, self.device_bytes = host, device_bytes
        self.position = 0  # of the device's operators, as `overdue_slabs` was last told
        self.empty_since: dict[int, float] = {}  # a position for each empty slab, by its number
        # Another device's pool, whose free extents may serve as slabs here, and a wait for that device's copies.
        self.donor: tuple[HostPool, Callable[[], None]] | None = None
        self._donated: dict[int, Extent] = {}  # by the number that each has here
        self._free = Extents()
        self._slabs: dict[int, Tensor] = {}
        self._numbers = itertools.count()
        self._usual_slab = min(pinned.power_of_two(min(device_bytes, host.limit or device_bytes) // 8), LARGEST_SLAB)
        self._patience: float = FIRST_PATIENCE
        self._last_returned_since = math.inf

    def allocate(self, nbytes: int) -> HostCopy:
        padded = pinned.padded(nbytes)
        extent = self._free.take(padded)
        if extent is None and (self._take_donation(padded) or self._add_slab(padded)):
            extent = self._free.take(padded)
        if extent is None:
            return self.allocate_unpinned(nbytes)
        self.empty_since.pop(extent.segment, None)
        return HostCopy(self, self._slabs[extent.segment][extent.offset : extent.offset + nbytes], extent)

    def allocate_unpinned(self, nbytes: int) -> HostCopy:
        if not self.host.has_room(nbytes):
            raise HostIsFull
        try:
            row = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        except RuntimeError as error:
            raise HostIsFull from error
        self.host.take(nbytes)
        return HostCopy(self, row, None)

    def has_room_to_spare(self, nbytes: int) -> bool:
        pools = [self] if self.donor is None else [self, self.donor[0]]
        return any(x._free.largest() >= pinned.padded(nbytes) for x in pools) or self.host.has_room_to_spare(nbytes)

    def give_back(self, extent: Extent) -> None:
        self._free.give(extent)
        if self._whole(extent.segment) in self._free:
            self.empty_since[extent.segment] = math.inf  # until the pool is next told the position

    def overdue_slabs(self, position: int, is_urgent: bool = False) -> list[int]:
        """The empty slabs that have waited long enough. If `is_urgent`, all of them."""
        self.position = position
        self.empty_since = {number: min(since, position) for number, since in self.empty_since.items()}
        return [number for number, since in self.empty_since.items() if is_urgent or position - since >= self._patience]

    def return_slabs(self, numbers: list[int], may_be_missed: bool) -> None:
        """No copy may be using them."""
        for number in numbers:
            since = self.empty_since.pop(number)
            self._last_returned_since = since if may_be_missed else math.inf
            self._free.remove(self._whole(number))
            nbytes = len(self._slabs.pop(number))
            if self.donor is not None and number in self._donated:
                self.donor[0].give_back(self._donated.pop(number))
            else:
                self.host.unpin(nbytes)
        pinned.return_released()

    def _whole(self, number: int) -> Extent:
        return Extent(len(self._slabs[number]), number, 0)

    def _take_donation(self, nbytes: int) -> bool:
        if self.donor is None or self.donor[0]._free.largest() < nbytes:
            return False
        donor, finish_copies = self.donor
        extent = donor._free.take(donor._free.largest())
        assert extent is not None
        donor.empty_since.pop(extent.segment, None)
        finish_copies()
        number = next(self._numbers)
        self._slabs[number] = donor._slabs[extent.segment][extent.offset : extent.offset + extent.nbytes]
        self._donated[number] = extent
        self._free.give(self._whole(number))
        return True

    def _add_slab(self, nbytes: int) -> bool:
        """Prefer a slab with room for several such pages, so that its rest is a small part of it."""
        roomy = min(max(pinned.power_of_two(4 * nbytes), self._usual_slab), _ROOMIEST_SLAB)
        for size in (roomy, pinned.power_of_two(nbytes)):
            slab = self.host.pin(size) if nbytes <= size <= _ROOMIEST_SLAB else None
            if slab is not None:
                self._slabs[number := next(self._numbers)] = slab
                self._free.give(self._whole(number))
                self._patience = max(self._patience, 3 * (self.position - self._last_returned_since))
                self._last_returned_since = math.inf
                return True
        return False
