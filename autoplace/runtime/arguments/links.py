"""Keeps a copy and its source alike after the call that made the copy, for as long as both live.

On one device they would be one tensor. A module may keep an argument and write to it in a later call, so links are
brought up to date around each call that crosses devices. A caller may write to a returned buffer or to a module's
attribute at any time, so such a copy becomes a `Linked` tensor, which does that around each of its operators.

A link keeps no memory alive.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from autoplace import transfer
from autoplace._torch import checkpoint_api, module_api, tensor_api
from autoplace.errors import PlacementError
from autoplace.runtime.arguments.whereabouts import Whereabouts, can_be_linked
from autoplace.structure.containers import tensors_in

_links: dict[object, _Link] = {}  # by the copy's memory
_MANY = 256


class _End(Whereabouts):
    """It also tells whether the values have been written."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor)
        self._counter = tensor_api.counter_of(tensor)
        self.accept()

    def accept(self) -> None:
        self._version = tensor_api.version(self._counter)

    def was_written(self) -> bool:
        return tensor_api.version(self._counter) != self._version

    def note_write(self) -> None:
        torch.autograd.graph.increment_version(self._counter)


class _Link:
    def __init__(self, source: Tensor, copy: Tensor, label: str) -> None:
        self.source, self.copy, self.label = _End(source), _End(copy), label
        self.updates_itself = False

    def is_alive(self) -> bool:
        return self.source.storage() is not None and self.copy.storage() is not None

    def update(self, copy_was_written: bool = False) -> None:
        copy_was_written |= self.copy.was_written()
        if not (copy_was_written or self.source.was_written()):
            return
        try:
            with transfer.outside_the_model():
                self._carry(copy_was_written)
        finally:
            self.source.accept()
            self.copy.accept()

    def _carry(self, copy_was_written: bool) -> None:
        source, copy = self.source.values(), self.copy.values()
        if source is None or copy is None:
            return
        if not copy_was_written:
            copy.copy_(source)
            self.copy.note_write()
        elif not self.source.was_written():
            source.copy_(copy)
            self.source.note_write()
        elif not torch.allclose(source.to(copy.device), copy, rtol=0, atol=0, equal_nan=True):
            raise PlacementError(
                f"{self.label} has kept its copy of a tensor from {source.device}, and both have been written since. "
                "On one device they are one tensor. Name the argument in skip_keys, or give the module a clone."
            )


class Linked(Tensor):
    """A copy whose source is still held. It is an ordinary tensor in all but its class."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own: list[Tensor] = [tensor for tensor in tensors_in((args, kwargs)) if type(tensor) is Linked]
        try:
            for tensor in own:
                tensor.__class__ = Tensor
            return _with_updates(own, lambda: func(*args, **(kwargs or {})))
        finally:
            for tensor in own:
                tensor.__class__ = Linked


def _with_updates(tensors: list[Tensor], function: Callable[[], Any]) -> Any:
    links = [(x, link) for x in tensors if (link := _links.get(tensor_api.memory_of(x))) and link.is_alive()]
    for _, link in links:
        link.update()
    versions = [tensor_api.version(tensor) for tensor, _ in links]  # `.data` has a counter of its own
    result = function()
    for (tensor, link), version in zip(links, versions, strict=True):
        link.update(copy_was_written=tensor_api.version(tensor) != version)
    for tensor in tensors_in(result) if links else ():
        if type(tensor) is Tensor and any(_links.get(tensor_api.memory_of(tensor)) is link for _, link in links):
            tensor.__class__ = Linked
    return result


def add(source: Tensor, copy: Tensor, label: str) -> None:
    """The two are alike now."""
    if not can_be_linked(source, copy) or tensor_api.is_in_a_transform():
        return
    if len(_links) % _MANY == _MANY - 1:
        _forget_the_dead()
    with checkpoint_api.unseen_by_selective_checkpoints():
        _links[tensor_api.memory_of(copy)] = _Link(source, copy, label)


def suspend(copy: Tensor) -> None:
    """A running module has been given the copy, and its writes come back when it returns."""
    if _links:
        _links.pop(tensor_api.memory_of(copy), None)


def hand_over(copy: Tensor) -> None:
    """For a result, once the call has let go of everything. If its source is still alive, the model holds it."""
    link = _links.get(tensor_api.memory_of(copy))
    if link is not None and link.is_alive() and type(copy) is Tensor:
        link.updates_itself = True
        copy.__class__ = Linked


def hand_over_if_kept(memory: object, receiver: nn.Module | None) -> None:
    """For a moved argument, once the call has ended. Anyone may read or write what a module keeps as an attribute."""
    link = _links.get(memory)
    for module in receiver.modules() if link is not None and link.is_alive() and receiver is not None else ():
        for value in (*vars(module).values(), *module_api.own_weights(module)):
            if type(value) is Tensor and tensor_api.memory_of(value) == memory:
                value.__class__ = Linked


def update_all() -> None:
    if _links:
        _forget_the_dead()
        for link in list(_links.values()):
            if not link.updates_itself:
                link.update()


def _forget_the_dead() -> None:
    for memory, link in list(_links.items()):
        if not link.is_alive():
            _links.pop(memory, None)
