"""The allocator's segments. It can join free blocks only within one, and by itself it makes one for each tensor.

So pages of changing sizes soon leave it with enough memory in sum and none in one piece. A few large segments avoid
that, and when a piece is still missing, the pages that are in its way can be named.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from autoplace._torch import operator_api
from autoplace.paging.page import Page

# A segment goes back to the driver, or to another stream, only when all of it is free. So some are small.
_SHARES = (1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 16)
_SMALL_POOL = 2 << 20  # the allocator asks for this much when it needs a segment for small tensors
_DOWNLOAD = 4  # evicting a page that has no copy costs so many times more


def reserve(device: torch.device, nbytes: int) -> None:
    """Have the allocator take so many bytes more, and keep them in its cache."""
    with contextlib.suppress(torch.OutOfMemoryError), operator_api.unobserved():
        [torch.empty(int(share * max(nbytes, 0)), dtype=torch.uint8, device=device) for share in _SHARES]


def pages_in_the_way(device: torch.device, asked: int, movable: Mapping[int, Page]) -> list[Page]:
    """The cheapest of the `movable` pages, by address, whose leaving frees `asked` bytes in one piece."""
    backend = torch.get_device_module(device.type)
    segments = backend.memory_snapshot() if hasattr(backend, "memory_snapshot") else []
    best, lowest = [], math.inf
    for segment in segments:
        if segment["device"] == device.index and segment["total_size"] >= asked:
            can_share = asked > _SMALL_POOL and segment["stream"] == backend.current_stream(device).cuda_stream
            for pages in _stretches(segment, asked if can_share else segment["total_size"], movable):
                cost = sum(page.nbytes * (_DOWNLOAD if page.copy is None else 1) for page in pages)
                if 0 < cost < lowest:
                    best, lowest = pages, cost
    return best


def _stretches(segment: Mapping[str, Any], nbytes: int, movable: Mapping[int, Page]) -> Iterator[list[Page]]:
    """The pages in each shortest row of blocks that spans `nbytes`, and in which all blocks are free or movable."""
    row: list[tuple[int, Page | None]] = []
    address, spanned = segment["address"], 0
    for block in segment["blocks"]:
        page, address = movable.get(address), address + block["size"]
        if page is None and block["state"] != "inactive":
            row, spanned = [], 0
            continue
        row.append((block["size"], page))
        spanned += block["size"]
        while spanned - row[0][0] >= nbytes:
            spanned -= row.pop(0)[0]
        if spanned >= nbytes:
            yield [page for _, page in row if page is not None]
