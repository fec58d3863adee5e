"""`enable` and `disable`: everything that changes in the process, put in place and taken away together."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Mapping
from types import ModuleType, TracebackType
from typing import Any

from autoplace._torch import proofs, support
from autoplace.auto import limits, mismatch
from autoplace.errors import DoesNotFitError, PlacementError
from autoplace.paging.pager import Pager
from autoplace.paging.report.observer import Observer
from autoplace.runtime.repair import everywhere
from autoplace.transfer.speeds import read_speeds

_lock = threading.RLock()


class Session:
    """What `enable` returns. Print it, or show it in a notebook, to see what fills the devices."""

    current: Session | None = None

    def __init__(self, memory: limits.Limits, speeds: Mapping[str, float]) -> None:
        self._pager = Pager(memory, speeds)
        self._observer = Observer(self._pager, mismatch.explain)
        self._is_asked_for = False  # and not only started for an "auto" model
        self._was_on: list[bool] = []  # for each `enable`, whether paging had been asked for before it
        self._pager.patches.when_imported("transformers.training_args", self._show_one_device)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if Session.current is self and not (self._was_on and self._was_on.pop()):
            with contextlib.suppress(DoesNotFitError) if error is not None else contextlib.nullcontext():
                disable()

    def __repr__(self) -> str:
        return self._observer.text()

    def _repr_html_(self) -> str:
        return self._observer.html()

    def _configure(self, repair: bool) -> None:
        if repair:
            self._pager.on_each_thread(self._repair_this_thread)
            self._observer.is_needed = True

    def _repair_this_thread(self) -> None:
        if everywhere.can_start() and not support.is_proving():
            everywhere.start(self)

    def _show_one_device(self, module: ModuleType) -> None:
        """The script was written for one device. `Trainer` would double its batches for DataParallel if it saw two."""
        count = getattr(module.TrainingArguments, "n_gpu", None)
        if isinstance(count, property):
            self._pager.patches.replace(module.TrainingArguments, "n_gpu", property(lambda x: min(count.__get__(x), 1)))

    def _close(self) -> None:
        everywhere.stop(self)
        Session.current = None


def enable(memory: object = None, speeds: Mapping[str, float] | None = None, repair: bool = False) -> Session:
    """From here on, page this process's tensors when a device is full, and use its other devices.

    A second call changes the settings that it names. In a `with` block, paging ends with the block.

    Args:
        memory: Each device's limit, as `"16GiB"` for every card, `"0=24GB,1=90%,cpu=24GiB"` or a dict. If it names
            cards, only those are used. By default each offers what is free on it.
        speeds: The link's bytes and the device's FLOPs in a second, as `{"link": 24e9, "flops": 150e12}`. By default
            they are measured when paging starts.
        repair: Also repair every operator whose tensors are on different devices.

    Raises:
        PlacementError: An argument cannot be used. Nothing has changed.
    """
    amounts, given = limits.read(memory), read_speeds(speeds)
    if not isinstance(repair, bool):
        raise PlacementError(f"repair={repair!r} is unknown. Give True or False.")
    if repair:
        everywhere.check_can_start()
        proofs.REPAIR.require()  # here, and not on each thread that joins
    with _lock:
        session = start(amounts, {} if given is None else given._asdict(), repair)
        session._was_on.append(session._is_asked_for)
        session._is_asked_for = True
    return session


def start(memory: limits.Limits, speeds: Mapping[str, float], repair: bool) -> Session:
    with _lock:
        if Session.current is None:
            Session.current = Session(memory, speeds)
        else:
            Session.current._pager.configure(memory, speeds)
        Session.current._configure(repair)
        return Session.current


def disable() -> None:
    """Bring every tensor back to its device, and stop paging.

    Raises:
        DoesNotFitError: The tensors do not fit. Paging stays on.
    """
    with _lock:
        if Session.current is not None:
            Session.current._pager.stop()
            Session.current._close()


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext autoplace` is `enable()`."""
    enable()


def unload_ipython_extension(shell: Any) -> None:
    disable()


def _after_fork() -> None:
    Session.current = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
