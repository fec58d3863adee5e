"""Makes a script's signal handlers wait until paging has finished with an operator.

Python runs a handler between any two lines. Inside an operator the mode is off the stack and a page may be half moved,
so a handler that saves a checkpoint there would read wrong bytes. Plain torch also lets an operator finish first.
"""

from __future__ import annotations

import _thread
import contextlib
import functools
import signal
from collections.abc import Callable
from types import FrameType
from typing import Any

from autoplace.paging.guards.patches import Patches
from autoplace.paging.ledger import Ledger

_PAGING = "autoplace.paging."
# These only pass a call on, and it may block until a signal ends it.
_HARMLESS = {f"{_PAGING}guards.{name}" for name in ("patches", "saves", "signals", "threads")}


class _Patient:
    """Stands in for a handler."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        busy = _outermost_frame_of_paging(frame)
        if busy is None:
            self.handler(number, frame)
        elif (name := f"<autoplace signal {number}>") not in busy.f_locals:
            busy.f_locals[name] = repeater(number)()


@functools.cache
def repeater(number: int) -> type:
    """A class whose instances raise a signal as they die. It runs no Python, or the handler would start inside it."""
    return type("Repeater", (), {"__del__": staticmethod(functools.partial(_thread.interrupt_main, number))})  # type: ignore[arg-type]


def _outermost_frame_of_paging(frame: FrameType | None) -> FrameType | None:
    found = None
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(_PAGING) and module not in _HARMLESS:
            found = frame
        frame = frame.f_back
    return found


def install(patches: Patches) -> None:
    patches.callback(_replace_all, _unwrapped)
    _replace_all(_wrapped)
    patches.guard(signal, "signal", _set)
    patches.guard(signal, "getsignal", _get)


def _set(ledger: Ledger, original: Callable[..., Any], signalnum: int, handler: Any) -> Any:
    return _unwrapped(original(signalnum, _wrapped(handler)))


def _get(ledger: Ledger, original: Callable[..., Any], signalnum: int) -> Any:
    return _unwrapped(original(signalnum))


def _wrapped(handler: Any) -> Any:
    """Ctrl-C need not wait. asyncio's handlers run later in its loop, which would see a repeated signal twice."""
    is_safe = handler is signal.default_int_handler or str(getattr(handler, "__module__", "")).startswith("asyncio")
    return _Patient(_unwrapped(handler)) if callable(handler) and not is_safe else handler


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Patient) else handler


def _replace_all(change: Callable[[Any], Any]) -> None:
    with contextlib.suppress(ValueError):  # only the main thread may set handlers
        for number in signal.valid_signals():
            handler = signal.getsignal(number)
            if (changed := change(handler)) is not handler:
                signal.signal(number, changed)
