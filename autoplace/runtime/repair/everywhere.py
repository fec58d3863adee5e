"""`repair="everywhere"`: a `repair()` block that stays open on a thread for as long as it has a user."""

import os
import threading
import weakref
from typing import Any

from autoplace._torch import mode_stack, proofs
from autoplace.errors import PlacementError
from autoplace.runtime import optimizer_state
from autoplace.runtime.call_state import Call, Scope, thread
from autoplace.runtime.repair.mode import MODE


class _Block(threading.local):
    def __init__(self) -> None:
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()
        self.opened: tuple[Call, Scope] | None = None


_block = _Block()


def can_start() -> bool:
    """A call that is running would put back, as it ends, the state that it found."""
    return thread.call is None or _block.opened is not None


def check_can_start() -> None:
    if not can_start():
        raise PlacementError(
            "repair='everywhere' cannot begin inside a repair() block or a model's call. Call attach outside of it."
        )


def start(user: object) -> None:
    check_can_start()
    proofs.REPAIR.require()
    optimizer_state.FOLLOWS_WEIGHTS.add_user(user)
    _block.users.add(user)
    if _block.opened is None:
        scope = Scope(None, None, watched=True)
        thread.call = call = Call(scope)
        _block.opened = call, scope
        mode_stack.insert_beneath(MODE)


def stop(user: object) -> None:
    optimizer_state.FOLLOWS_WEIGHTS.remove_user(user)
    _block.users.discard(user)
    if not _block.users:
        _close()


def _close() -> None:
    if _block.opened is not None:
        (call, scope), _block.opened = _block.opened, None
        scope.watched = False  # a `repair()` block that is open now will put this call back
        mode_stack.remove_lowest(MODE)
        if thread.call is call:
            thread.call = None


if hasattr(os, "register_at_fork"):  # a DataLoader's worker has no devices to repair
    os.register_at_fork(after_in_child=_close)
