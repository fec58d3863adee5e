"""Puts back what a run on fake tensors changed: in the modules, in the objects that they hold, and in caches."""

import collections
import contextlib
import functools
import gc
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from autoplace._torch import module_api

_CONTAINERS = (dict, list, set, collections.deque)
_CACHED_FUNCTION = type(functools.cache(len))
_MOST_DEPTH = 5
_MOST_ITEMS = 10_000  # anything longer is data, such as a vocabulary
_MISSING = object()

IsFake = Callable[[object], bool]


@contextlib.contextmanager
def undone_afterwards(
    models: Iterable[nn.Module], is_fake: IsFake, any_fake_is_left: Callable[[], bool]
) -> Iterator[list[nn.Module]]:
    """Inside, any attribute, weight or hook of any module may be replaced. Yields the modules."""
    modules = list(dict.fromkeys(module for model in models for module in model.modules()))
    own, shared = _Snapshot(), _Snapshot()
    # These may be too long for a snapshot, and TorchScript's are not dicts.
    weights = [(store, dict(store.items())) for module in modules for store in module_api.stores(module)]
    own.add([vars(module) for module in modules], _MOST_DEPTH)
    shared.add(_namespaces(modules), depth=2, seen=own.seen)
    classes = {kind: dict(vars(kind)) for kind in _classes(modules)}
    try:
        yield modules
    finally:
        for store, before in weights:
            for name, weight in before.items():
                store[name] = weight
        own.restore()
        shared.restore(lambda value: _holds(value, is_fake))
        for kind, fields in classes.items():
            for name in [name for name, value in vars(kind).items() if _holds(value, is_fake)]:
                setattr(kind, name, fields[name]) if name in fields else delattr(kind, name)
        if any_fake_is_left():
            gc.collect()
        if any_fake_is_left():
            _clear_caches(is_fake)


class _Snapshot:
    """What each container and object held, down to some depth."""

    def __init__(self) -> None:
        self.seen: set[int] = set()
        self._contents: list[tuple[Any, Any]] = []

    def add(self, level: list[Any], depth: int, seen: Iterable[int] = ()) -> None:
        self.seen.update(seen)
        for _ in range(depth):
            below: list[Any] = []
            for holder in level:
                if id(holder) not in self.seen and (contents := _read(holder)) is not None:
                    self.seen.add(id(holder))
                    self._contents.append((holder, contents))
                    below += contents.values() if isinstance(contents, dict) else contents
            level = below

    def restore(self, only_if: Callable[[object], bool] | None = None) -> None:
        for holder, before in self._contents:
            now = _read(holder, any_length=True)
            if _identities(now) != _identities(before):
                new = now.values() if isinstance(now, dict) else now
                if only_if is None or any(map(only_if, new)):
                    _write(holder, before, now)
        self._contents.clear()


def _read(holder: Any, any_length: bool = False) -> Any:
    """A dict or a list of what it holds. None for what is left alone, such as a logger or a queue."""
    kind: Any = type(holder)
    if issubclass(kind, (*_CONTAINERS, tuple)):
        if len(holder) > _MOST_ITEMS and not any_length:
            return None
        return dict(holder.items()) if issubclass(kind, dict) else list(holder)
    if kind is types.CellType:
        return gc.get_referents(holder)
    if kind is types.FunctionType:
        return [*(holder.__closure__ or ()), holder.__defaults__]
    if kind is types.MethodType:
        return [holder.__self__]
    if (slots := _slots_of(kind)) is None:
        return None
    fields = {name: value for name in slots if (value := getattr(holder, name, _MISSING)) is not _MISSING}
    return fields | vars(holder) if kind.__dictoffset__ else fields


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: type) -> tuple[str, ...] | None:
    package = str(kind.__module__).partition(".")[0]
    is_standard = package in sys.stdlib_module_names and package != "__main__" and kind is not types.SimpleNamespace
    if is_standard or package == "autoplace" or issubclass(kind, (Tensor, nn.Module, type, types.ModuleType)):
        return None
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return tuple(name for name, member in members if inspect.ismemberdescriptor(member))


def _identities(contents: Any) -> list[object]:
    if isinstance(contents, dict):
        return [*map(id, contents), *map(id, contents.values())]
    return list(map(id, contents))


def _write(holder: Any, before: Any, now: Any) -> None:
    if isinstance(holder, _CONTAINERS):
        holder.clear()
        if isinstance(holder, dict):
            for key, value in before.items():  # some subclasses refuse `update`
                holder[key] = value
        else:
            (holder.update if isinstance(holder, set) else holder.extend)(before)
    elif isinstance(holder, types.CellType) and before:
        holder.cell_contents = before[0]
    elif isinstance(before, dict):
        for name in now.keys() - before.keys():
            object.__delattr__(holder, name)
        for name, value in before.items():
            if now.get(name, _MISSING) is not value:
                object.__setattr__(holder, name, value)


def _classes(modules: list[nn.Module]) -> set[type]:
    kinds = {base for kind in set(map(type, modules)) for base in kind.__mro__}
    return {kind for kind in kinds if not kind.__module__.startswith(("torch.", "builtins"))}


def _namespaces(modules: list[nn.Module]) -> list[Any]:
    """The globals of the model's code, and what its classes hold."""
    classes = _classes(modules)
    values = [value for each in (*classes, *modules) for value in vars(each).values()]
    functions = [value for value in values if type(value) is types.FunctionType]
    cells = [cell for function in functions for cell in function.__closure__ or ()]
    containers = [value for kind in classes for value in vars(kind).values() if type(value) in _CONTAINERS]
    return [*(function.__globals__ for function in functions), *cells, *containers]


def _holds(value: object, is_fake: IsFake, depth: int = 3) -> bool:
    if is_fake(value):
        return True
    if not depth or not issubclass(type(value), (dict, list, tuple)) or len(value) > _MOST_ITEMS:  # type: ignore[arg-type]
        return False
    return any(_holds(item, is_fake, depth - 1) for item in gc.get_referents(value))


def _clear_caches(is_fake: IsFake) -> None:
    """Whatever else kept a fake did so to save work, and can do that work again."""
    objects = gc.get_objects()
    for cached in [each for each in objects if type(each) is _CACHED_FUNCTION]:
        if any(_holds(item, is_fake) for item in gc.get_referents(cached)):
            cached.cache_clear()
    fakes = list(filter(is_fake, objects))
    holders = gc.get_referrers(*fakes) if fakes else []
    tuples = [each for each in holders if type(each) is tuple]
    for holder in holders + (gc.get_referrers(*tuples) if tuples else []):
        if isinstance(holder, dict):
            for key in [key for key, value in holder.items() if _holds(value, is_fake, 1)]:
                del holder[key]
