"""Clean-up that Ctrl-C cannot cut short."""

import functools
from collections.abc import Callable
from typing import Any

Undo = list[Callable[[], object]]


def unwind(undo: Undo) -> None:
    """An action stays listed until it has run, so a second call finishes what an interrupt left.

    The caller must catch the interrupt and make that call, since Python delivers signals as a function begins.
    """
    while undo:
        undo[-1]()
        undo.pop()


def enter(context: Any, undo: Undo) -> None:
    leave = functools.partial(context.__exit__, None, None, None)
    context.__enter__()
    undo.append(leave)
