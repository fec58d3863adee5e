"""The host memory in which pages rest: pinned slabs first, then ordinary memory, up to a limit.

Pinning is slow, and torch rounds each pinned allocation up to a power of two. So pages take parts of slabs, which
are reused. Each device has slabs of its own, because only its own streams are ordered against each other.
"""

from __future__ import annotations

import torch
from torch import Tensor

from autoplace.hardware import host_memory
from autoplace.transfer import pinned
from autoplace.transfer.extents import Extent, Extents
from autoplace.transfer.pinned import LARGEST_SLAB

_PINNED_SHARE_OF_LIMIT = 0.75
_SPARE_SHARE_OF_RAM = 0.05
_CACHED_SHARE_OF_LIMIT, _UNCACHED_SHARE_OF_RAM = 0.9, 0.2
_BETWEEN_READINGS = 64 << 20


class HostIsFull(Exception):
    """A page cannot leave its device."""


class Host:
    """Counts what the pages of all devices take."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.used = self.pinned = 0
        self._unread = 0  # how much more may be taken before the system is asked again

    def has_room(self, nbytes: int) -> bool:
        if self.limit is not None and self.used + nbytes > self.limit:
            return False
        if nbytes > self._unread:
            spare = host_memory.free_bytes() - int(_SPARE_SHARE_OF_RAM * host_memory.total_bytes())
            self._unread = min(spare, nbytes + _BETWEEN_READINGS)
        return nbytes <= self._unread

    def pin(self, nbytes: int) -> Tensor | None:
        """A slab, if the host's limit and the budget for pinned memory both allow it."""
        is_within_limit = self.limit is None or self.pinned + nbytes <= _PINNED_SHARE_OF_LIMIT * self.limit
        slab = pinned.slab(nbytes) if is_within_limit and self.has_room(nbytes) else None
        if slab is not None:
            self.take(nbytes)
            self.pinned += nbytes
        return slab

    def has_room_to_spare(self, nbytes: int) -> bool:
        """For bytes that a file holds too. The rest of the machine, and pages that have no file, come first."""
        if self.limit is not None:
            return self.used + nbytes <= _CACHED_SHARE_OF_LIMIT * self.limit and self.has_room(nbytes)
        return host_memory.free_bytes() - nbytes > _UNCACHED_SHARE_OF_RAM * host_memory.total_bytes()

    def take(self, nbytes: int) -> None:
        self.used += nbytes
        self._unread -= nbytes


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
            self._pool.free.give(self._extent)


class HostPool:
    """One device's share of the host."""

    def __init__(self, host: Host, device_bytes: int) -> None:
        self.host, self.device_bytes = host, device_bytes
        self.free = Extents()
        self._slabs: list[Tensor] = []
        self._usual_slab = min(pinned.power_of_two(min(device_bytes, host.limit or device_bytes) // 8), LARGEST_SLAB)

    def allocate(self, nbytes: int) -> HostCopy:
        padded = pinned.padded(nbytes)
        extent = self.free.take(padded)
        if extent is None and self._add_slab(padded):
            extent = self.free.take(padded)
        if extent is not None:
            return HostCopy(self, self._slabs[extent.segment][extent.offset : extent.offset + nbytes], extent)
        return self.allocate_unpinned(nbytes)

    def has_room_to_spare(self, nbytes: int) -> bool:
        return self.free.largest() >= pinned.padded(nbytes) or self.host.has_room_to_spare(nbytes)

    def allocate_unpinned(self, nbytes: int) -> HostCopy:
        if not self.host.has_room(nbytes):
            raise HostIsFull
        try:
            row = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        except RuntimeError as error:
            raise HostIsFull from error
        self.host.take(nbytes)
        return HostCopy(self, row, None)

    def _add_slab(self, nbytes: int) -> bool:
        """Prefer a slab with room for several such pages, so that its rest is a small part of it."""
        roomy = min(max(pinned.power_of_two(4 * nbytes), self._usual_slab), LARGEST_SLAB)
        for size in (roomy, pinned.power_of_two(nbytes)):
            slab = self.host.pin(size) if nbytes <= size <= LARGEST_SLAB else None
            if slab is not None:
                self._slabs.append(slab)
                self.free.give(Extent(size, len(self._slabs) - 1, 0))
                return True
        return False
