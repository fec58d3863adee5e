"""Samples of which pages were where during a stretch of the program, and what kind of tensor each one was."""

from __future__ import annotations

import collections
import dataclasses
import enum
import gc
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from autoplace._torch import operator_api, storage_api
from autoplace.hardware.devices import CPU
from autoplace.paging import origins
from autoplace.paging.operators import argument_tensors
from autoplace.paging.page import OUT, Page
from autoplace.paging.pager import Pager
from autoplace.paging.readings import Reading
from autoplace.paging.report.stopwatch import MeasuredStep

_RECENT = 12  # operators; what they made, such as the logits and the loss, would be there with checkpointing too
_MOST_SAMPLES = 300
_LARGE_RISE = 1 / 32  # of the budget
_PAGES_PER_OPERATOR = 32  # a sample lists every page, so samples are rarer where there are many


class Purpose(enum.Enum):
    FROZEN = "frozen weights"
    TRAINED = "trained weights"
    GRADIENT = "gradients"
    STATE = "optimizer state"
    ACTIVATION = "activations"
    OTHER = "other tensors"


class Phase(enum.Enum):
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"


Amounts = collections.Counter[Purpose]


class Moment(NamedTuple):
    seconds: float  # estimated, from the start of the stretch
    amounts: dict[torch.device, Amounts]  # the host's are the pages that are out
    uploaded: int  # bytes since the start of the stretch
    downloaded: int
    phase: Phase  # that begins here, or goes on


@dataclasses.dataclass
class Census:
    """What a stretch of the program held and moved."""

    moments: list[Moment]
    limits: dict[torch.device, int]
    room: int  # for pages, on the devices that have any
    is_step: bool  # it is one whole repeat of the program's loop
    timing: MeasuredStep | None  # of a whole step
    peak_ram: int
    batch: int | None
    kept_at_home: list[str]
    in_use: Amounts  # at the peak, of the pages that the stretch used
    in_eight_bits: Amounts  # what those would take with a byte for each number
    saved_for_backward: int  # of the activations in use, those that were made well before the peak
    in_files: int  # of the host's bytes, those that take no RAM
    growth: int
    growth_line: str | None
    has_backward: bool
    has_graphs: bool  # weights were used with gradients on
    is_checkpointed: bool

    @property
    def peak(self) -> Moment:
        return max(self.moments, key=lambda moment: sum(x.total() for x in moment.amounts.values()))


class _Sample(NamedTuple):
    seconds: float
    phase: Phase
    here: list[Page]
    out: list[Page]
    nbytes: int  # of both, and of the young
    young: dict[int, int]  # by device: the bytes of new tensors
    small: dict[int, int]  # and of all else that is in no page
    uploaded: int
    downloaded: int
    graphs_built: int
    positions: dict[int, int]  # by device: the end of its recording


class Stretch:
    """It is used under the pager's lock."""

    def __init__(self, pager: Pager, earlier: Stretch | None = None) -> None:
        """It starts with what an `earlier` stretch has learned about the pages that are still alive."""
        self._pager, self._samples = pager, list[_Sample]()
        self._interval = self._countdown = len(pager.pages()) // _PAGES_PER_OPERATOR + 1
        self._starts = {index: card.position for index, card in pager.readings().items()}
        self.operators = 0
        self._known: dict[Page, tuple[Purpose, int]] = {}  # with the bytes of one number
        if earlier is not None:
            self._known = {page: kind for page, kind in earlier._known.items() if page() is not None}
        self._has_backward = self._is_checkpointed = self._is_closed = False
        self._phase = Phase.FORWARD
        self._timing: MeasuredStep | None = None
        self._sample()

    def count_operator(self, card: Reading) -> None:
        """Sample at intervals, and at once after a large rise, since a peak may last for one operator."""
        self.operators += 1
        self._countdown -= 1
        before, is_in_backward = self._phase, operator_api.backward_pass_id() >= 0
        is_after = self._has_backward and self._pager.training.is_after_backward
        self._phase = Phase.BACKWARD if is_in_backward else Phase.OPTIMIZER if is_after else Phase.FORWARD
        if not self._is_checkpointed and is_in_backward:
            self._has_backward, self._is_checkpointed = True, torch.is_grad_enabled()
        has_jumped = card.in_pages + card.young - self._sampled.get(card.device, 0) > _LARGE_RISE * card.budget
        if self._countdown <= 0 or has_jumped or self._phase is not before:
            self._sample()
            if len(self._samples) > _MOST_SAMPLES:
                peak = self._peak()
                self._samples = [x for index, x in enumerate(self._samples) if index % 2 == 0 or x is peak]
                self._interval *= 2
            self._countdown = max(self._interval, len(self._pager.pages()) // _PAGES_PER_OPERATOR)

    def _peak(self) -> _Sample:
        return max(self._samples, key=lambda sample: sample.nbytes)

    def note_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        """They are gone by the end of the step."""
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        self._note(Purpose.GRADIENT, (gradient for x in weights for gradient in storage_api.gradient_of(x)))

    def note_weights(self) -> None:
        """Learn which pages are weights and state, if that is not known. A script may drop them before it ends."""
        if not any(kind in (Purpose.FROZEN, Purpose.TRAINED) for kind, _ in self._known.values()):
            self._find_weights_and_state()

    def _note(self, kind: Purpose, tensors: Iterable[Tensor]) -> None:
        for tensor in storage_api.dense_parts(tensors):
            page = self._pager.page_of(tensor)
            if page is not None:
                self._known[page] = kind, tensor.element_size()

    def _sample(self) -> None:
        cards, pages = list(self._pager.readings().values()), self._pager.pages()
        self._sampled = {card.device: card.in_pages + card.young for card in cards}
        self._samples.append(
            _Sample(
                sum(card.seconds for card in cards),
                self._phase,
                [page for page in pages if page.state is not OUT],
                [page for page in pages if page.state is OUT],
                _bytes(pages) + sum(card.young for card in cards),
                {card.device.index: card.young for card in cards},
                {card.device.index: card.unpaged for card in cards},
                sum(card.uploaded for card in cards),
                sum(card.downloaded for card in cards),
                self._pager.training.graphs_built,
                {card.device.index: card.position for card in cards},
            )
        )

    def close(self, timing: MeasuredStep | None) -> None:
        """It has a `timing` if it has been one whole step."""
        self._sample()
        self._timing, self._is_closed = timing, True

    def census(self) -> Census:
        is_step = self._timing is not None
        if not self._is_closed:
            self._sample()
        self._find_weights_and_state()
        first, last = self._samples[0], self._samples[-1]
        old, alive = {*first.here, *first.out}, {*last.here, *last.out}

        def kind_of(page: Page) -> Purpose:
            if page in self._known:
                return self._known[page][0]
            outlasts_steps = page in alive and (is_step or page in old)
            return Purpose.FROZEN if page.is_weight else Purpose.OTHER if outlasts_steps else Purpose.ACTIVATION

        kinds = {page: kind_of(page) for sample in self._samples for page in (*sample.here, *sample.out)}
        peak = self._peak()
        in_use, in_eight_bits, saved = Amounts({Purpose.ACTIVATION: sum(peak.young.values())}), Amounts(), 0
        for page in (*peak.here, *peak.out):
            if page.last_use >= self._starts.get(page.index, 0):
                in_use[kinds[page]] += page.nbytes
                in_eight_bits[kinds[page]] += page.nbytes // self._known.get(page, (None, 1))[1]
                if kinds[page] is Purpose.ACTIVATION and page.born < peak.positions.get(page.index, 0) - _RECENT:
                    saved += page.nbytes
        cards = self._pager.readings()
        used = [cards[index] for index in {page.index for page in peak.here}]
        makers = origins.largest(alive - old, 1)
        return Census(
            moments=[self._moment(sample, kinds, cards) for sample in self._samples],
            limits={card.device: card.limit for card in cards.values()},
            room=sum(card.budget - card.unpaged for card in used),
            is_step=is_step,
            timing=self._timing,
            peak_ram=self._pager.peak_ram,
            batch=self._pager.training.batch,
            kept_at_home=self._pager.kept_at_home,
            in_use=in_use,
            in_eight_bits=in_eight_bits,
            saved_for_backward=saved,
            in_files=_bytes(x for x in peak.out if x.copy is not None and not x.copy.takes_memory),
            growth=_bytes(alive) - _bytes(old),
            growth_line=makers[0][0] if makers else None,
            has_backward=self._has_backward,
            has_graphs=last.graphs_built > first.graphs_built,
            is_checkpointed=self._is_checkpointed,
        )

    def _moment(self, sample: _Sample, kinds: dict[Page, Purpose], cards: dict[int, Reading]) -> Moment:
        first = self._samples[0]
        amounts = {card.device: Amounts({Purpose.OTHER: sample.small.get(index, 0)}) for index, card in cards.items()}
        for index, nbytes in sample.young.items():
            amounts[cards[index].device][Purpose.ACTIVATION] += nbytes
        amounts[CPU] = Amounts()
        for page in sample.here:
            amounts[cards[page.index].device][kinds[page]] += page.nbytes
        for page in sample.out:
            amounts[CPU][kinds[page]] += page.nbytes
        moved = sample.uploaded - first.uploaded, sample.downloaded - first.downloaded
        return Moment(sample.seconds - first.seconds, amounts, *moved, sample.phase)

    def _find_weights_and_state(self) -> None:
        """A script never shows us its models and optimizers, so they are looked for among all objects."""
        found = gc.get_objects()
        kinds = {kind for kind in set(map(type, found)) if issubclass(kind, (nn.Module, torch.optim.Optimizer))}
        with operator_api.unobserved():
            for each in [each for each in found if type(each) in kinds]:
                if isinstance(each, torch.optim.Optimizer):
                    self._note(Purpose.STATE, argument_tensors(vars(each).get("state", {}).values()))
                    continue
                for weight in filter(storage_api.is_initialised, _own_weights(each)):
                    self._note(
                        Purpose.TRAINED if weight.requires_grad and self._has_backward else Purpose.FROZEN, [weight]
                    )
                    self._note(Purpose.GRADIENT, storage_api.gradient_of(weight))


def _bytes(pages: Iterable[Page]) -> int:
    return sum(page.nbytes for page in pages)


def _own_weights(module: nn.Module) -> list[Tensor]:
    try:
        return [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    except (AttributeError, TypeError):  # it is still being built, or its class has methods of its own by these names
        return []
