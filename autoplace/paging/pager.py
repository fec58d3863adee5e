"""Paging as the rest of autoplace sees it: turning it on and off, and reading what it does."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from torch import Tensor

from autoplace._torch import operator_api, proofs, storage_api
from autoplace.paging import access, guards
from autoplace.paging.guards.patches import Patches
from autoplace.paging.ledger import Ledger
from autoplace.paging.lending.turns import Turns
from autoplace.paging.mode import MODE
from autoplace.paging.page import Page
from autoplace.paging.readings import Listener, Reading
from autoplace.paging.stalls import Stalls
from autoplace.paging.training import Training

__all__ = ["Pager", "Patches", "Reading", "may_stop_here"]


class Pager:
    """Pages this process's tensors from when it is made until `stop`. There is one at a time."""

    current: ClassVar[Pager | None] = None
    _abandoned: ClassVar[Ledger | None] = None

    def __init__(self, limits: Mapping[int | None, int], speeds: Mapping[str, float]) -> None:
        """`limits` are by a device's index, and None stands for the host."""
        assert Pager.current is None, "paging is on already"
        proofs.PAGING.require()
        self.patches = Patches()  # whatever is added here is undone when paging stops
        self._ledger = MODE.ledger = Ledger(limits, speeds)
        Pager.current = self
        try:
            guards.install(self.patches)
            Turns(self._ledger, self.patches)
        except BaseException:
            self.switch_off()
            raise

    def configure(self, limits: Mapping[int | None, int], speeds: Mapping[str, float]) -> None:
        """Replace the settings that are given."""
        self._ledger.configure(limits, speeds)

    def defer_limits(self, read: Callable[[], Mapping[int | None, int]]) -> None:
        """Add limits when a device is first used. Those that have been given by then come first."""
        self._ledger.deferred_limits = read

    def listen(self, listener: Listener) -> None:
        self._ledger.listener = listener

    def on_each_thread(self, function: Callable[[], None]) -> None:
        """Call it on this thread, on the others before their next call, and on each new one as it starts."""
        self._ledger.on_each_thread = function
        guards.threads.join_all()

    def stop(self) -> None:
        """Bring every page back, and remove the mode and the guards.

        Raises:
            OutOfRoomError: The pages do not fit. Paging stays on.
        """
        with self._ledger.twins.lock, self.lock:
            access.end_paging(self._ledger, "autoplace.disable()")
            self.switch_off()

    def switch_off(self) -> None:
        """Remove the mode and the guards, without touching a device. Only a forked worker may have pages out."""
        MODE.ledger = Pager.current = self._ledger.lender = None
        self._ledger.pages.clear()
        # A worker must not free its parent's streams and pinned memory.
        Pager._abandoned = self._ledger if self._ledger.is_busy else None
        self.patches.close()

    # What it does

    @property
    def lock(self) -> AbstractContextManager[Any]:
        """No page moves while this is held."""
        return self._ledger.lock

    @property
    def limits(self) -> dict[int | None, int]:
        return self._ledger.limits

    @property
    def is_busy(self) -> bool:
        """Whether a device has run short, so that tensors are followed as pages."""
        return self._ledger.is_busy

    @property
    def ended_by(self) -> str | None:
        """What the program has done that rules paging out. The pager is then still on, but moves nothing."""
        return self._ledger.ended_by

    @property
    def training(self) -> Training:
        """It is for reading only."""
        return self._ledger.training

    @property
    def peak_ram(self) -> int:
        """The most that pages have taken of it."""
        return self._ledger.host.peak

    def readings(self) -> dict[int, Reading]:
        """By index, for the devices that the program has used."""
        with self.lock:
            self._ledger.settle()
            return {index: card.reading() for index, card in self._ledger.cards.items()}

    def time_stalls(self) -> None:
        """From now until `take_stalls`."""
        for card in self._ledger.cards.values():
            card.stalls = Stalls(card.device)

    def take_stalls(self) -> float | None:
        """The seconds for which the device that waited longest for copies has done so. None if that is not known."""
        found = []
        for card in self._ledger.cards.values():
            stalls, card.stalls = card.stalls, None
            found.append(0.0 if stalls is None else stalls.seconds())
        return None if None in found else max((each or 0.0 for each in found), default=None)

    def pages(self) -> list[Page]:
        """They are for reading only."""
        return list(self._ledger.pages.values())

    def page_of(self, tensor: Tensor) -> Page | None:
        """The page that has this dense tensor's bytes, on whichever card."""
        return self._ledger.pages.get(storage_api.key_of(self._ledger.twins.with_bytes(tensor)))

    @property
    def is_lending(self) -> bool:
        return self._ledger.lender is not None and bool(self._ledger.lender.borrowed)

    @property
    def kept_at_home(self) -> list[str]:
        """The names of what has kept blocks off a borrowed card."""
        return [] if self._ledger.lender is None else list(self._ledger.lender.kept_at_home)


def may_stop_here() -> bool:
    """For code that interrupts this thread, such as the garbage collector's. False inside an operator or a guard."""
    frames = traceback.walk_stack(sys._getframe(1))
    is_inside = any(frame.f_globals.get("__name__", "").startswith(__package__) for frame, _ in frames)
    return not is_inside and operator_api.backward_pass_id() < 0


def _after_fork() -> None:
    if Pager.current is not None:
        Pager.current.switch_off()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
