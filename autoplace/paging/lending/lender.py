"""Runs an operator on the card where it belongs, and shows the script only the home card.

Inside a block, that is the block's card. Elsewhere it is the card of a weight among its operands, or of the block whose
backward is running, or else the one that has most of its bytes. So optimizer state stays with its weight.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from autoplace._torch import dispatch_stack, operator_api, storage_api
from autoplace.hardware.devices import random_state, set_random_state
from autoplace.paging import lists
from autoplace.paging.card import Card
from autoplace.paging.ledger import Ledger
from autoplace.paging.lending.aliases import Aliases
from autoplace.paging.lending.carrier import Carrier
from autoplace.paging.lending.seats import current
from autoplace.paging.operators import Operator, OperatorKind, argument_tensors
from autoplace.text.console import say

Paged = Callable[[Ledger, Operator, Sequence[Any], dict[str, Any], bool], Any]


class Lender:
    def __init__(self, ledger: Ledger, home: Card, paged: Paged) -> None:
        """`paged` runs an operator on the card that its arguments name."""
        self.home, self.borrowed = home, dict[int, Card]()
        self.given_back: set[int] = set()
        self.kept_at_home: dict[str, None] = {}  # the names of what has made a block stay
        self._ledger, self._twins, self._paged, self._index = ledger, ledger.twins, paged, home.device.index
        self._carrier = Carrier(ledger, home)

    def run(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], is_nested: bool) -> Any:
        """`is_nested` says that code which may use addresses is running it, such as a custom operator."""
        operands, may_travel = [], not is_nested and dispatch_stack.is_empty()
        for tensor in argument_tensors(args) + argument_tensors(kwargs.values()) if kwargs else argument_tensors(args):
            if (index := tensor.get_device()) == self._index:
                operands.append(tensor)
                may_travel = may_travel and storage_api.is_ordinary(tensor)
            elif index >= 0:
                may_travel = self._leave_to_script(index)
        target = kwargs.get("device")
        if target is not None and target.type != "cpu" and (card := self._ledger.card(target)) is not self.home:
            may_travel = card is not None and self._leave_to_script(card.device.index)
            target = None
        if not operator.may_travel or not (operands or (target is not None and target.type != "cpu")):
            return self._paged(self._ledger, operator, args, kwargs, True)
        with self._twins.lock:
            if not may_travel:
                self.recall(operator, args, kwargs)
                return self._paged(self._ledger, operator, args, kwargs, True)
            if operator.kind is OperatorKind.LISTS:
                return self._run_rows(operator, args, kwargs)
            only_looks = target.type == "cpu" if target is not None else operator.only_looks
            index = self._with_most_bytes(operands) if only_looks else self._choose(operands)
            return self._run_on(index, operator, args, kwargs, operands)

    def recall(self, operator: Operator, args: Sequence[Any], kwargs: Any) -> None:
        """Bring home the operands of something that cannot travel. It is taken to write them, unless it is a read."""
        storages = [storage_api.storage_of(x) for x in storage_api.dense_parts(argument_tensors((args, kwargs)))]
        storages = [x for x in (*storages, *args) if isinstance(x, UntypedStorage) and x.device == self.home.device]
        if not storages:
            return
        is_read = operator.op is None and operator.written == []
        with self._twins.lock:
            for storage in storages:
                if (twin := self._twins.by_key.get(storage_api.key_of_storage(storage))) is not None:
                    self._carrier.fetch(twin, is_written=not is_read, may_move=False)
        if not is_read and not operator.is_torchs:
            self._keep_block_at_home(operator.name)

    def recall_all(self) -> None:
        with self._twins.lock:
            for twin in list(self._twins.by_key.values()):
                self._carrier.fetch(twin, is_written=True, may_move=True)

    def join(self, stream: Any) -> None:
        """Make a stream of the home card wait for all that the borrowed cards have been given."""
        for card in list(self.borrowed.values()):
            stream.wait_stream(_stream_of(card))

    def borrow(self, card: Card) -> None:
        """Weights that move leave holes in the home card's slabs. This card fills those before it pins more RAM."""
        self.borrowed[card.device.index] = card
        card.copier.pool.donor = self.home.copier.pool, self.home.copier.finish

    def give_back(self, index: int, reason: str) -> None:
        """What is on the card comes home when it is next used. Until then the card pages it, if it needs the room."""
        card = self.borrowed.pop(index, None)
        if card is not None:
            self.given_back.add(index)
            say(f"{card.device} no longer helps, because {reason}.")

    def _leave_to_script(self, index: int) -> bool:
        self.give_back(index, "the script has begun to use it")
        return False

    # Where

    def _choose(self, operands: list[Tensor]) -> int:
        seat = current.seat
        if seat is not None:
            return seat.index
        index, backward = current.recomputed
        chosen, twins, pages = None, self._twins.by_key, self._ledger.pages
        for tensor in operands:
            key, card = storage_api.key_of(tensor), self._index
            if (twin := twins.get(key)) is not None and twin.far:
                card, holder = next(iter(twin.far.items()))
                key = storage_api.key_of(holder)
            page = pages.get(key)
            is_weight = (page is not None and page.is_weight) or (
                type(tensor) is not Tensor and isinstance(tensor, nn.Parameter)
            )
            # A copy of a weight, such as a moving average, goes to the weight's card, and not the other way round.
            if is_weight and chosen in (None, self._index):
                chosen = card
        if chosen is not None:
            if chosen != index:
                current.recomputed = -1, -1
            return chosen
        is_its_backward = backward >= 0 and backward == operator_api.backward_pass_id()
        return index if is_its_backward else self._with_most_bytes(operands)

    def _with_most_bytes(self, operands: list[Tensor]) -> int:
        """A tie goes to the last operand. That is the gradient when an optimizer updates its state."""
        present = collections.Counter[int]()
        for tensor in reversed(operands):
            twin = self._twins.by_key.get(storage_api.key_of(tensor))
            for index in (self._index,) if twin is None else (*twin.far, *[self._index] * twin.is_home):
                present[index] += tensor.nbytes
        return max(present, key=present.__getitem__, default=self._index)

    def _keep_block_at_home(self, cause: str) -> None:
        """Otherwise its tensors would cross several times at each call."""
        seat = current.seat
        if seat is not None and seat.index in self.borrowed:
            seat.index, seat.is_fixed = self._index, True
            if cause not in self.kept_at_home:
                self.kept_at_home[cause] = None
                with self._ledger.lock:  # the deal gave this card fewer blocks, and so let too many weights stay
                    for page in self.home.pages.values():
                        page.note_dealt(None)
                say(f"The blocks that use {cause} stay on {self.home.device}, since it can run only there.")

    # Running

    def _run_rows(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """An operator over lists runs once for each card that has some of their rows."""
        by_card: dict[int, list[int]] = {}
        for number, row in enumerate(lists.rows(args, kwargs)):
            by_card.setdefault(self._choose(self._at_home(row)), []).append(number)
        if len(by_card) < 2:
            index = next(iter(by_card), self._index)
            return self._run_on(index, operator, args, kwargs, self._at_home((args, kwargs)))
        results: dict[int, Any] = {}
        for index, numbers in by_card.items():
            own = lists.only_rows(args, kwargs, numbers)
            results.update(zip(numbers, self._run_on(index, operator, *own, self._at_home(own)) or (), strict=False))
        return [results[number] for number in sorted(results)] or None

    def _at_home(self, values: Sequence[Any]) -> list[Tensor]:
        return [tensor for tensor in argument_tensors(values) if tensor.get_device() == self._index]

    def _run_on(
        self, index: int, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], operands: list[Tensor]
    ) -> Any:
        written = set(map(storage_api.key_of, operator.written_tensors(args, kwargs))) if operator.written else ()
        card, has_failed = self.borrowed.get(index), False
        if card is not None and not (written and self._writes_fixed_memory(operands, written)):
            try:
                return self._run_far(card, operator, args, kwargs, written)
            except RuntimeError as error:  # the card may lack the room or the kernel; a mistake fails at home too
                if isinstance(error, torch.OutOfMemoryError) and not operator.may_repeat:
                    raise
                has_failed = True
        for tensor in operands:
            twin = self._twins.by_key.get(storage_api.key_of(tensor))
            if twin is not None and (not twin.is_home or twin.key in written):
                is_given_back = not self.given_back.isdisjoint(twin.far)
                self._carrier.fetch(twin, is_written=twin.key in written or is_given_back, may_move=True)
        result = self._paged(self._ledger, operator, args, kwargs, True)
        if has_failed:
            self._keep_block_at_home(operator.name)
        return result

    def _writes_fixed_memory(self, operands: list[Tensor], written: set[int]) -> bool:
        return any(
            self._carrier.is_fixed(storage_api.storage_of(tensor))
            for tensor in operands
            if (key := storage_api.key_of(tensor)) in written and self._twins.away(key) is None
        )

    def _run_far(self, card: Card, operator: Operator, args: Sequence[Any], kwargs: Any, written: Any) -> Any:
        aliases = Aliases(self._ledger, self._carrier, self.home.device, card.device, written)
        far_args = aliases.lower(args)
        far_kwargs = dict(zip(kwargs, aliases.lower(kwargs.values()), strict=True)) if kwargs else kwargs
        # A generator that is given advances by itself, whichever card's it is.
        draws = operator.is_random and not any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values()))
        if draws or (operator.source is not None and aliases.meets_the_host):
            with self._drawing_at_home(card) if draws else self._in_the_scripts_order(card):
                return aliases.lift(self._paged(self._ledger, operator, far_args, far_kwargs, True))
        return aliases.lift(self._paged(self._ledger, operator, far_args, far_kwargs, True))

    @contextlib.contextmanager
    def _drawing_at_home(self, card: Card) -> Iterator[None]:
        """There is one stream of random numbers. The card draws from the home card's, and keeps its own as it was."""
        own = random_state(card.device)
        try:
            set_random_state(card.device, random_state(self.home.device))
            yield
            set_random_state(self.home.device, random_state(card.device))
        finally:
            set_random_state(card.device, own)

    @contextlib.contextmanager
    def _in_the_scripts_order(self, card: Card) -> Iterator[None]:
        """The script orders its copies from and to the host by the stream that it knows of."""
        near, far = _stream_of(self.home), _stream_of(card)
        far.wait_stream(near)
        try:
            yield
        finally:
            near.wait_stream(far)


def _stream_of(card: Card) -> Any:
    return torch.get_device_module(card.device.type).current_stream(card.device)
