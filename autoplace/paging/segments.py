"""The allocator's segments. It can join free blocks only within one, and by itself it makes one for each tensor.

So pages of changing sizes soon leave it with enough memory in sum and none in one piece. A few large segments avoid
that, and when a piece is still missing, the pages that are in its way can be named.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from autoplace._torch import operator_api, storage_api
from autoplace.paging.nursery import Young
from autoplace.paging.page import HERE, Page

# A segment goes back to the driver, or to another stream, only when all of it is free. So some are small.
_SHARES = (1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 16)
_SMALL_POOL = 2 << 20  # the allocator asks for this much when it needs a segment for small tensors
_DOWNLOAD = 4  # evicting a page that has no copy costs so many times more
_STUCK = object()  # a block that cannot be freed

Occupant = Page | Young


def reserve(device: torch.device, nbytes: int) -> None:
    """Have the allocator take so many bytes more, and keep them in its cache."""
    with contextlib.suppress(torch.OutOfMemoryError), operator_api.unobserved():
        [torch.empty(int(share * max(nbytes, 0)), dtype=torch.uint8, device=device) for share in _SHARES]


class Stretches:
    """The stretches of the segments in which pages and young tensors may lie, as of the latest `read`.

    They may be out of date. Then a page leaves for nothing, or the allocator fails and they are read again.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stretches: list[tuple[int, int]] = []  # each from one address to another, in order
        self._unreserved = 0

    @property
    def is_known(self) -> bool:
        return bool(self._stretches)

    def read(self, occupants: Iterable[Occupant], capacity: int, stream: object) -> None:
        known, segments, found = {address for address, _ in _with_addresses(occupants)}, _segments(self._device), []
        for segment in [x for x in segments if x["segment_type"] == "large" and x["stream"] == stream]:
            start = end = segment["address"]
            for block in segment["blocks"]:
                is_stuck, end = block["state"] != "inactive" and end not in known, end + block["size"]
                if is_stuck:
                    found.append((start, end - block["size"]))
                    start = end
            found.append((start, end))
        self._stretches = sorted(found)
        self._unreserved = capacity - sum(segment["total_size"] for segment in segments)

    def gaps(self, occupants: list[Occupant]) -> list[int]:
        """The size of each free piece. It is asked often, so the loops are those of C."""
        storages = [storage for storage in map(operator.call, occupants) if storage is not None]
        starts = list(map(storage_api.address_of, storages))
        ends = list(map(operator.add, starts, map(storage_api.size_of, storages)))
        starts.sort()
        ends.sort()
        found: list[int] = []
        for start, end in self._stretches:
            first, last = bisect.bisect_left(starts, start), bisect.bisect_left(starts, end)
            found += map(operator.sub, [*starts[first:last], end], [start, *ends[first:last]])
        return found

    def rows_to_clear(self, nbytes: int, occupants: list[Occupant], held: Collection[int]) -> list[list[Page]] | None:
        """The rows of pages whose leaving would free `nbytes` in one piece. None if there is such a piece already."""
        if self._unreserved >= 4 * nbytes or max(self.gaps(occupants)) >= nbytes:
            return None
        blocks = self._blocks(sorted(_with_addresses(occupants), key=operator.itemgetter(0)))
        return list(_rows([(size, _if_movable(occupant, held)) for size, occupant in blocks], nbytes))

    def _blocks(self, placed: list[tuple[int, Occupant]]) -> Iterator[tuple[int, Any]]:
        index = 0
        for start, end in self._stretches:
            while index < len(placed) and placed[index][0] < end:
                (address, occupant), index = placed[index], index + 1
                if address >= start:
                    if address > start:
                        yield address - start, None
                    yield occupant.nbytes, occupant
                    start = address + occupant.nbytes
            yield end - start, None
            yield 0, _STUCK


def pages_in_the_way(device: torch.device, asked: int, movable: Iterable[Page]) -> list[Page]:
    """The cheapest of the `movable` pages whose leaving frees `asked` bytes, in one piece or as a whole segment."""
    pages, rows = dict(_with_addresses(movable)), list[list[Page]]()
    for segment in _segments(device):
        if segment["total_size"] >= asked:
            sizes = [block["size"] for block in segment["blocks"]]
            addresses = itertools.accumulate(sizes, initial=segment["address"])
            blocks = [
                (block["size"], None if block["state"] == "inactive" else pages.get(address, _STUCK))
                for block, address in zip(segment["blocks"], addresses, strict=False)
            ]
            can_share = asked > _SMALL_POOL and segment["stream"] == storage_api.stream_reader(device)(device.index)
            rows += _rows(blocks, asked if can_share else segment["total_size"])
    return min(rows, key=lambda row: sum(x.nbytes * (_DOWNLOAD if x.copy is None else 1) for x in row), default=[])


def _rows(blocks: list[tuple[int, Any]], nbytes: int) -> Iterator[list[Page]]:
    """The pages in each shortest row of blocks that spans `nbytes`. A block holds a page, is free, or is stuck."""
    first = spanned = 0
    for last, (size, occupant) in enumerate(blocks):
        if occupant is _STUCK:
            first, spanned = last + 1, 0
            continue
        spanned += size
        while spanned - blocks[first][0] >= nbytes:
            first, spanned = first + 1, spanned - blocks[first][0]
        if spanned >= nbytes and (row := [page for _, page in blocks[first : last + 1] if page is not None]):
            yield row


def _if_movable(occupant: Any, held: Collection[int]) -> Any:
    is_movable = type(occupant) is Page and occupant.state is HERE and occupant.key not in held
    return occupant if is_movable or occupant is None else _STUCK


def _with_addresses(occupants: Iterable[Occupant]) -> list[tuple[int, Any]]:
    return [(storage_api.address_of(storage), each) for each in occupants if (storage := each()) is not None]


def _segments(device: torch.device) -> list[Mapping[str, Any]]:
    """None for an allocator that shows none, or whose segments can grow."""
    backend = torch.get_device_module(device.type)
    try:
        return [x for x in backend.memory_snapshot() if x["device"] == device.index and not x["is_expandable"]]
    except (AttributeError, RuntimeError):
        return []
