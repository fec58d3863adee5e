"""Reading, rebuilding and updating each kind of container that arguments and results come in."""

import contextlib
import copy
import dataclasses
import enum
import functools
import types
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

Items = dict[Any, Any]


class Kind(enum.Enum):
    ATOM = enum.auto()
    TENSOR = enum.auto()
    PLACE = enum.auto()  # a generator or a device, which brings work to where it points
    TUPLE = enum.auto()
    LIST = enum.auto()
    MAPPING = enum.auto()
    RECORD = enum.auto()
    OBJECT = enum.auto()  # looked into only in results


_CONTAINERS = (Kind.TUPLE, Kind.LIST, Kind.MAPPING, Kind.RECORD)
_ATOMS = (nn.Module, torch.Size, type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType, BaseException)


def is_cache_class(kind: type) -> bool:
    """By the convention of the Hugging Face libraries. A cache is state, which stays where its layers put it."""
    return any(base.__name__.endswith("Cache") for base in kind.__mro__)


def _kind_of(cls: type) -> Kind:
    if issubclass(cls, torch.Tensor):
        return Kind.TENSOR
    if issubclass(cls, (torch.Generator, torch.device)):
        return Kind.PLACE
    if issubclass(cls, _ATOMS) or is_cache_class(cls):
        return Kind.ATOM
    if issubclass(cls, tuple):
        return Kind.TUPLE
    if issubclass(cls, (list, deque, UserList)):
        return Kind.LIST
    if issubclass(cls, Mapping):
        return Kind.MAPPING
    if dataclasses.is_dataclass(cls) or issubclass(cls, types.SimpleNamespace):
        return Kind.RECORD
    return Kind.OBJECT if cls.__dictoffset__ else Kind.ATOM


kind_of: Callable[[type], Kind] = functools.lru_cache(maxsize=8192)(_kind_of)


def is_plain_data(value: Any, kind: Kind, kind_of: Callable[[type], Kind] = kind_of) -> bool:
    """Whether it is a long sequence of such things as token ids, which is slow to walk item by item."""
    return (
        kind in (Kind.LIST, Kind.TUPLE) and len(value) > 32 and set(map(kind_of, set(map(type, value)))) == {Kind.ATOM}
    )


def items_of(container: Any, kind: Kind) -> Items:
    if kind is Kind.TUPLE or kind is Kind.LIST:
        items: Items = dict(enumerate(container))
        if isinstance(container, PackedSequence):
            del items[1]  # batch_sizes always lives on the host
        return items
    if kind is Kind.MAPPING:
        return dict(container.items())
    items = dict(getattr(container, "__dict__", ()))
    if dataclasses.is_dataclass(container):  # it may have slots
        items |= {
            f.name: getattr(container, f.name) for f in dataclasses.fields(container) if hasattr(container, f.name)
        }
    return items


def rebuilt(container: Any, kind: Kind, changes: Items) -> Any:
    """A container of the same type with some items replaced, or the same one if its type allows no such thing."""
    if kind is Kind.TUPLE:
        return _rebuilt_tuple(container, [changes.get(index, item) for index, item in enumerate(container)])
    try:
        # A shallow copy of any other mapping may share its storage.
        if kind is not Kind.MAPPING or isinstance(container, (dict, UserDict)):
            twin = copy.copy(container)
            if getattr(container, "__dict__", None) is container:
                twin.__dict__ = twin
            if twin is not container:
                assign(twin, kind, changes)
                return twin
    except Exception:  # frozen, in its own way
        pass
    try:
        return type(container)({**container, **changes}) if kind is Kind.MAPPING else container
    except Exception:
        return container


def _rebuilt_tuple(original: Any, items: list[Any]) -> Any:
    cls = type(original)
    if cls is tuple or hasattr(cls, "n_fields"):  # torch.return_types
        return cls(items)
    twin = tuple.__new__(cls, items)
    if hasattr(original, "__dict__"):
        vars(twin).update(vars(original))
    return twin


def update(container: Any, kind: Kind, items: Items) -> None:
    """Make a mutable container hold exactly these items, in this order."""
    if kind is Kind.LIST:
        container.clear()
        container.extend(items.values())
        return
    present = items_of(container, kind)
    for key in present.keys() - items.keys():
        if kind is Kind.MAPPING:
            del container[key]
        else:
            object.__delattr__(container, key)
    assign(
        container, kind, {key: item for key, item in items.items() if key not in present or present[key] is not item}
    )
    if kind is Kind.MAPPING and list(container) != list(items):
        with contextlib.suppress(Exception):  # some, such as transformers' outputs, never give up a key
            for key, item in items.items():
                del container[key]
                container[key] = item


def assign(container: Any, kind: Kind, changes: Items) -> None:
    for key, item in changes.items():
        if kind is Kind.LIST or kind is Kind.MAPPING:
            container[key] = item
        else:
            object.__setattr__(container, key, item)


def leaves(value: Any, skip_keys: frozenset[str] = frozenset()) -> Iterator[Any]:
    """Whatever is not a container, in order."""
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        kind = kind_of(type(value))
        if kind not in _CONTAINERS:
            yield value
        elif id(value) not in seen and not is_plain_data(value, kind):
            seen.add(id(value))
            pending += [item for key, item in reversed(items_of(value, kind).items()) if key not in skip_keys]


def tensors_in(value: object) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]
