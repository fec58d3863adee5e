"""Decides when to speak: once when paging starts, once when steps are steady, and at the end if there is more to say.

Nobody marks a step. An optimizer's step ends one, or `zero_grad` if the trainer has replaced that. Otherwise a step is
the distance at which the schedule finds the program repeating.

Sampling a step's memory slows it. So the step after the last sampled one is the one that is timed.
"""

from __future__ import annotations

import dataclasses
import os
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from autoplace._torch import dispatch_stack
from autoplace.paging.pager import Pager
from autoplace.paging.readings import Listener, Reading
from autoplace.paging.report import html_view, text_view
from autoplace.paging.report.census import Census, Stretch
from autoplace.paging.report.stopwatch import MeasuredStep, Stopwatch
from autoplace.text.console import say
from autoplace.text.html import page
from autoplace.text.lists import listed
from autoplace.text.sizes import format_size

_STEADY = 5  # steps, of which the last is timed
_STEADY_WITHOUT_OPTIMIZER = 64  # repeats with gradients on; fewer may be parts of one accumulated step
_LONGER = 1.1
_SHORTEST_STEP = 16  # operators


class Observer(Listener):
    def __init__(self, pager: Pager, explain: Callable[[BaseException], None]) -> None:
        """`explain` may add a note to an operator's error."""
        self._pager, self._explain = pager, explain
        self._stretch: Stretch | None = None
        self._ended: Stretch | None = None  # the latest whole step, or else the part of the first that was seen
        self._census: Census | None = None
        self._stopwatch: Stopwatch | None = None
        self._sampled: Census | None = None  # while the step after it is timed
        self._last_backward = -1  # at the latest `zero_grad`
        self._has_zeroed = False
        self._failure: str | None = None
        self._optimizer: weakref.ref[torch.optim.Optimizer] | None = None
        self._steps = self._lag = self._matched = self._operators = 0
        self._followed: torch.device | None = None
        self._uploaded = 0  # at the end of the latest repeat
        self._has_paged = self._has_spoken = self._is_done = False
        self.is_needed = False  # for something other than paging, such as a repair
        pager.listen(self)
        pager.patches.enter_context(register_optimizer_step_pre_hook(self._before_optimizer))
        pager.patches.enter_context(register_optimizer_step_post_hook(self._after_optimizer))
        for owner in (torch.optim.Optimizer, torch.nn.Module):
            pager.patches.guard(owner, "zero_grad", self._zero_grad)

    def on_error(self, error: BaseException) -> None:
        self._explain(error)

    def on_first_eviction(self, reading: Reading) -> None:
        if not self._has_paged:
            size = format_size(reading.limit)
            say(f"{reading.device} is full ({size}), so tensors now rest on the host while they are not in use.")
        self.on_borrowing()

    def on_borrowing(self) -> None:
        if not self._has_paged:
            self._has_paged = self.wants_operators = True

    def on_operator(self, reading: Reading) -> None:
        if self._sampled is None:
            self._stretch = self._stretch or Stretch(self._pager)
            self._stretch.count_operator(reading)
        is_marked = self._optimizer is not None or self._has_zeroed
        if not is_marked and not self._has_spoken and reading.device == self._first_device(reading):
            self._follow_repeats(reading)

    def _first_device(self, reading: Reading) -> torch.device:
        """Repeats are followed on one device."""
        self._followed = self._followed or reading.device
        return self._followed

    def _follow_repeats(self, card: Reading) -> None:
        lag = card.repeats_every
        if abs(lag - self._lag) > self._lag // 16 or lag < _SHORTEST_STEP:
            self._steps = self._matched = 0
        self._lag, self._matched = lag, self._matched + 1
        # Loading repeats too, layer by layer, but brings nothing back.
        if self._matched >= lag >= _SHORTEST_STEP and (card.uploaded > self._uploaded or self._pager.is_lending):
            self._matched, self._uploaded = 0, card.uploaded
            if self._end_step(_STEADY_WITHOUT_OPTIMIZER if self._pager.training.graphs_built else _STEADY):
                self.wants_operators = False

    def _zero_grad(self, _: object, original: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        backward = self._pager.training.latest_backward
        if self._optimizer is None and self._has_paged and self._pager.is_busy and backward != self._last_backward:
            with self._pager.lock:
                self._last_backward = backward
                if not self._has_zeroed:
                    self._has_zeroed = True
                    self._watch_afresh()
                if isinstance(owner, torch.optim.Optimizer):
                    self._before_optimizer(owner)
                self._end_marked_step()
        return original(owner, *args, **kwargs)

    def _before_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self._stretch is not None and not self._is_done:
            with self._pager.lock:
                self._stretch.note_gradients(optimizer)

    def _after_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling() or not (self._has_paged and self._pager.is_busy):
            return
        with self._pager.lock:
            if self._optimizer is None or self._optimizer() is None:  # a new training, as in a notebook's next cell
                self._optimizer = weakref.ref(optimizer)
                self._watch_afresh()
            if self._optimizer() is optimizer:
                self._end_marked_step()

    def _end_marked_step(self) -> None:
        if not self._is_done and self._end_step(_STEADY):
            self._is_done, self.wants_operators = True, False

    def _watch_afresh(self) -> None:
        self._steps, self._is_done, self.wants_operators = 0, False, True
        self._sampled = self._stopwatch = None

    def _end_step(self, steady_at: int) -> bool:
        """True if this was the steady step, which has now been described."""
        self._steps += 1
        timing = self._stopwatch.stop() if self._stopwatch is not None else None
        timing = timing if self._steps > 1 else None  # the first began in the middle of a step
        # A step that is much longer than the last one also validates or samples, so the next is taken instead.
        is_unusual = timing is not None and timing.operators > _LONGER * self._operators and self._steps < 2 * steady_at
        self._operators = 0 if timing is None else timing.operators
        if self._sampled is not None and timing is not None and not is_unusual:
            self._census = dataclasses.replace(self._sampled, timing=timing, peak_ram=self._pager.peak_ram)
            self._sampled, self._stopwatch, self._has_spoken = None, None, True
            say(text_view.render(self._census))
            return True
        if self._sampled is None or timing is None:
            self._end_stretch(timing, is_last=self._steps >= steady_at - 1 and not is_unusual)
        self._stopwatch = Stopwatch(self._pager)
        return False

    def _end_stretch(self, timing: MeasuredStep | None, is_last: bool) -> None:
        ended, self._sampled = self._stretch, None
        if ended is not None:
            if self._steps == 2 or self._ended is None:
                ended.note_weights()
            ended.close(timing)
            if timing is not None or self._ended is None:
                self._ended = ended
            if is_last and timing is not None:
                self._sampled = ended.census()
        self._stretch = None if self._sampled is not None else Stretch(self._pager, ended)

    def _latest(self) -> Census | None:
        """Whoever looks may change something next, so the steps that follow are described again."""
        with self._pager.lock:
            if self._is_done:
                self._watch_afresh()
            if self._pager.is_busy and self._has_paged and self._census is None:
                return (self._ended or self._stretch or Stretch(self._pager)).census()
        return self._census

    def note_end(self, error: BaseException) -> None:
        """The script has failed, and its tensors are still alive. If memory ran out, this moment is the one to show."""
        if not isinstance(error, SystemExit) or error.code:
            self._failure = "".join(traceback.format_exception_only(error)).strip()
        if isinstance(error, torch.OutOfMemoryError) and self._pager.is_busy and self._has_paged:
            with self._pager.lock:
                self._census = (self._stretch or Stretch(self._pager, self._ended)).census()
        else:
            self._census = self._latest()

    def finish(self) -> None:
        """Say what has not been said, at the end of the process."""
        if self._failure is None and not self._has_spoken and (self._has_paged or self._pager.readings()):
            self._census = self._latest()
            say(self.text())

    def text(self) -> str:
        census = self._latest()
        return self._remark() if census is None else text_view.render(census)

    def html(self) -> str:
        census = self._latest()
        return html_view.render(_title(), census, self._remark() if census is None else None, self._failure)

    def page(self) -> str:
        return page(_title(), self.html())

    def _remark(self) -> str:
        """For a process of which there is no census."""
        if self._has_paged or self._pager.ended_by:
            return f"Paging has ended, at {self._pager.ended_by}."
        peaks = [
            f"{format_size(torch.accelerator.max_memory_allocated(index))} of {format_size(card.limit)} "
            f"on {card.device}"
            for index, card in self._pager.readings().items()
        ]
        verdict = "" if self.is_needed or self._failure else " Plain python would do."
        return f"Nothing was paged{f', with a peak of {listed(peaks)}' if peaks else ''}.{verdict}"


def _title() -> str:
    script = os.path.basename(sys.argv[0]) if sys.argv else ""
    return f"Memory of {script}" if script.endswith(".py") and "kernel" not in script else "Memory under autoplace"


for _hook in (Observer._before_optimizer, Observer._after_optimizer):
    dispatch_stack.never_compile(_hook, with_callees=True)
