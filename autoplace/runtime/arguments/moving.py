"""Moves the tensors in nested arguments and results."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch

from autoplace import containers
from autoplace.containers import Items, Kind, kind_of, leaves
from autoplace.devices import CPU
from autoplace.runtime.arguments.cached_copy import CachedCopy
from autoplace.runtime.call_state import Call
from autoplace.runtime.diagnostics.tracing import Reason
from autoplace.runtime.modules.state import ModuleState

# Whatever is nested deeper stays where it is, for operator repair to fetch.
MAX_DEPTH = 64
_META = torch.device("meta")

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


def is_host_metadata(tensor: torch.Tensor) -> bool:
    """Whether it may be lengths or offsets, which Python code reads for free only on the host."""
    return tensor.is_cpu and tensor.dim() == 1 and tensor.dtype in (torch.int64, torch.int32)


def is_host_scalar(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 0 and tensor.device.type == "cpu"


class Mover:
    def __init__(self, state: ModuleState, device: torch.device) -> None:
        self.state, self.device, self.skip_keys = state, device, state.scan.skip_keys
        self.left_behind = False
        self._changes = 0  # a graph cannot compare containers by identity
        self._done: dict[int, tuple[Any, Any]] = {}

    def move_all(self, names: tuple[str, ...], args: tuple[Any, ...], kwargs: Items) -> tuple[tuple[Any, ...], Items]:
        named = [(names[index] if index < len(names) else f"args[{index}]", arg) for index, arg in enumerate(args)]
        moved = [
            self._skip(value) if name in self.skip_keys else self.move(value, name)
            for name, value in (*named, *kwargs.items())
        ]
        return tuple(moved[: len(args)]), dict(zip(kwargs, moved[len(args) :], strict=True))

    def move(self, value: Any, name: str, depth: int = 0) -> Any:
        kind = self.kind_of(type(value))
        if kind is TENSOR:
            moved = value if value.device in (self.device, _META) else self._move_tensor(value, name)
            self._changes += moved is not value
            return moved
        if kind is GENERATOR:
            self.left_behind |= value.device.type != self.device.type
        if kind is ATOM or kind is GENERATOR or (kind is OBJECT and not self._looks_into(value)):
            return value
        if (known := self._recall(value)) is not None:
            self._changes += known[1] is not None
            return value if known[1] is None else known[1]
        if containers.is_plain_data(value, kind, self.kind_of):
            return value
        if depth > MAX_DEPTH:
            self.left_behind = True
            return value
        self._note(value, None)  # what a cycle finds
        items, changes = containers.items_of(value, kind), {}
        for key, item in items.items():
            if key in self.skip_keys:
                self._skip(item)
            elif self.kind_of(type(item)) is not ATOM:
                before = self._changes
                moved = self.move(item, f"{name}.{key}" if isinstance(key, str) else f"{name}[{key}]", depth + 1)
                if self._changes != before:
                    changes[key] = moved
        if not changes:
            return value
        twin = self._rebuild(value, kind, items, changes)
        self._note(value, twin)
        self.left_behind |= twin is None
        return value if twin is None else twin

    kind_of = staticmethod(kind_of)

    def _skip(self, value: Any) -> Any:
        self.left_behind |= not all_at(self.device, (value,))
        return value

    def _recall(self, value: object) -> Any:
        return self._done.get(id(value))

    def _note(self, value: object, twin: object) -> None:
        self._done[id(value)] = value, twin

    def _rebuild(self, value: Any, kind: Kind, items: Items, changes: Items) -> Any:
        """None if its type allows no such thing."""
        return None if (twin := containers.rebuilt(value, kind, changes)) is value else twin

    def _move_tensor(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        raise NotImplementedError

    def _looks_into(self, value: object) -> bool:
        return False


class Inputs(Mover):
    """One call's arguments on their way to a module, and the way back for what it writes into them."""

    def __init__(self, call: Call, state: ModuleState, device: torch.device, defer_metadata: bool) -> None:
        super().__init__(state, device)
        self.call, self._defer_metadata = call, defer_metadata
        self._tensors: dict[int, tuple[torch.Tensor, CachedCopy, Reason]] = {}
        self._containers: list[tuple[Any, Any, Kind, Items]] = []

    def _move_tensor(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        if is_host_scalar(tensor) or (self._defer_metadata and is_host_metadata(tensor)):
            self.left_behind = True
            return tensor
        if id(tensor) not in self._tensors:
            reason = Reason("input", self.state, name)
            self._tensors[id(tensor)] = tensor, self.call.copies.fetch(tensor, self.device, reason), reason
        return self._tensors[id(tensor)][1].copy

    def _rebuild(self, value: Any, kind: Kind, items: Items, changes: Items) -> Any:
        if (twin := super()._rebuild(value, kind, items, changes)) is not None:
            self._containers.append((value, twin, kind, items | changes))
        return twin

    def write_back(self, results: Results | None) -> None:
        """`results` takes the values that were put into a container to the caller's device."""
        for source, cached, reason in self._tensors.values():
            if cached.was_written():
                self.call.copies.write_back(source, cached, reason)
        for original, twin, kind, before in self._containers:
            after = before if kind is TUPLE else containers.items_of(twin, kind)
            if list(after) == list(before) and all(map(operator.is_, after.values(), before.values())):
                continue
            originals = {id(cached.copy): source for source, cached, _ in self._tensors.values()}
            originals |= {id(rebuilt): given for given, rebuilt, _, _ in self._containers}
            for key, item in after.items():
                if id(item) in originals:
                    after[key] = originals[id(item)]
                elif results and item is not before.get(key) and key not in self.skip_keys:
                    after[key] = results.move(item, str(key))
            containers.update(original, kind, after)


class Results(Mover):
    """A call's result on its way to the caller."""

    def __init__(self, call: Call, state: ModuleState, device: torch.device, arguments: object) -> None:
        super().__init__(state, device)
        self.call = call
        # If nothing has computed on the host, a result is there because the model's code put it there.
        self._from_host = call.copies.reached_host or CPU in state.scan.devices or device == state.options.outputs
        self._arguments = arguments

    def _move_tensor(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        if tensor.is_cpu and not self._from_host:
            return tensor
        return self.call.copies.fetch(tensor, self.device, Reason("output", self.state, name)).copy

    def _looks_into(self, value: object) -> bool:
        """An object that the caller passed in is state, such as a cache, and keeps its identity."""
        return not any(value is leaf for leaf in leaves(self._arguments))


class MovedKeywords(dict[str, Any]):
    """In a graph, these bring the forward hook what the pre-hook did."""

    mover: Any


def write_back(module: object, args: object, kwargs: Items, result: object) -> None:
    """The forward hook."""
    if isinstance(kwargs, MovedKeywords):
        kwargs.mover.write_back()
