"""The pages that must stay on their devices for now."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from autoplace._torch import storage_api
from autoplace.paging.operators import argument_tensors

_LATEST_POINTERS = 8  # of a call, which stay even when there is no room


class Keys(frozenset[int]):
    """Stands for tensors that should not be kept alive, among the arguments of something that is running."""


class CompiledInputs(Keys):
    """The inputs of compiled code. No page leaves on its account, so any pointer that it asks for is safe."""


class OnlyRead(Keys):
    """The operands that a custom operator says it does not write."""


class Made(set[int]):
    """What a library's own code has allocated while it runs. It may have taken their addresses for a later launch."""


class Pointers:
    """The pages whose addresses a call has asked for, oldest first. It lives as long as that call."""

    def __init__(self) -> None:
        self.keys: dict[int, None] = {}


class Holds:
    def __init__(self) -> None:
        # For each thread: the arguments and keywords of its operator, and the entry of the operator around that one.
        # They are searched only when a page has to leave, so that an operator pays next to nothing for them.
        self.running: dict[int, Any] = {}
        self.calls: weakref.WeakSet[Pointers] = weakref.WeakSet()
        self._collectives: list[tuple[Any, Keys]] = []
        self._found: list[tuple[int, int, Keys]] = []  # by a search, after the thread and the id of the entry

    def keys(self) -> set[int]:
        held: set[int] = set()
        for entry in list(self.running.values()):
            held.update(_keys_of(entry))
        if self._collectives:
            self._collectives = [each for each in self._collectives if not each[0].is_completed()]
            held.update(*(keys for _, keys in self._collectives))
        if self._found:
            self._found = [each for each in self._found if id(self.running.get(each[0])) == each[1]]
            held.update(*(keys for _, _, keys in self._found))
        if self.calls:
            held.update(*(list(call.keys) for call in self.calls))
        return held

    def hold_for_other_kernels(self, keys: Keys) -> None:
        """A search has found these. A kernel that is written in Python may have made them, and still be using them."""
        own, entries = threading.get_ident(), list(self.running.items())
        self._found += [(thread, id(entry), keys) for thread, entry in entries if thread != own and entry is not None]

    def is_operand(self, key: int) -> bool:
        """Whether an operator that is running on this thread was given the storage."""
        entry = self.running.get(threading.get_ident())
        if entry is None:
            return False
        first = entry[0][0] if entry[0] else None
        return isinstance(first, CompiledInputs) or (isinstance(first, Keys) and key in first) or key in _keys_of(entry)

    def only_read(self) -> set[int]:
        """What the custom operator that this thread is in does not write."""
        found = _values_of(self.running.get(threading.get_ident()))
        return set(next((value for value in found if isinstance(value, OnlyRead)), ()))

    def others_are_running(self) -> bool:
        own = threading.get_ident()
        return any(entry is not None for thread, entry in list(self.running.items()) if thread != own)

    @contextlib.contextmanager
    def holding(self, *values: Any) -> Iterator[None]:
        thread = threading.get_ident()
        outer = self.running.get(thread)
        try:
            self.running[thread] = values, None, outer
            yield
        finally:
            self.running[thread] = outer

    @contextlib.contextmanager
    def without_innermost(self) -> Iterator[None]:
        """Let go of the operands of this thread's operator, between two tries."""
        thread = threading.get_ident()
        entry = self.running.get(thread)
        try:
            self.running[thread] = entry and entry[2]
            yield
        finally:
            self.running[thread] = entry

    def hold_until_done(self, work: Any, keys: Keys) -> None:
        self._collectives = [each for each in self._collectives if not each[0].is_completed()]
        self._collectives.append((work, keys))

    def finish_collectives(self) -> bool:
        """Make compute wait for them, after which their pages may go. False if there were none."""
        waiting, self._collectives = self._collectives, []
        for work, _ in waiting:
            work.wait()
        return bool(waiting)

    def drop_old_pointers(self) -> bool:
        """Let the older half of each call's pages go. False if only the latest few are left."""
        has_dropped = False
        for call in self.calls:
            count = min(len(call.keys) // 2 + 1, len(call.keys) - _LATEST_POINTERS)
            for key in list(call.keys)[: max(count, 0)]:
                del call.keys[key]
                has_dropped = True
        return has_dropped


def keys_of(*values: Any) -> Keys:
    return Keys(map(storage_api.key_of, storage_api.dense_parts(argument_tensors(values))))


def _keys_of(entry: Any) -> set[int]:
    found: set[int] = set()
    while entry is not None:
        args, kwargs, entry = entry
        found.update(keys_of(args, kwargs), *(value for value in args if isinstance(value, (Keys, Made))))
    return found


def note_made(entry: Any, result: Any) -> None:
    made = next((value for value in _values_of(entry) if isinstance(value, Made)), None)
    if made is not None:
        made.update(keys_of(result))


def _values_of(entry: Any) -> Iterator[Any]:
    """The arguments of an operator and of those around it, innermost first."""
    while entry is not None:
        yield from entry[0]
        entry = entry[2]
