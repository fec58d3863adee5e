"""The address to give for a page, which depends on what the caller may do with it.

- *Inside a call* of a module, an autograd function or an optimizer, a raw kernel is likely to follow. So the page comes
  back, counts as written, and stays until that call ends.
- *Outside*, it is nearly always a saver that tells tensors apart by address. Bringing each back would give them all
  the same few addresses. So nothing moves, and a page that is out gives the address of its copy.

Pages take the same memory in turn, while a script expects live tensors to have different addresses. So an address
remembers its storage. It equals no other storage's, and lies before or after all of those.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from torch import UntypedStorage

from autoplace._torch import call_frames, storage_api
from autoplace.paging import access
from autoplace.paging.holds import Pointers
from autoplace.paging.ledger import Ledger
from autoplace.paging.page import HERE, OUT, Page

_OWNER = "_autoplace_identity"  # an attribute of storages
_POINTERS = "<autoplace pointers>"  # among a frame's variables, so that they end with its call
_SMALL, _ALL_SMALL = 1 / 256, 1 / 32  # of the budget: a page that stays for good, and all such pages together
_NOWHERE, _APART, _PLACES = 1 << 62, 1 << 37, 1 << 25  # addresses that no machine maps


class OwnedAddress(int):
    owner: object

    def __eq__(self, other: object) -> bool:
        return int.__eq__(self, other) if type(other) is not OwnedAddress or other.owner is self.owner else False

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__

    def _lead_over(self, other: int) -> int:
        if type(other) is OwnedAddress and other.owner is not self.owner:
            return id(self.owner) - id(other.owner)
        return int(self) - other

    def __lt__(self, other: int) -> bool:
        return self._lead_over(other) < 0

    def __le__(self, other: int) -> bool:
        return self._lead_over(other) <= 0

    def __gt__(self, other: int) -> bool:
        return self._lead_over(other) > 0

    def __ge__(self, other: int) -> bool:
        return self._lead_over(other) >= 0

    def __add__(self, other: int) -> Any:
        return _owned(int(self) + other, self.owner) if type(other) is int else int(self) + other

    __radd__ = __add__

    def __sub__(self, other: int) -> Any:
        return self + -other if type(other) is int else int(self) - other

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def _owned(number: int, owner: object) -> OwnedAddress:
    found = OwnedAddress(number)
    found.owner = owner
    return found


def address(ledger: Ledger, storage: UntypedStorage) -> int:
    number = _place_of(ledger, storage)
    if not number or ledger.is_kept(storage) or not storage.resizable():  # it stays, and others may show it too
        return number
    return _owned(number, vars(storage).setdefault(_OWNER, object()))


def _place_of(ledger: Ledger, storage: UntypedStorage) -> int:
    key = storage_api.key_of_storage(storage)
    if ledger.holds.is_operand(key):
        return storage_api.address_of(storage)
    frame = _innermost_call()
    if frame is not None:
        return _for_a_kernel(ledger, storage, frame)
    if (twin := ledger.twins.by_key.get(key)) is not None and twin.is_home:  # it may be written through the address
        with access.writing(ledger, storage):
            pass
    with ledger.lock:
        page = ledger.pages.get(key)
        if page is not None and not ledger.is_moving():
            return _for_a_saver(ledger, page, storage)
        if ledger.twins.away(key) is not None and not ledger.is_moving():
            return _NOWHERE + key // 16 % _PLACES * _APART
        return storage_api.address_of(storage)


def _innermost_call() -> FrameType | None:
    frame: FrameType | None = sys._getframe(3)
    while frame is not None and not call_frames.encloses_a_call(frame):
        frame = frame.f_back
    return frame


def _for_a_kernel(ledger: Ledger, storage: UntypedStorage, frame: FrameType) -> int:
    with ledger.lock:
        if ledger.is_moving():
            return storage_api.address_of(storage)
        pointers = frame.f_locals.get(_POINTERS)
        if pointers is None:
            pointers = frame.f_locals[_POINTERS] = Pointers()
            ledger.holds.calls.add(pointers)
        key = storage_api.key_of_storage(storage)
        pointers.keys.pop(key, None)
        pointers.keys[key] = None
    with access.writing(ledger, storage):
        _keep_if_small(ledger, storage)
        return storage_api.address_of(storage)


def _keep_if_small(ledger: Ledger, storage: UntypedStorage) -> None:
    """Its address may outlive the call, in a table for a kernel or as the key of a cache."""
    card = None if ledger.ended_by else ledger.card(storage.device)
    if card is None or ledger.is_kept(storage):
        return
    nbytes = storage_api.size_of(storage)
    with ledger.lock:
        is_small = card.smallest <= nbytes <= _SMALL * card.budget
        if is_small and sum(card.pointed_at.values()) + nbytes <= _ALL_SMALL * card.budget:
            card.pointed_at[storage] = nbytes
            ledger.keep(storage)


def _for_a_saver(ledger: Ledger, page: Page, storage: UntypedStorage) -> int:
    """It may be a kernel after all, so a write through the address must not be lost."""
    card = ledger.cards[page.index]
    page.forget_casts()
    if page.state is HERE and page.copy is not None:
        card.drop_copy(page)
    if page.state is not OUT or page.copy is None:
        return storage_api.address_of(storage)
    card.copier.finish()
    return page.copy.address() or _NOWHERE + page.number % _PLACES * _APART
