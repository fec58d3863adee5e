"""Keeps a copy and its source alike after the call that made the copy, for as long as both live.

On one device they would be one tensor. A module may keep an argument and write to it in a later call, so links are
brought up to date around each call that crosses devices. A caller may write to a returned buffer or to a module's
attribute at any time, so such a copy becomes a `Linked` tensor, which does that around each of its operators.

A link keeps no memory alive. A `Linked` tensor keeps its source, and a record of its values.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from autoplace import transfer
from autoplace._torch import autograd_api, checkpoint_api, module_api, tensor_api
from autoplace.errors import PlacementError
from autoplace.runtime.arguments.whereabouts import Whereabouts, can_be_linked
from autoplace.structure.containers import tensors_in

_links: dict[object, _Link] = {}  # by the copy's memory
_MANY = 256
# Attributes of a `Linked` tensor's storage, so that they go with it. On one device it would keep its source alive too.
_AS_LAST_SEEN, _SOURCE = "_autoplace_as_last_seen", "_autoplace_source"
_DESCRIBING = frozenset({"__get__", "size", "dim", "numel", "stride"})


class _End(Whereabouts):
    """It also tells whether the values have been written, and whether autograd has followed that."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor)
        self._counter = tensor_api.counter_of(tensor)
        self.tensor: Callable[[], Tensor | None] = weakref.ref(tensor) if type(tensor) is Tensor else lambda: None
        self.accept()

    def accept(self) -> None:
        self._version, self._history = tensor_api.version(self._counter), self._latest_node()

    def was_written(self) -> bool:
        return tensor_api.version(self._counter) != self._version

    def has_new_history(self) -> bool:
        return self._latest_node() > self._history

    def _latest_node(self) -> int:
        tensor = self.tensor()
        with tensor_api.ignoring_subclasses():
            is_tracked = tensor is not None and tensor.requires_grad and not tensor_api.is_untracked_view(tensor)
            return autograd_api.number_of(tensor.grad_fn if tensor is not None and is_tracked else None)

    def take_values_of(self, other: _End) -> None:
        target, written = self.tensor(), other.tensor()
        if target is not None and written is not None and other.has_new_history():
            with tensor_api.ignoring_subclasses(), torch.inference_mode(False):
                transfer.overwrite(target, written, tracked=True)
        elif (own := self.values()) is not None and (theirs := other.values()) is not None:
            own.copy_(theirs)
            if other.was_written():  # a graph that has saved the tensor must notice, but only as it would have
                torch.autograd.graph.increment_version(self._counter)


class _Link:
    def __init__(self, source: Tensor, copy: Tensor, label: str) -> None:
        self.source, self.copy, self.label = _End(source), _End(copy), label
        self.updates_itself = False

    def is_alive(self) -> bool:
        return self.source.storage() is not None and self.copy.storage() is not None

    def remember_values(self) -> None:
        """From now on, find the writes that raise no version too, as a fused optimizer's and batch norm's."""
        with transfer.outside_the_model():
            if (values := self.copy.values()) is not None:
                setattr(self.copy.storage(), _AS_LAST_SEEN, values.clone())
                setattr(self.copy.storage(), _SOURCE, self.source.storage())

    def update(self, looks_at_source: bool = True) -> None:
        seen = getattr(self.copy.storage(), _AS_LAST_SEEN, None)
        written = [end for end in (self.source, self.copy) if end.was_written()]
        if not written and seen is None:
            return
        with transfer.outside_the_model():
            if seen is not None:
                ends = (self.source, self.copy) if looks_at_source else (self.copy,)
                written += [end for end in ends if end not in written and not _are_alike(end.values(), seen)]
            if written:
                self._carry(written, remembers=seen is not None)

    def _carry(self, written: list[_End], remembers: bool) -> None:
        try:
            if len(written) == 1:
                (self.copy if written[0] is self.source else self.source).take_values_of(written[0])
            elif not _are_alike(self.source.values(), self.copy.values()):
                raise PlacementError(
                    f"{self.label} has kept its copy of a tensor from another device, and both have been written "
                    "since. On one device they are one tensor. Name the argument in skip_keys, or give the module a "
                    "clone."
                )
        finally:
            self.source.accept()
            self.copy.accept()
            if remembers:
                self.remember_values()


def _are_alike(left: Tensor | None, right: Tensor | None) -> bool:
    """Bit for bit. A tensor whose memory has gone differs from nothing."""
    if left is None or right is None:
        return True
    return torch.equal(*(each.to(right.device).reshape(-1).contiguous().view(torch.uint8) for each in (left, right)))


class Linked(Tensor):
    """A copy whose source is still held. It is an ordinary tensor in all but its class."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own: list[Tensor] = [tensor for tensor in tensors_in((args, kwargs)) if type(tensor) is Linked]
        try:
            for tensor in own:
                tensor.__class__ = Tensor
            reads_values = getattr(func, "__name__", "") not in _DESCRIBING and not torch.compiler.is_compiling()
            return _with_updates(own, lambda: func(*args, **(kwargs or {})), reads_values)
        finally:
            for tensor in own:
                tensor.__class__ = Linked


def _with_updates(tensors: list[Tensor], function: Callable[[], Any], reads_values: bool) -> Any:
    links = [link for x in tensors if (link := _links.get(tensor_api.memory_of(x))) and link.is_alive()]
    for link in links if reads_values else ():
        link.update()
    result = function()
    for link in links if reads_values else ():
        link.update(looks_at_source=False)
    for tensor in tensors_in(result) if links else ():
        if type(tensor) is Tensor and _links.get(tensor_api.memory_of(tensor)) in links:
            tensor.__class__ = Linked
    return result


def add(source: Tensor, copy: Tensor, label: str) -> None:
    """The two are alike now."""
    if not can_be_linked(source, copy) or tensor_api.is_in_a_transform():
        return
    if len(_links) % _MANY == _MANY - 1:
        _forget_the_dead()
    with checkpoint_api.unseen_by_selective_checkpoints(), tensor_api.ignoring_subclasses():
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
        link.remember_values()
        copy.__class__ = Linked


def hand_over_if_kept(memories: list[object], receiver: nn.Module | None) -> None:
    """For moved arguments, once the call has ended. Anyone may read or write what a module keeps as an attribute."""
    alive = {memory: link for memory in memories if (link := _links.get(memory)) and link.is_alive()}
    if not alive or receiver is None:
        return
    tensors = [value for value in module_api.attributes_in(receiver) if type(value) is Tensor]
    kept = [(tensor, alive[memory]) for tensor in tensors if (memory := tensor_api.memory_of(tensor)) in alive]
    for link in {link for _, link in kept}:
        link.remember_values()
    for tensor, _ in kept:
        tensor.__class__ = Linked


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
