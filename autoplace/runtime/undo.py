"""Clean-up that Ctrl-C cannot cut short."""

from collections.abc import Callable

Undo = list[Callable[[], object]]


def unwind(undo: Undo, depth: int = 0) -> None:
    """An action stays listed until it has run, so a second call finishes what an interrupt left.

    The caller must catch the interrupt and make that call, since Python delivers signals as a function begins.
    """
    while len(undo) > depth:
        undo[-1]()
        undo.pop()
