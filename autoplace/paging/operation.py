"""One operator while the ledger is busy: its operands are brought back before it, and its results adopted after it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from autoplace._torch import storage_api
from autoplace.paging import casts, nursery, room
from autoplace.paging.card import Card
from autoplace.paging.ledger import Ledger
from autoplace.paging.operators import Operator, argument_tensors
from autoplace.paging.page import FROZEN, OUT, Page

_WORKSPACE = 3  # times its operands, is left free for a convolution
_LARGEST_WORKSPACE = 1 / 4  # of the budget
_SURPRISE = 2  # times the guess from its operands, is the most that a larger batch is expected to make
_LANDMARK_RETURNS = 2  # a tensor that comes back so often is a landmark, like a weight, although it is no Parameter


class Operation:
    """Its methods run under the ledger's lock, while the operator's arguments are held."""

    __slots__ = (
        *("_held", "_leaves_young", "_visits", "args", "cards", "is_recorded"),
        *("kwargs", "ledger", "operator", "pages", "tensors"),
    )

    def __init__(self, ledger: Ledger, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.ledger, self.operator, self.args, self.kwargs = ledger, operator, args, kwargs
        self.tensors = argument_tensors(args) + argument_tensors(kwargs.values()) if kwargs else argument_tensors(args)
        self.is_recorded = True  # in the schedule; a direct access is not, since it may happen only when a page is out
        self.cards: list[Card] = []
        self.pages: list[Page | None] = []
        self._visits: list[tuple[int, int | None, float, int]] = []  # by card: code, position, seconds, expected bytes
        self._held: set[int] | None = None
        # What is made on a named device, by a library or by a raw kernel is often a weight, and is a page at once.
        self._leaves_young = operator.leaves_young and "device" not in kwargs

    @property
    def was_expected(self) -> bool:
        return any(position is not None for _, position, _, _ in self._visits)

    def begin(self) -> None:
        """Make room, and bring the operands back. It is called again for each try."""
        ledger = self.ledger
        if not ledger.is_busy:  # another thread has just turned paging off
            return
        if ledger.dead or ledger.needs_recount:
            ledger.settle()
        is_first_try = not self._visits
        if is_first_try:
            self.find_pages()
            if self.is_recorded and any(map(Card.is_in_fragments, self.cards)):
                self._defragment()
            self._visits = [self._visit(card) for card in self.cards]
        self._held = None
        for card, (_, _, seconds, expected) in zip(self.cards, self._visits, strict=True):
            stalls, moved = card.stalls, card.schedule.copies_awaited
            start = stalls and stalls.mark()
            self._prepare(card, seconds, expected, is_first_try)
            if stalls is not None and card.schedule.copies_awaited != moved:
                stalls.note_since(start)

    def release_operands(self) -> None:
        """The operator has what it needs. Compiled code frees its inputs early, unless they are held here."""
        self.tensors = []

    def end(self, result: Any) -> None:
        ledger, operator = self.ledger, self.operator
        if operator.may_resize:
            for page in self.pages:
                if page is not None:
                    ledger.follow_size(page)
        if not ledger.is_busy:
            return
        made = self._take_in(result) if operator.makes_tensors else []
        if not self.is_recorded:
            return
        for card, (code, position, seconds, _) in zip(self.cards, self._visits, strict=True):
            pages, results = self.pages, made
            if len(self.cards) > 1:
                pages, results = _on(card, pages), _on(card, results)
            nbytes = sum([page.nbytes for page in results if page is not None and page not in pages])
            grown = ledger.promote(card, card.schedule.recording.end - nursery.AGE) if card.nursery.members else []
            card.schedule.end(code, position, seconds, nbytes, pages + results, grown)
            if ledger.listener.wants_operators:
                ledger.listener.on_operator(card.reading())

    def _take_in(self, result: Any) -> list[Page | None]:
        """The page of each result on a device. None for one that is small or young."""
        ledger, operator, made = self.ledger, self.operator, list[Page | None]()
        source = self.pages[0] if operator.is_cast and self.pages else None
        may_be_young = self._leaves_young and (source is None or source.role is not FROZEN)
        for tensor in storage_api.dense_parts([result] if type(result) is Tensor else argument_tensors((result,))):
            if not tensor.is_cpu:
                card = ledger.cards.get(tensor.get_device()) if may_be_young else None
                is_young = (
                    card is not None and storage_api.key_of(tensor) not in ledger.pages and card.take_young(tensor)
                )
                made.append(None if is_young else ledger.adopt(storage_api.storage_of(tensor), is_new=True))
        if source is not None and len(made) == len(self.pages) == 1 and made[0] is not None:
            casts.note_cast(self.args[0], source, result, made[0])
        return made

    def find_pages(self) -> None:
        ledger, self.pages, self.cards = self.ledger, [], []
        self.tensors = storage_api.dense_parts(self.tensors)
        target = self.kwargs.get("device")
        if isinstance(target, torch.device) and (card := ledger.card(target)) is not None:
            self.cards.append(card)
        for tensor in self.tensors:
            key, is_plain = storage_api.key_of(tensor), type(tensor) is Tensor
            page = ledger.pages.get(key)
            card = ledger.cards.get(tensor.get_device() if page is None else page.index)
            if page is None and not (self._leaves_young and is_plain and card and key in card.nursery.members):
                page = ledger.page_of(tensor)
                card = card or ledger.cards.get(tensor.get_device())
            self.pages.append(page)
            if page is not None and not is_plain:
                ledger.training.note_use(page, tensor)
            if card is not None and card not in self.cards:
                self.cards.append(card)
        if not self.is_recorded:
            for storage in self.args:
                if isinstance(storage, UntypedStorage) and (page := ledger.adopt(storage, is_new=False)) is not None:
                    self.pages.append(page)
                    self.cards += [card for card in [ledger.cards[page.index]] if card not in self.cards]

    def _defragment(self) -> None:
        """Empty the cards, of the operands too, and let their pages return into a few large segments."""
        for card in filter(Card.is_in_fragments, self.cards):
            self.ledger.promote(card, born_by=math.inf)
            with self.ledger.holds.without_innermost():
                room.clear(card, self.ledger.holds.keys())
            card.gather_free_memory()
        self.find_pages()

    def _visit(self, card: Card) -> tuple[int, int | None, float, int]:
        """Tell the card's schedule where the program is."""
        operator, landmark = self.operator, 0
        if not self.is_recorded:
            return 0, None, 0.0, operator.guess_bytes(self.args, self.kwargs, self.tensors)
        for page in self.pages:
            if page is not None and page.is_weight:
                landmark = page.name
                break
            if page is not None and page.returns >= _LANDMARK_RETURNS:
                landmark = landmark or page.name
        in_backward = self.ledger.training.is_in_backward()
        code = hash((operator.code, landmark, in_backward, torch.is_grad_enabled(), len(self.pages)))
        seconds = card.count_work(operator.flops(self.args)) if operator.count_flops else 0.0
        card.schedule.pass_time(card.nursery.take_seconds(card.schedule.rates))
        position, expected = card.schedule.begin(code, landmark != 0, seconds)
        if expected is None:
            goes_elsewhere = self.kwargs.get("device") is not None and card is not self.ledger.card(
                self.kwargs["device"]
            )
            expected = 0 if goes_elsewhere else operator.guess_bytes(self.args, self.kwargs, self.tensors)
            expected = expected if expected <= card.budget else 0  # it will fail or is wrong, so evict nothing for it
        elif expected and card.schedule.growth > 1:  # the guess is a check, since a wrong match looks like growth
            guess = operator.guess_bytes(self.args, self.kwargs, self.tensors)
            expected = max(expected, min(int(expected * card.schedule.growth), _SURPRISE * guess))
        expected = max(expected, operator.expected_bytes or 0)
        if operator.is_convolution:
            expected += workspace_for(self.tensors, card)
        return code, position, seconds, expected

    def _prepare(self, card: Card, seconds: float, expected: int, is_first_try: bool) -> None:
        card.copier.note_stream()
        if card.until_reading < 0:
            card.measure_and_adapt()
            self.ledger.look_closer([card])
        if card.copier.pool.empty_since:
            card.return_empty_slabs()
        index, schedule = card.device.index, card.schedule
        pages = [page for page in self.pages if page is not None and page.index == index]
        missing = {page: None for page in pages if page.state is OUT}
        for page in missing:
            room.fetch_now(card, page, self.held())
        if card.room < expected:
            room.make(card, expected, self.held())
        # Other copies are queued before compute is made to wait for these, or they would wait too.
        arrival = max([page.ready_at for page in pages if page.arrival is not None], default=0.0)
        if self.is_recorded and is_first_try:  # later, a prefetch would take the room that was made for the operator
            room.look_ahead(card, expected, schedule.expect_wait(arrival) + seconds + schedule.aftermath, self.held)
        if room.is_worth_a_look(card, expected) and card.copier.is_at_home():
            room.find_a_piece(card, expected, self.held())
        written: Any = () if self.operator.written == [] else self._written_keys()
        for page in pages:
            if page.copy is not None or page.arrival is not None or written:
                card.prepare(page, page.key in written)

    def _written_keys(self) -> set[int]:
        if self.operator.written is None:
            return {page.key for page in self.pages if page is not None} - self.ledger.holds.only_read()
        written = self.operator.written_tensors(self.args, self.kwargs)
        return set(map(storage_api.key_of, storage_api.dense_parts(written)))

    def held(self) -> set[int]:
        if self._held is None:
            self._held = self.ledger.holds.keys()
        return self._held


def workspace_for(tensors: Sequence[Tensor], card: Card) -> int:
    """cuDNN hides a lack of memory by taking a slower algorithm, which also rounds differently."""
    nbytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    return int(min(_WORKSPACE * nbytes, _LARGEST_WORKSPACE * card.budget))


def _on(card: Card, pages: list[Page | None]) -> list[Page | None]:
    return [page if page is not None and page.index == card.device.index else None for page in pages]
