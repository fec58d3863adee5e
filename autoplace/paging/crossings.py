"""The script's own copies between the host and a device, where paging can do better than to carry them out.

A weight that would be uploaded only to leave again goes straight to its place on the host. A page that is out goes to
the host without visiting its device, and as a mapping of its file if RAM is short.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autoplace._torch import dispatch_stack, operator_api, storage_api
from autoplace.hardware import links
from autoplace.paging import access, attempts
from autoplace.paging.card import Card
from autoplace.paging.files.file_copy import FileCopy
from autoplace.paging.files.finder import note_source, source_of
from autoplace.paging.host import HostIsFull
from autoplace.paging.ledger import Ledger
from autoplace.paging.moves import current_move
from autoplace.paging.operators import Operator
from autoplace.paging.page import HERE, OUT, TRAINED, Page

_SMALLEST_FROM_A_FILE = 512


def upload(ledger: Ledger, operator: Operator, source: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A copy onto a device, from the host or from another device."""
    is_plain = storage_api.has_own_memory(source)
    if source.get_device() >= 0 and (card := ledger.card(kwargs.get("device") or args[0].device)) is not None:
        links.check_once(source.device, card.device)
    if is_plain and source.is_cpu:
        current_move.advance(source.nbytes)
        if ledger.is_busy and (card := ledger.card(kwargs.get("device") or args[0].device)) is not None:
            card.scripts_own += source.nbytes
        if _keeps_its_bytes(operator, source, kwargs) and (result := _wait_on_host(ledger, source, kwargs)) is not None:
            return result
    result = attempts.run(ledger, operator, operator.op, args, kwargs)
    if is_plain and storage_api.is_plain_on_device(result) and result.nbytes >= _SMALLEST_FROM_A_FILE:
        _note_upload(ledger, source, result)
    return result


def download(ledger: Ledger, operator: Operator, source: Tensor, kwargs: dict[str, Any]) -> Tensor | None:
    """`source.cpu()`. None if the operator should run as usual."""
    page = ledger.pages.get(storage_api.key_of(source)) if storage_api.is_plain_on_device(source) else None
    if page is None or kwargs.get("non_blocking") or not _keeps_its_bytes(operator, source, kwargs):
        return None
    current_move.advance(source.nbytes)
    storage, card = storage_api.storage_of(source), ledger.cards[page.index]
    is_whole = source.nbytes == page.nbytes
    is_alias = ledger.lender is not None and card is not ledger.lender.home
    is_weight = page.is_weight if is_alias else current_move.is_parameter(source)
    with ledger.lock, operator_api.unobserved():
        is_short = not ledger.host.has_room_to_spare(max(current_move.bytes_left(), 0) + page.nbytes)
        row = _mapped(ledger, card, page) if is_whole and is_short and is_weight else None
        if row is None and page.state is OUT and page.copy is not None:
            start = int(source.storage_offset()) * source.element_size()
            row = card.copier.bytes_on_host(page.copy)[start : start + source.nbytes].clone()
        if row is None:
            return None
        result = torch.empty(0, dtype=source.dtype, device="cpu")
        result.set_(row.untyped_storage(), 0, source.shape, source.stride())
        if is_whole:
            note_source(result.untyped_storage(), source_of(storage))
        return result


def _keeps_its_bytes(operator: Operator, source: Tensor, kwargs: dict[str, Any]) -> bool:
    """Whether it makes a new tensor with the very bytes of `source`, in their order."""
    return (
        operator.makes_tensors
        and kwargs.get("dtype") in (None, source.dtype)
        and kwargs.get("memory_format") in (None, torch.preserve_format)
        and source.is_contiguous()
        and not (kwargs.get("pin_memory") or source.is_conj() or source.is_neg() or source.is_quantized)
        and dispatch_stack.is_empty()  # or a tracer below the mode must see the operator
    )


def _wait_on_host(ledger: Ledger, source: Tensor, kwargs: dict[str, Any]) -> Tensor | None:
    """A tensor on the device whose page is out from the start. None if it should be uploaded after all."""
    card = None if ledger.ended_by else ledger.card(kwargs["device"])
    if card is None or source.nbytes < card.smallest:
        return None
    with ledger.lock:
        current_move.announce_to(ledger, card)
        if not ledger.is_busy or not (current_move.is_parameter(source) or ledger.resting.files.locate(source)):
            return None
        place = card.arrivals.place_for(source.nbytes, card.room, current_move.is_parameter(source))
    if place is None:
        return None

    def allocate() -> Tensor:
        return torch.empty_strided(source.shape, source.stride(), dtype=source.dtype, device=card.device)

    result: Tensor = access.allocate(ledger, card.device, source.nbytes, allocate)
    with ledger.lock, operator_api.unobserved():
        storage = storage_api.storage_of(result)
        page = ledger.adopt(storage, is_new=True) if ledger.is_busy else None
        if page is None or page.state is not HERE or page.copy is not None:
            return None
        ledger.resting.files.note_upload(source, result)
        if current_move.is_parameter(source):
            page.note_reading(may_be_trained=False)
        try:
            card.rest_from_the_start(page, storage, source, place)
        except HostIsFull:
            return None
    return result


def _note_upload(ledger: Ledger, source: Tensor, target: Tensor) -> None:
    """`target` has been filled from `source`, which may be a weight, and may show a part of a file."""
    with ledger.lock:
        ledger.resting.files.note_upload(source, target)
        page, storage = ledger.pages.get(storage_api.key_of(target)), storage_api.storage_of(target)
        if page is None or page.state is not HERE or page.copy is not None:
            return
        if current_move.is_parameter(source) and page.role is not TRAINED:
            page.note_reading(may_be_trained=False)
            ledger.cards[page.index].schedule.relist(page)
        elif source.is_cpu and ledger.resting.prefers_file(page, storage) and _have_one_layout(source, target):
            ledger.resting.rest_in_file(page, storage, source)  # now, while the host has the bytes to compare


def _have_one_layout(source: Tensor, target: Tensor) -> bool:
    """Whether a copy leaves them with the same bytes in the same order."""
    are_dense = source.is_contiguous() and target.is_contiguous() and source.shape == target.shape
    return are_dense and not any(tensor.is_conj() or tensor.is_neg() for tensor in (source, target))


def _mapped(ledger: Ledger, card: Card, page: Page) -> Tensor | None:
    """The page's bytes as a mapping of its file, if it has one that still holds them."""
    storage, copy = page(), page.copy
    if storage is not None and not isinstance(copy, FileCopy) and source_of(storage) is not None:
        is_out = page.state is OUT and copy is not None
        on_host = card.copier.bytes_on_host(copy) if is_out and copy else card.copier.read_now(page, storage)
        copy = ledger.resting.confirm(storage, on_host, page.nbytes)
    return ledger.mappings.row_of(copy) if isinstance(copy, FileCopy) else None
