"""Reading, comparing and rewriting what a container, an object or a closure's cell holds."""

import collections
import functools
import gc
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

CONTAINERS = (dict, list, set, collections.deque)
SEQUENCES = (*CONTAINERS, tuple)
MOST_ITEMS = 10_000  # anything longer is data, such as a vocabulary
_MISSING = object()

Contents = Any  # a dict of what a mapping or an object holds, or a list of what anything else does


def read(holder: Any, any_length: bool = False) -> Contents:
    """None for what is left alone, such as a logger or a queue."""
    kind: Any = type(holder)
    if issubclass(kind, SEQUENCES):
        if len(holder) > MOST_ITEMS and not any_length:
            return None
        if kind is dict:
            return holder.copy()  # in one step, since another thread may be adding to it
        return dict(list(holder.items())) if issubclass(kind, dict) else list(holder)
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


def is_cell(holder: object) -> bool:
    return type(holder) is types.CellType


def values_in(held: Contents) -> list[Any]:
    return list(held.values() if isinstance(held, dict) else held)


def are_same(left: Contents, right: Contents) -> bool:
    """By identity, since comparing tensors would run an operator."""
    if isinstance(left, dict) and list(map(id, left)) != list(map(id, right)):
        return False
    return list(map(id, values_in(left))) == list(map(id, values_in(right)))


def without(now: Contents, before: Contents, is_unwanted: Callable[[object], bool]) -> Contents:
    """`now` without the new values that are unwanted. What they took the place of comes back."""
    old = set(map(id, values_in(before)))
    unwanted = {id(value) for value in values_in(now) if id(value) not in old and is_unwanted(value)}
    if not isinstance(now, dict):
        if len(now) == len(before):
            return [earlier if id(item) in unwanted else item for item, earlier in zip(now, before, strict=True)]
        return [item for item in now if id(item) not in unwanted]
    merged = now | {key: before.get(key, _MISSING) for key, value in now.items() if id(value) in unwanted}
    return {key: value for key, value in merged.items() if value is not _MISSING}


def write(holder: Any, wanted: Contents, now: Contents) -> None:
    """Make a holder of `now` hold `wanted`. It is not emptied if that can be helped, as other threads may use it."""
    if isinstance(holder, dict):
        for key in now.keys() - wanted.keys():
            del holder[key]
        in_order = [key for key in now if key in wanted] == list(wanted)
        for key, value in wanted.items():
            if not in_order and key in holder:
                del holder[key]
            if not in_order or now[key] is not value:
                holder[key] = value
    elif isinstance(holder, list):
        holder[: len(now)] = wanted
    elif isinstance(holder, set):
        holder.difference_update(set(now).difference(wanted))
        holder.update(wanted)
    elif isinstance(holder, collections.deque):
        holder.clear()
        holder.extend(wanted)
    elif is_cell(holder) and wanted:
        holder.cell_contents = wanted[0]
    elif isinstance(wanted, dict):
        for name in now.keys() - wanted.keys():
            object.__delattr__(holder, name)
        for name, value in wanted.items():
            if now.get(name, _MISSING) is not value:
                object.__setattr__(holder, name, value)
