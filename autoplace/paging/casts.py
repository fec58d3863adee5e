"""Follows a weight that is cast to a wider type and back, as diffusers does with 8-bit weights at every call.

Each cast makes a new storage. But the round trip changes no value, so the last page takes over the first one's copy on
the host and its place in the schedule. Otherwise every step would download the weight again.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from autoplace._torch import storage_api
from autoplace.paging.files.finder import note_source, source_of
from autoplace.paging.page import FROZEN, Narrow, Page


def note_cast(source: Tensor, page: Page, result: Tensor, new: Page) -> None:
    """`result`, which lies in `new`, is `source` in another type."""
    fill_their_pages = source.nbytes == page.nbytes and result.nbytes == new.nbytes
    if page.role is not FROZEN or page.index != new.index or not fill_their_pages or source.stride() != result.stride():
        return
    if page.narrow is not None and page.narrow.dtypes == (result.dtype, source.dtype):
        note_source(storage_api.storage_of(result), page.narrow.source)
        new.succeed(page)
    elif _loses_nothing(source.dtype, result.dtype):
        origin = source_of(storage_api.storage_of(source))
        page.note_widened(new, Narrow((source.dtype, result.dtype), origin))


@functools.cache
def _loses_nothing(narrow: torch.dtype, wide: torch.dtype) -> bool:
    if not (narrow.is_floating_point and wide.is_floating_point and narrow.itemsize < wide.itemsize):
        return False
    few, many = torch.finfo(narrow), torch.finfo(wide)
    return many.max >= few.max and many.eps <= few.eps and many.tiny <= few.tiny
