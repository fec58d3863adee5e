"""Moves the tensors in nested arguments and results."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from autoplace.runtime.arguments import containers, copy_cache
from autoplace.runtime.arguments.containers import Items, Kind, kind_of
from autoplace.runtime.arguments.copy_cache import Crossing
from autoplace.runtime.call_state import Call
from autoplace.runtime.diagnostics.tracing import Reason
from autoplace.runtime.modules.state import Site

# Whatever is nested deeper stays where it is, for operator repair to fetch.
MAX_DEPTH = 64

ATOM, TENSOR, GENERATOR, TUPLE, OBJECT = Kind.ATOM, Kind.TENSOR, Kind.GENERATOR, Kind.TUPLE, Kind.OBJECT


def all_at(device: torch.device, values: Iterable[Any], nested: bool = False) -> bool:
    """A quick test that nothing needs moving. It says no to anything that takes a closer look."""
    for value in values:
        kind = kind_of(type(value))
        if kind is TENSOR:
            if value.device != device:
                return False
        elif kind is not ATOM and kind is not OBJECT:
            if nested or type(value) not in (tuple, list, dict):
                return False
            if not all_at(device, value.values() if type(value) is dict else value, True):
                return False
    return True


def leaves(value: Any, skip_keys: frozenset[str] = frozenset()) -> Iterator[Any]:
    """Tensors and unknown objects, in order."""
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        kind = kind_of(type(value))
        if kind is TENSOR or kind is OBJECT:
            yield value
        elif kind is not ATOM and kind is not GENERATOR and id(value) not in seen:
            seen.add(id(value))
            if containers.is_plain_data(value, kind):
                continue
            pending += [
                item for key, item in reversed(containers.items_of(value, kind).items()) if key not in skip_keys
            ]


def is_host_metadata(tensor: torch.Tensor) -> bool:
    """Whether it may be lengths or offsets, which Python code reads for free only on the host."""
    return tensor.is_cpu and tensor.dim() == 1 and tensor.dtype in (torch.int64, torch.int32)


class _Mover:
    kind = ""

    def __init__(self, call: Call, site: Site, device: torch.device) -> None:
        self.call, self.site, self.device = call, site, device
        self.left_behind = False
        self._done: dict[int, tuple[Any, Any]] = {}

    def move(self, value: Any, name: str, depth: int = 0) -> Any:
        kind = kind_of(type(value))
        if kind is TENSOR:
            return value if value.device == self.device or value.is_meta else self._move_tensor(value, name)
        if kind is GENERATOR:
            self.left_behind |= value.device.type != self.device.type
        if kind is ATOM or kind is GENERATOR or (kind is OBJECT and not self._looks_into(value)):
            return value
        if id(value) in self._done:
            return self._done[id(value)][1]
        if containers.is_plain_data(value, kind):
            return value
        if depth > MAX_DEPTH:
            self.left_behind = True
            return value
        self._done[id(value)] = value, value  # what a cycle finds
        items, changes = containers.items_of(value, kind), {}
        for key, item in items.items():
            if key in self.site.skip_keys:
                self.skip(item)
            elif kind_of(type(item)) is not ATOM:
                moved = self.move(item, f"{name}.{key}" if isinstance(key, str) else f"{name}[{key}]", depth + 1)
                if moved is not item:
                    changes[key] = moved
        if not changes:
            return value
        twin = containers.rebuilt(value, kind, changes)
        self._done[id(value)] = value, twin
        if twin is value:
            self.left_behind = True
        else:
            self._rebuilt(value, twin, kind, items | changes)
        return twin

    def skip(self, value: Any) -> None:
        self.left_behind |= not all_at(self.device, (value,))

    def _move_tensor(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        raise NotImplementedError

    def _looks_into(self, value: object) -> bool:
        return False

    def _rebuilt(self, original: Any, twin: Any, kind: Kind, items: Items) -> None:
        pass


class Inputs(_Mover):
    """One call's arguments on their way to a module, and the way back for what it writes into them."""

    def __init__(self, call: Call, site: Site, device: torch.device, defer_metadata: bool) -> None:
        super().__init__(call, site, device)
        self._defer_metadata = defer_metadata
        self._tensors: dict[int, tuple[torch.Tensor, Crossing, Reason]] = {}
        self._containers: list[tuple[Any, Any, Kind, Items]] = []

    def move_all(self, method: str, args: tuple[Any, ...], kwargs: Items) -> tuple[tuple[Any, ...], Items]:
        names = self.site.parameter_names(method)[0]
        named = [(names[index] if index < len(names) else f"args[{index}]", arg) for index, arg in enumerate(args)]
        moved = []
        for name, value in (*named, *kwargs.items()):
            if kind_of(type(value)) is ATOM:
                pass
            elif name in self.site.skip_keys:
                self.skip(value)
            else:
                value = self.move(value, name)
            moved.append(value)
        return tuple(moved[: len(args)]), dict(zip(kwargs, moved[len(args) :], strict=True))

    def _move_tensor(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        if (tensor.is_cpu and tensor.dim() == 0) or (self._defer_metadata and is_host_metadata(tensor)):
            self.left_behind = True
            return tensor
        if id(tensor) not in self._tensors:
            reason = Reason("input", self.site, name)
            self._tensors[id(tensor)] = tensor, copy_cache.cross(self.call, tensor, self.device, reason), reason
        return self._tensors[id(tensor)][1].copy

    def _rebuilt(self, original: Any, twin: Any, kind: Kind, items: Items) -> None:
        self._containers.append((original, twin, kind, items))

    def write_back(self, results: Results | None) -> None:
        """`results` takes the values that were put into a container to the caller's device."""
        for source, crossing, reason in self._tensors.values():
            if crossing.was_written():
                copy_cache.write_back(self.call, source, crossing, reason)
        for original, twin, kind, before in self._containers:
            after = before if kind is TUPLE else containers.items_of(twin, kind)
            if list(after) == list(before) and all(map(operator.is_, after.values(), before.values())):
                continue
            originals = {id(crossing.copy): source for source, crossing, _ in self._tensors.values()}
            originals |= {id(rebuilt): given for given, rebuilt, _, _ in self._containers}
            for key, item in after.items():
                if id(item) in originals:
                    after[key] = originals[id(item)]
                elif results and item is not before.get(key) and key not in self.site.skip_keys:
                    after[key] = results.move(item, str(key))
            containers.update(original, kind, after)


class Results(_Mover):
    """A call's result on its way to the caller."""

    def __init__(self, call: Call, site: Site, device: torch.device, from_host: bool, arguments: object) -> None:
        super().__init__(call, site, device)
        self._from_host = from_host
        self._arguments = arguments

    def _move_tensor(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        if tensor.is_cpu and not self._from_host:
            return tensor
        return copy_cache.cross(self.call, tensor, self.device, Reason("output", self.site, name)).copy

    def _looks_into(self, value: object) -> bool:
        """An object that the caller passed in is state, such as a cache, and keeps its identity."""
        return not any(value is leaf for leaf in leaves(self._arguments))
