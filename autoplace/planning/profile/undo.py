"""Puts back what a run on fake tensors changed: in the modules, in the objects that they hold, and in caches."""

import collections
import contextlib
import functools
import gc
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from autoplace._torch import module_api
from autoplace.planning.profile import contents
from autoplace.planning.profile.contents import CONTAINERS, Contents

_CACHED_FUNCTION = type(functools.cache(len))
_MOST_DEPTH = 5
# The threads that these start only look after a progress bar, a notebook or a file.
_HOUSEKEEPERS = frozenset({"tqdm", "ipykernel", "IPython", "autoplace"})

IsFake = Callable[[object], bool]
_Assignments = dict[int, dict[str, object]]  # by a module's id


@contextlib.contextmanager
def undone_afterwards(
    models: Iterable[nn.Module],
    prepare: Callable[[list[nn.Module]], None],
    is_fake: IsFake,
    any_fake_is_left: Callable[[], bool],
) -> Iterator[list[nn.Module]]:
    """Yields the modules, once `prepare` has replaced whichever of their attributes, weights and hooks it likes.

    Python does not say which thread wrote to a container or to a plain object. So if the program has other threads,
    only the modules are put back whole. Whatever else they hold loses its fake tensors, and a plain count in it stays.
    """
    modules = list(dict.fromkeys(module for model in models for module in model.modules()))
    own, shared = _Snapshot(), _Snapshot()
    # These may be too long for a snapshot, and TorchScript's are not dicts.
    weights = [(store, dict(store.items())) for module in modules for store in module_api.stores(module)]
    own.add([vars(module) for module in modules], _MOST_DEPTH)
    shared.add(_namespaces(modules), depth=2, seen=own.holders)
    classes = {kind: dict(vars(kind)) for kind in _classes(modules)}
    is_alone = not others_may_write()
    theirs: _Assignments = collections.defaultdict(dict)
    try:
        with contextlib.nullcontext() if is_alone else _noting_other_threads(theirs):
            prepare(modules)
            yield modules
    finally:
        for store, before in weights:
            for name, weight in before.items():
                store[name] = weight
        holds_fake = functools.partial(_holds, is_fake=is_fake)
        if is_alone:
            own.restore(lambda held: True)
            shared.restore(lambda held: any(map(holds_fake, contents.values_in(held))))
        else:
            own.put_back(modules, theirs)
            own.take_out(holds_fake, with_their_flags=True)
            shared.take_out(holds_fake, with_their_flags=False)  # any thread may be adding to a file's globals
        del own, shared
        for kind, fields in classes.items():
            for name in [name for name, value in vars(kind).items() if _holds(value, is_fake)]:
                setattr(kind, name, fields[name]) if name in fields else delattr(kind, name)
        if any_fake_is_left():
            gc.collect()
        if any_fake_is_left():
            _clear_caches(is_fake)


@contextlib.contextmanager
def _noting_other_threads(theirs: _Assignments) -> Iterator[None]:
    """A module is the one kind of object whose attributes are assigned through Python code, which knows its thread."""
    assign, ours = nn.Module.__setattr__, threading.get_ident()

    def noting(module: nn.Module, name: str, value: Any) -> None:
        assign(module, name, value)
        if threading.get_ident() != ours:
            theirs[id(module)][name] = value

    try:
        nn.Module.__setattr__ = noting  # type: ignore[method-assign,assignment]
        yield
    finally:
        nn.Module.__setattr__ = assign  # type: ignore[method-assign]


def others_may_write() -> bool:
    """Whether the program has started another thread that may run its code."""
    started = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
    frames = [frame for ident, frame in sys._current_frames().items() if ident in started]
    return any(_starter_of(frame) not in _HOUSEKEEPERS for frame in frames)


def _starter_of(latest: types.FrameType) -> str | None:
    """The package of the function with which a thread began."""
    packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in traceback.walk_stack(latest)]
    return next((package for package in reversed(packages) if package != "threading"), None)


class _Snapshot:
    """What each container and object held, down to some depth."""

    def __init__(self) -> None:
        self.holders: dict[int, Any] = {}
        self._contents: dict[int, Contents] = {}

    def add(self, level: list[Any], depth: int, seen: Iterable[int] = ()) -> None:
        skipped = set(seen)
        for _ in range(depth):
            below: list[Any] = []
            for holder in level:
                is_new = id(holder) not in self.holders and id(holder) not in skipped
                if is_new and (held := contents.read(holder)) is not None:
                    self.holders[id(holder)], self._contents[id(holder)] = holder, held
                    below += contents.values_in(held)
            level = below

    def restore(self, needs_it: Callable[[Contents], bool]) -> None:
        """Put back all that each holder held, if `needs_it` says so of what it holds now."""
        for key, before in self._contents.items():
            now = contents.read(self.holders[key], any_length=True)
            if not contents.are_same(now, before) and needs_it(now):
                contents.write(self.holders[key], before, now)

    def put_back(self, modules: list[nn.Module], theirs: _Assignments) -> None:
        """Restore the modules' attributes and hooks, but for what other threads have assigned."""
        for module in modules:
            attributes, assigned = vars(module), theirs.get(id(module), {})
            kept = {name: value for name, value in assigned.items() if name in attributes}
            self._write(attributes, self._contents.get(id(attributes), attributes) | kept)
            for store in module_api.bookkeeping(module):
                if id(store) in self._contents and not assigned.keys() & store:
                    self._write(store, self._contents[id(store)])

    def take_out(self, holds_fake: IsFake, with_their_flags: bool) -> None:
        """Take out every fake. With `with_their_flags`, a mapping or an object that had one is put back whole.

        Such a holder is a cache, and beside the tensor it has a flag or a length which says that the tensor is there.
        """
        for key, before in self._contents.items():
            now = contents.read(self.holders[key], any_length=True)
            wanted = contents.without(now, before, holds_fake)
            if not contents.are_same(now, wanted):
                self._write(self.holders[key], before if with_their_flags and isinstance(now, dict) else wanted)

    @staticmethod
    def _write(holder: Any, wanted: Contents) -> None:
        now = contents.read(holder, any_length=True)
        if not contents.are_same(now, wanted):
            contents.write(holder, wanted, now)


def _classes(modules: list[nn.Module]) -> set[type]:
    kinds = {base for kind in set(map(type, modules)) for base in kind.__mro__}
    return {kind for kind in kinds if not kind.__module__.startswith(("torch.", "builtins"))}


def _namespaces(modules: list[nn.Module]) -> list[Any]:
    """The globals of the model's code, and what its classes hold."""
    classes = _classes(modules)
    values = [value for each in (*classes, *modules) for value in vars(each).values()]
    functions = [value for value in values if type(value) is types.FunctionType]
    cells = [cell for function in functions for cell in function.__closure__ or ()]
    containers = [value for kind in classes for value in vars(kind).values() if type(value) in CONTAINERS]
    return [*(function.__globals__ for function in functions), *cells, *containers]


def _holds(value: object, is_fake: IsFake, depth: int = 3) -> bool:
    if is_fake(value):
        return True
    held = contents.read(value) if depth and not callable(value) else None
    return held is not None and any(_holds(item, is_fake, depth - 1) for item in contents.values_in(held))


def _clear_caches(is_fake: IsFake) -> None:
    """Whatever else kept a fake did so to save work, and can do that work again."""
    objects = gc.get_objects()
    named = _named_objects() if gc.get_freeze_count() else []  # the collector lists nothing from before `gc.freeze()`
    for cached in [each for each in objects + named if type(each) is _CACHED_FUNCTION]:
        if any(_holds(item, is_fake) for item in gc.get_referents(cached)):
            cached.cache_clear()
    fakes = list(filter(is_fake, objects))
    holders = gc.get_referrers(*fakes) if fakes else []
    tuples = [each for each in holders if type(each) is tuple]
    for holder in holders + (gc.get_referrers(*tuples) if tuples else []):
        if isinstance(holder, dict):
            for key in [key for key, value in holder.items() if _holds(value, is_fake, 1)]:
                del holder[key]


def _named_objects() -> list[Any]:
    """The globals of every imported file, and the attributes of the classes among them."""
    files = [each for each in list(sys.modules.values()) if type(each) is types.ModuleType]
    values = [value for each in files for value in list(vars(each).values())]
    classes = {id(value): value for value in values if issubclass(type(value), type)}
    return values + [value for kind in classes.values() for value in list(vars(kind).values())]
