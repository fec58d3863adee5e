"""Bringing pages back for code that uses their memory without an operator."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import UntypedStorage

from autoplace._torch import operator_api, storage_api
from autoplace.errors import OutOfRoomError
from autoplace.paging import attempts
from autoplace.paging.card import Card
from autoplace.paging.holds import Keys
from autoplace.paging.ledger import Ledger
from autoplace.paging.operators import Operator
from autoplace.paging.page import OUT
from autoplace.text.sizes import format_size

_READ, _WRITE, _ALLOCATE = Operator("a direct read"), Operator("a tensor's raw memory"), Operator("a new storage")
_READ.written = _ALLOCATE.written = []
_READ.makes_tensors = _WRITE.makes_tensors = _ALLOCATE.makes_tensors = False
_ALLOCATE.may_repeat = True


def reading(ledger: Ledger, *values: Any) -> contextlib.AbstractContextManager[None]:
    """Inside, these tensors and storages are on their devices."""
    return _using(ledger, _READ, values)


def writing(ledger: Ledger, *values: Any) -> contextlib.AbstractContextManager[None]:
    """As `reading`, and they may be changed."""
    return _using(ledger, _WRITE, values)


@contextlib.contextmanager
def _using(ledger: Ledger, operator: Operator, values: Sequence[Any]) -> Iterator[None]:
    keys = Keys(storage_api.key_of_storage(value) for value in values if isinstance(value, UntypedStorage))
    with ledger.holds.holding(keys, *values):
        if ledger.is_busy:
            with operator_api.unobserved():
                attempts.run(ledger, operator, lambda *_: None, values, {}, is_recorded=False)
        yield


def allocate(ledger: Ledger, device: torch.device, nbytes: int, make: Callable[[], Any]) -> Any:
    """Make room for a storage that is allocated without an operator, and call `make`."""
    if not ledger.is_busy:
        ledger.expect(device, nbytes)
    with ledger.holds.holding():
        keywords = {"device": device, "dtype": torch.uint8}
        return attempts.run(ledger, _ALLOCATE, lambda *_, **__: make(), ([nbytes],), keywords, is_recorded=False)


def end_paging(ledger: Ledger, purpose: str) -> None:
    """Return every page to its device, and page no more. `purpose` names what needs that.

    Raises:
        OutOfRoomError: They do not fit. Paging goes on.
    """
    with ledger.twins.lock, ledger.lock:
        if ledger.ended_by:
            return
        ledger.settle()
        home = None if ledger.lender is None else ledger.lender.home
        needs = {
            card: _check_room(card, ledger.twins.bytes_away() * (card is home), purpose)
            for card in ledger.cards.values()
        }
        if ledger.lender is not None:
            ledger.lender.recall_all()
            ledger.settle()
        for card, needed in needs.items():
            try:
                for page in [page for page in card.pages.values() if page.state is OUT]:
                    card.fetch(page)
            except BaseException as error:
                ledger.needs_recount = True
                if not isinstance(error, torch.OutOfMemoryError):
                    raise
                raise _refusal(card, needed, purpose) from None
        ledger.end(purpose)


def _check_room(card: Card, away: int, purpose: str) -> int:
    """The bytes that the card needs for all of its tensors."""
    missing = away + sum(page.nbytes for page in card.pages.values() if page.state is OUT)
    card.capacity.read()
    needed = card.capacity.allocated() + missing
    if missing and needed > card.capacity.nbytes:
        card.capacity.give_up_margin()
    if missing and needed > card.capacity.nbytes:
        raise _refusal(card, needed, purpose)
    return needed


def _refusal(card: Card, needed: int, purpose: str) -> OutOfRoomError:
    return OutOfRoomError(
        f"{purpose} needs every tensor on its device, but {card.device} would run out of memory: they take "
        f"{format_size(needed)}, and it offers {format_size(card.capacity.nbytes)}. Delete some of them, "
        "or move them to the CPU, first. Paging is still on."
    )
