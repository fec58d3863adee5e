"""Watches module calls, to deal a model's blocks to the cards and to tell the lender which block is running.

A model is dealt when its card is short: its weights do not fit, or a page has left although it was used since the
model's previous call. If the limits name several cards, one that is trained is also dealt for speed alone. A deal only
gives out seats. The weights follow at their next use, so it is safe at any moment.
"""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from autoplace._torch import dispatch_stack, module_api, operator_api, storage_api, support
from autoplace.hardware.devices import accelerators
from autoplace.paging import mode
from autoplace.paging.arrivals import choose_staying
from autoplace.paging.card import Card
from autoplace.paging.guards import waits
from autoplace.paging.guards.patches import Patches
from autoplace.paging.ledger import Ledger
from autoplace.paging.lending import dealing, models, offers
from autoplace.paging.lending.lender import Lender
from autoplace.paging.lending.models import CalledModel
from autoplace.paging.lending.seats import Seat, current
from autoplace.paging.operators import argument_tensors
from autoplace.paging.page import Page
from autoplace.structure.components import suspension
from autoplace.text.console import say
from autoplace.text.lists import listed
from autoplace.transfer.speeds import Speeds

_WORTH_DEALING = 1 / 50  # of the card, as a model's weights, gradients and state
_FOR_WEIGHTS = 0.75  # of a card's budget
_ALIKE = 1.25  # measured speeds within this factor are taken to be equal
_MEASURABLE = 1 << 30  # on a smaller device, the samples only show the time of a launch
_TOY = 1 << 30  # a smaller model always waits for Python, and is dealt all the same, as in a trial of two cards
_PYTHON_SECONDS = 0.03  # for a block's step; a model that fits is dealt only if its blocks take longer


class _Waiting(NamedTuple):
    """A model that is dealt as its first block is called, whose inputs show the size of the work."""

    model: CalledModel
    module: nn.Module
    blocks: list[nn.Module]
    members: dict[int, int]
    home: Card
    is_short: bool
    others: list[CalledModel]  # that have been called since its previous call
    uploaded: int  # since then


class _Calling(threading.local):
    is_inside = False
    waiting: _Waiting | None = None


class Turns:
    def __init__(self, ledger: Ledger, patches: Patches) -> None:
        self._ledger, self._patches, self._thread = ledger, patches, _Calling()
        self._models: dict[int, CalledModel] = {}  # by id
        self._seats: dict[int, Seat] = {}  # by the id of a block, or of a module in it
        self._serials = itertools.count(1)
        self._lender: Lender | None = None
        self._objections: dict[int, str | None] = {}  # by card
        self._say_once = functools.cache(say)
        original = nn.Module.__call__

        @functools.wraps(original)
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or current.seat is not None:
                return original(module, *args, **kwargs)
            return self._call(original, module, args, kwargs)

        dispatch_stack.never_compile(call)
        dispatch_stack.never_compile(Turns._call)
        dispatch_stack.never_compile(Turns._before_model, with_callees=True)
        dispatch_stack.never_compile(Turns._seat_of, with_callees=True)
        patches.replace(nn.Module, "__call__", call)

    def _call(self, original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        thread = self._thread
        is_outermost = not thread.is_inside
        try:
            if is_outermost:
                thread.is_inside = True
                self._before_model(module, (args, kwargs))
            current.seat = self._seat_of(module, (args, kwargs))
            return original(module, *args, **kwargs)
        finally:
            current.seat = None
            if is_outermost:
                thread.is_inside, thread.waiting = False, None

    def _seat_of(self, module: nn.Module, inputs: Any) -> Seat | None:
        waiting = self._thread.waiting
        if waiting is not None and id(module) in waiting.members:
            self._thread.waiting = None
            with self._ledger.twins.lock, operator_api.unobserved():
                self._deal(waiting, inputs)
        seat = self._seats.get(id(module))
        if seat is not None and (backward := operator_api.backward_pass_id()) >= 0:
            seat.has_recomputed, current.recomputed = True, (seat.index, backward)
        return seat

    # When

    def _before_model(self, module: nn.Module, inputs: Any) -> None:
        ledger = self._ledger
        is_real = not (
            suspension.active or support.is_proving() or torch.compiler.is_compiling() or module_api.jit_trace()
        )
        if not is_real or mode.MODE.ledger is not ledger or ledger.ended_by or operator_api.backward_pass_id() >= 0:
            return
        with operator_api.unobserved():
            first = next((weight for weight in models.weights_of(module) if not nn.parameter.is_lazy(weight)), None)
            home = None if first is None else ledger.cards.get(first.get_device())
            if home is None or (self._lender and self._lender.home is not home):
                return
            with ledger.twins.lock:
                if (model := self._model_begun_by(module)) is not None:
                    ledger.training.note_call(argument_tensors(inputs))
                    self._thread.waiting = self._consider(self._record_of(model), model, home)

    def _model_begun_by(self, module: nn.Module) -> nn.Module | None:
        """For a module that no other is calling. It is the model, unless it is a block that a model's method calls."""
        record = self._record_of(module)
        if not record.has_looked_for_owner:
            record.has_looked_for_owner = True
            record.owner = None if (found := models.owner_of(module)) is None else weakref.ref(found)
        if record.owner is None or (owner := record.owner()) is None:
            return None if id(module) in self._seats else module
        model = self._record_of(owner)
        model.first_block = model.first_block or id(module)
        return owner if model.first_block == id(module) else None

    def _record_of(self, module: nn.Module) -> CalledModel:
        model = self._models.get(id(module))
        if model is None or model.module() is not module:
            self._models = {key: each for key, each in self._models.items() if each.module() is not None}
            alive = {id(seat) for each in self._models.values() for seat in each.seats.values()}
            self._seats = {key: seat for key, seat in self._seats.items() if id(seat) in alive}
            model = self._models[id(module)] = CalledModel(module)
        return model

    def _consider(self, model: CalledModel, module: nn.Module, home: Card) -> _Waiting | None:
        if self._lender is not None and self._lender.borrowed and offers.has_other_ranks():
            for index in list(self._lender.borrowed):
                self._lender.give_back(index, offers.OTHER_RANKS)
        reading, serial, is_first = home.reading(), model.serial, not model.calls
        is_short, uploaded = reading.latest_use_of_evicted > model.position, reading.uploaded - model.uploaded
        model.calls, model.serial = model.calls + 1, next(self._serials)
        model.position, model.uploaded = reading.position, reading.uploaded
        if not model.is_trained and torch.is_grad_enabled():  # adapters may be in a network of their own
            model.is_trained = module.training or any(weight.requires_grad for weight in module.parameters())
        if is_first:
            is_short, uploaded = model.need(module, models.WITH_GRADIENT) > home.budget, 0
        is_outdated = model.dealt_for != (model.is_trained, model.recomputes(self._ledger.training.latest_backward))
        if model.loads:
            is_due, is_short = is_outdated, True
        else:
            is_for_speed = model.dealt_for is None and torch.is_grad_enabled() and len(self._ledger.named_cards()) > 1
            is_due = (is_short and model.calls >= model.next_try) or is_for_speed
        if not is_due:
            return None
        model.next_try = 2 * model.calls
        if len(accelerators()) < 2 or model.need(module) < _WORTH_DEALING * home.budget:
            model.dealt_for = False, False
            return None
        others = [x for x in self._models.values() if x is not model and not is_first and x.serial > serial]
        blocks = models.blocks_of(module)
        return _Waiting(model, module, blocks, models.members(blocks), home, is_short, others, uploaded)

    # Dealing

    def _deal(self, waiting: _Waiting, inputs: Any) -> None:
        model, home, latest_backward = waiting.model, waiting.home, self._ledger.training.latest_backward
        recomputes = model.recomputes(latest_backward)
        model.dealt_for, model.backward_at_deal = (model.is_trained, recomputes), latest_backward
        taken, need = self._taken_by(waiting.others, home), model.need(waiting.module)
        if not model.loads:  # what was uploaded shows how much is missing, activations included
            missing = waiting.uploaded / (2 if model.is_trained else 1)
            model.extra = max(home.budget + missing - need - taken.get(home.device.index, 0), 0) if missing else 0
        work = model.work(waiting.blocks, inputs, model.extra, recomputes)
        seconds = work.passes * sum(block.flops for block in work.blocks) / home.rates.flops
        if not waiting.is_short and seconds < _PYTHON_SECONDS * len(work.blocks):
            return
        cards = [home, *self._helpers(home)]
        outside = max(need + model.extra - sum(block.nbytes for block in work.blocks), 0)
        rooms = [_FOR_WEIGHTS * card.budget - taken.get(card.device.index, 0) for card in cards]
        rooms[0] -= outside
        offered = [dealing.Offer(room, _rates(card, home)) for room, card in zip(rooms, cards, strict=True)]
        is_in_vain = (
            need > _TOY and self._ledger.host.has_room_to_spare(need) and dealing.is_bound_by_python(work, offered[0])
        )
        deal = dealing.best_deal(work, offered[:1] if is_in_vain else offered)
        seated = [cards[position] for position in deal]
        if any(deal) or model.loads:
            self._seat(waiting, seated)
            model.loads = loads = {home.device.index: outside}
            for card, block in zip(seated, work.blocks, strict=True):
                loads[card.device.index] = loads.get(card.device.index, 0) + block.nbytes
            for card, room in zip(cards, rooms, strict=True):
                own = [block for block, seat in zip(waiting.blocks, seated, strict=True) if seat is card]
                if not card.nbytes and loads.get(card.device.index, 0) > room:
                    with self._ledger.lock:  # it will page, and is still empty
                        card.gather_free_memory()
                choose_staying(
                    self._frozen_pages(own), card.device.index, room + (1 - _FOR_WEIGHTS) * card.budget, card.budget
                )
        self._announce(waiting, cards, seated)

    def _frozen_pages(self, blocks: list[nn.Module]) -> list[Page]:
        frozen = storage_api.dense_parts(x for block in blocks for x in models.weights_of(block) if not x.requires_grad)
        keys = (storage_api.key_of(self._ledger.twins.with_bytes(tensor)) for tensor in frozen)
        return [page for page in map(self._ledger.pages.get, keys) if page is not None]

    def _taken_by(self, others: list[CalledModel], home: Card) -> dict[int, float]:
        taken: dict[int, float] = {}
        for other in others:
            module = other.module()
            loads = {} if module is None else other.loads or {home.device.index: other.need(module)}
            for index, nbytes in loads.items():
                taken[index] = taken.get(index, 0) + nbytes
        return taken

    def _helpers(self, home: Card) -> list[Card]:
        """The cards that may be borrowed, the fastest first."""
        found = []
        for device in accelerators():
            if device != home.device:
                if device.index not in self._objections:
                    self._objections[device.index] = offers.objection(self._ledger, home.device, device)
                if (objection := self._objections[device.index]) is not None:
                    self._say_once(f"{device} is left alone, because {objection}.")
                elif not (self._lender and device.index in self._lender.given_back):
                    found.append(self._ledger.cards[device.index])
        return sorted(found, key=lambda card: -_rates(card, home).flops)

    def _seat(self, waiting: _Waiting, seated: list[Card]) -> None:
        ledger, model = self._ledger, waiting.model
        ledger.wake()
        if self._lender is None:
            self._lender = ledger.lender = Lender(ledger, waiting.home, mode.run_paged)
            waits.install(self._patches, waiting.home.device)
            ledger.listener.on_borrowing()
        for card in set(seated) - {waiting.home}:
            self._lender.borrow(card)
        for block, card in zip(waiting.blocks, seated, strict=True):
            seat = model.seats.setdefault(id(block), Seat(card.device.index))
            seat.index = seat.index if seat.is_fixed else card.device.index
        self._seats = self._seats | {module: model.seats[block] for module, block in waiting.members.items()}
        reading = waiting.home.reading()
        for other in self._models.values():  # what they lacked before says nothing now
            other.position, other.uploaded = reading.position, reading.uploaded

    def _announce(self, waiting: _Waiting, cards: list[Card], seated: list[Card]) -> None:
        name, home = type(waiting.module).__name__, waiting.home.device
        shares = [f"{card.device} runs {seated.count(card)}" for card in cards[1:] if card in seated]
        if shares:
            self._say_once(f"Of {name}'s {len(seated)} blocks, {listed(shares)}. The script still sees only {home}.")
        for card in cards[1:]:
            if card not in seated and waiting.is_short:
                self._say_once(f"{card.device} is left out of {name}, because it would not make it faster.")


def _rates(card: Card, home: Card) -> Speeds:
    if card.capacity.nbytes < _MEASURABLE:
        return home.rates
    pairs = zip(card.rates, home.rates, strict=True)
    return Speeds(*(ours if 1 / _ALIKE < theirs / ours < _ALIKE else theirs for theirs, ours in pairs))
