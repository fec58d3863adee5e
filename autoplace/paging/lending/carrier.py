"""Moves the bytes of home storages between cards.

A crossing is an ordinary paged copy. It makes the current streams of both cards wait for each other, so it needs
neither peer access nor a stream of its own. Whoever calls these methods holds the lock of the twins.

Ctrl-C may come between any two lines. So a place is listed only once it has the bytes, and is struck off before it
loses them.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from autoplace._torch import operator_api, storage_api
from autoplace.paging import access, attempts, operators
from autoplace.paging.card import Card
from autoplace.paging.files.finder import note_source, source_of
from autoplace.paging.host import HostIsFull
from autoplace.paging.ledger import Ledger
from autoplace.paging.lending.twins import Twin
from autoplace.paging.page import HERE

_TO_COPY, _COPY = torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default


class Carrier:
    def __init__(self, ledger: Ledger, home: Card) -> None:
        self._ledger, self._twins, self._home = ledger, ledger.twins, home
        self._leads: dict[int, float] = {}  # by card, when it last sent a tensor

    def is_fixed(self, storage: UntypedStorage) -> bool:
        """Whether something may point into its memory at home, and write there unseen."""
        ledger = self._ledger
        is_managed = ledger.is_kept(storage) or not storage.resizable()
        held = ledger.holds.keys()
        return is_managed or storage_api.key_of_storage(storage) in held

    def send(self, storage: UntypedStorage, index: int, is_written: bool) -> Tensor:
        """A tensor on a borrowed card that has the storage's bytes. A fixed storage must not be written."""
        twin = self._twins.by_key.get(storage_api.key_of_storage(storage))
        far = None if twin is None else twin.far.get(index)
        if far is None:
            source = self._source(storage, twin)
            far = self.copy_to(source, index)
            if not len(source) or ((twin is None or twin.is_home) and self.is_fixed(storage)):
                return far
            twin = twin or self._twins.add(storage, len(source), {}, is_home=True)
            twin.far = {**twin.far, index: far}
            is_written |= self._should_move(twin, source, far)
        assert twin is not None
        if is_written:
            self.leave_only(storage, twin, index)
        return far

    def fetch(self, twin: Twin, is_written: bool, may_move: bool) -> None:
        """Give a storage its bytes at home."""
        storage = twin()
        if storage is not None and not twin.is_home:
            source = self._source(storage, twin)
            target = self._fill(storage, source)
            twin.is_home = True
            is_written |= self._should_move(twin, source, target) and may_move
        if is_written:
            self._twins.by_key.pop(twin.key, None)
            twin.far = {}

    def leave_only(self, storage: UntypedStorage, twin: Twin, index: int) -> None:
        twin.far = {index: twin.far[index]}
        if twin.is_home:
            twin.is_home = False
            self._ledger.vacate(self._home, storage)

    def copy_to(self, source: Tensor, index: int) -> Tensor:
        copy: Tensor = self._cross(_TO_COPY, (source,), {"device": self._ledger.cards[index].device}, index)
        return copy

    def _source(self, storage: UntypedStorage, twin: Twin | None) -> Tensor:
        if twin is not None and not twin.is_home:
            storage = storage_api.storage_of(next(iter(twin.far.values())))
        page = self._ledger.pages.get(storage_api.key_of_storage(storage))
        return _row(storage, storage_api.size_of(storage) if page is None else page.nbytes)

    def _fill(self, storage: UntypedStorage, source: Tensor) -> Tensor:
        ledger, home, nbytes = self._ledger, self._home, len(source)

        def allocate() -> None:
            with ledger.lock:
                home.copier.resize(storage, nbytes)
                ledger.adopt(storage, is_new=True)

        if storage_api.size_of(storage) or storage_api.key_of_storage(storage) in ledger.pages:  # after an interrupt
            ledger.vacate(home, storage)
        target = _row(storage, nbytes)
        with operator_api.unobserved(), ledger.holds.holding(target):
            access.allocate(ledger, home.device, nbytes, allocate)
            home.copier.share_with_all_streams(target)
            self._cross(_COPY, (target, source), {}, home.device.index)
        return target

    def _cross(self, op: Any, args: tuple[Tensor, ...], kwargs: dict[str, Any], index: int) -> Any:
        """A whole storage crosses, of which the script's other streams may be using other parts."""
        ledger, operator = self._ledger, operators.known.get(id(op)) or operators.describe(op)
        with ledger.lock:
            self._home.copier.join_streams()
        with operator_api.unobserved(), ledger.holds.holding(*args):
            result = attempts.run(ledger, operator, op, args, kwargs)
        with ledger.lock:
            self._home.copier.join_streams()
            self._note_turn(ledger.cards[args[-1].get_device()], ledger.cards[index])
        return result

    def _note_turn(self, sender: Card, receiver: Card) -> None:
        """Since the receiver last sent a tensor, it has been idle for as long as the others have computed more."""
        total = sum(card.schedule.computing for card in self._ledger.cards.values())
        if (lead := self._leads.pop(receiver.device.index, None)) is not None:
            receiver.schedule.begin_turn(max(total - 2 * receiver.schedule.computing - lead, 0))
        self._leads[sender.device.index] = total - 2 * sender.schedule.computing

    def _should_move(self, twin: Twin, source: Tensor, target: Tensor) -> bool:
        """After a crossing. Most tensors cross once. One that crosses again, such as a mask, serves both cards."""
        ledger, is_first = self._ledger, not twin.has_crossed
        twin.has_crossed = True
        note_source(storage_api.storage_of(target), source_of(storage_api.storage_of(source)))
        with ledger.lock:
            old, new = (ledger.pages.get(storage_api.key_of(each)) for each in (source, target))
            if old is not None and new is not None and new.state is HERE and (old.is_weight or old.stays is not None):
                new.take_role_of(old)
                if old.stays is False:
                    if old.state is HERE and old.copy is not None and old.copy.is_pinned:
                        ledger.cards[old.index].drop_copy(old)  # so that the new copy can take its place
                    with contextlib.suppress(HostIsFull):
                        ledger.cards[new.index].save(new)
                ledger.cards[new.index].schedule.relist(new)
        return is_first or (old is not None and old.is_weight)


def _row(storage: UntypedStorage, nbytes: int) -> Tensor:
    """All of a storage as bytes, whether or not it has memory now."""
    with operator_api.unobserved():
        return storage_api.with_geometry(storage_api.start_of(storage, torch.uint8), (nbytes,), (1,), 0)
