"""Every thread gets the mode, since torch keeps a stack of modes for each. Autograd's threads inherit it."""

from __future__ import annotations

import _thread
import functools
import threading
from collections.abc import Callable
from typing import Any

from autoplace._torch import dispatch_stack
from autoplace.paging.guards.patches import Patches
from autoplace.paging.ledger import Ledger
from autoplace.paging.mode import MODE


def install(patches: Patches) -> None:
    patches.guard(threading.Thread, dispatch_stack.THREAD_START, _run_thread)
    for name in ("start_new_thread", "start_new", "start_joinable_thread"):
        patches.guard(_thread, name, _start_thread)
    join_all()
    patches.callback(dispatch_stack.remove, MODE)


def join_all() -> None:
    dispatch_stack.run_on_other_threads(_join)
    _join()


def _join() -> None:
    if MODE.ledger is not None:
        dispatch_stack.insert_beneath(MODE)
        MODE.ledger.on_each_thread()


def _start_thread(ledger: Ledger, original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return original(
        functools.partial(_run_thread, ledger, function) if callable(function) else function, *args, **kwargs
    )


def _run_thread(ledger: Ledger, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    _join()
    try:
        function(*args, **kwargs)
    finally:
        dispatch_stack.remove(MODE)
        ledger.holds.running.pop(threading.get_ident(), None)
