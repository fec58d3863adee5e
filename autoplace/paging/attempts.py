"""Running something on a device that may be full, and trying again with more room.

Room is made ahead, so this is the backstop: for a size that was guessed too low, for a fragmented allocator, and for
memory that another program has taken.
"""

from __future__ import annotations

import gc
import math
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from autoplace.errors import OutOfRoomError
from autoplace.paging import messages, room
from autoplace.paging.card import Card
from autoplace.paging.effects import save_effects
from autoplace.paging.host import HostIsFull
from autoplace.paging.ledger import Ledger
from autoplace.paging.operation import Operation, workspace_for
from autoplace.paging.operators import Operator

# cuDNN, cuBLAS and the driver allocate for themselves, and fail in their own words.
_LIBRARY_IS_SHORT = re.compile(
    r"unable to find an engine|_ALLOC(ATION)?_FAILED|CUBLAS_STATUS_NOT_INITIALIZED"
    r"|(CUDA|HIP)\]?( driver)?( error)?: out of memory|Cuda failure .{0,4}'out of memory'|Failed to CUDA calloc"
)
_FIRST_BITE, _LAST_BITE = 1 / 32, 16  # of the budget
_PATIENCE = 20  # seconds, for other threads' operators to end
_jitter = random.Random()  # not the script's generator


def is_out_of_memory(error: BaseException) -> bool:
    """Our own error does not count, since everything has been tried by then."""
    if isinstance(error, torch.OutOfMemoryError):
        return not isinstance(error, OutOfRoomError)
    return isinstance(error, RuntimeError) and _LIBRARY_IS_SHORT.search(str(error)) is not None


def run(
    ledger: Ledger,
    operator: Operator,
    call: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    is_recorded: bool = True,
) -> Any:
    """Call something whose arguments the caller holds, with those on their devices and room for its results."""
    if ledger.lender is not None and not operator.may_travel:
        ledger.lender.recall(operator, args, kwargs)
    operation, remedies = Operation(ledger, operator, args, kwargs), None
    operation.is_recorded = is_recorded
    if operator.is_convolution and not ledger.is_busy and operation.tensors:
        card = ledger.card(operation.tensors[0].device)
        if card is not None:
            ledger.expect(card.device, workspace_for(operation.tensors, card))
    while True:
        undo, has_started, is_followed = None, False, ledger.is_busy
        try:
            if is_followed:
                with ledger.lock:
                    operation.begin()
            if operator.is_random or operator.statistics:
                undo = save_effects(operation)
            if not operator.may_repeat:
                operation.release_operands()
            has_started = True
            result = call(*args, **kwargs)
            break
        except BaseException as error:
            ledger.needs_recount = True
            if not is_out_of_memory(error) or ledger.ended_by or (has_started and not operator.may_repeat):
                raise
            if undo is not None:
                undo()
            failure = error.with_traceback(None)  # its frames may hold what was allocated so far
        remedies = remedies or _remedies(operation, str(failure))
        _apply_next(remedies, operation, failure)
    if not is_followed:
        ledger.spend(result)
        return result
    try:
        with ledger.lock:
            operation.end(result)
    except BaseException:
        ledger.needs_recount = True
        raise
    return result


def _apply_next(remedies: Iterator[None], operation: Operation, failure: BaseException) -> None:
    try:
        next(remedies)
    except HostIsFull:
        raise OutOfRoomError(messages.host_is_full(operation.ledger)) from None
    except StopIteration:
        if not isinstance(failure, torch.OutOfMemoryError) or not operation.cards:
            raise failure from None
        raise OutOfRoomError(messages.does_not_fit(operation, str(failure))) from None


def _remedies(operation: Operation, complaint: str) -> Iterator[None]:
    """Free more and more memory, and yield each time that another try may succeed. The cheap remedies come first."""
    ledger = operation.ledger
    with ledger.lock:
        was_busy = ledger.is_busy
        ledger.wake()
        ledger.settle()
        operation.find_pages()
        cards = operation.cards or list(ledger.cards.values())
        asked = messages.bytes_asked_for(complaint)
        for card in cards:
            ledger.promote(card, born_by=math.inf)
            card.note_setback()
            card.lacks_large_segments |= card.room >= asked > card.nursery.largest and bool(card.evictions)
            if card.room >= asked and operation.was_expected:  # there is room in sum, so it is in pieces
                card.lower_budget()
        operation.find_pages()  # young operands are pages now, and the last remedy evicts them
    if not was_busy:
        yield
    for card in cards if asked else ():
        with ledger.lock:
            has_helped = card.room >= 0 and room.clear_a_piece(card, asked, ledger.holds.keys())
        if has_helped:
            yield
    yield from _evict_more(operation, cards, asked)
    for loosen in (ledger.find_pages, ledger.holds.finish_collectives, lambda: ledger.look_closer(cards, True)):
        with ledger.lock:
            has_helped = loosen()
        if has_helped:
            yield from _evict_more(operation, cards, asked)
    while _locked(ledger, ledger.holds.drop_old_pointers):
        yield from _evict_more(operation, cards, asked)
    if any([_locked(ledger, card.capacity.give_up_margin) for card in cards]):  # noqa: C419 - each card must be asked
        yield
    deadline = time.monotonic() + _PATIENCE
    while True:
        is_alone = not ledger.holds.others_are_running()
        _start_afresh(operation, cards, pause=0 if is_alone else _jitter.uniform(0.001, 0.02))
        yield
        if (is_alone and not ledger.holds.others_are_running()) or time.monotonic() > deadline:
            return


def _evict_more(operation: Operation, cards: list[Card], asked: int) -> Iterator[None]:
    """Each bite is twice the last. They end at several times the device, since other threads may keep refilling it."""
    ledger, bite, has_collected = operation.ledger, 0, False
    while bite <= _LAST_BITE * max((card.budget for card in cards), default=0):
        bite = max(2 * bite, asked, *(int(_FIRST_BITE * card.budget) for card in cards), 1)
        try:
            with ledger.lock:
                ledger.settle()
                held = ledger.holds.keys()
                if not any([room.force(card, bite, held) for card in cards]):  # noqa: C419
                    return
                if not asked:  # it was not torch's allocator, so the memory must go back to the driver
                    cards[0].capacity.empty_cache()
        except HostIsFull:
            if has_collected:
                raise
            has_collected = True
            gc.collect()
        yield


def _start_afresh(operation: Operation, cards: list[Card], pause: float) -> None:
    """Evict the operands too, and empty the allocator's cache."""
    ledger = operation.ledger
    with ledger.holds.without_innermost():
        time.sleep(pause)
        with ledger.lock:
            ledger.settle()
            held = ledger.holds.keys()
            for card in cards:
                room.clear(card, held)
                card.capacity.empty_cache()


def _locked(ledger: Ledger, function: Callable[[], bool]) -> bool:
    with ledger.lock:
        return function()
