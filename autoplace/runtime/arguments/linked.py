"""A copy that the program holds after its call, while the source lives too.

Anyone may read or write either at any time. So the copy is given a subclass of its own class, which brings its link up
to date around each operator.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from autoplace import transfer
from autoplace._torch import dispatch_stack, tensor_api
from autoplace.runtime.arguments import autograd_state, links
from autoplace.runtime.repair.rules import rule_for
from autoplace.structure.containers import tensors_in

_DESCRIBING = frozenset({"__get__", "size", "dim", "numel", "stride"})
_EXPOSING = frozenset({"numpy", "__array__", "__dlpack__"})
_ASK_FOR_THE_CLASS = frozenset({"__repr__", "__format__"})


class Linked:
    """It is mixed into a tensor's class."""

    own_class: type[Tensor]

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            tensor_api.break_graph()
        rule = rule_for(func)
        is_plain = all(getattr(kind, "own_class", kind) in tensor_api.PLAIN for kind in types)
        if rule.starts_backward or rule.name in _ASK_FOR_THE_CLASS or not is_plain:
            return _as_their_own_class(func, args, kwargs or {})
        with links.lock, tensor_api.ignoring_subclasses():
            return _with_updates(_linked_in(args, kwargs), func, args, kwargs or {})

    def __copy__(self) -> Any:
        return _as_their_own_class(copy.copy, (self,), {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _as_their_own_class(_deep_copy, (self, memo), {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _as_their_own_class(lambda tensor: tensor.__reduce_ex__(protocol), (self,), {})


def mark(tensor: Tensor) -> None:
    if not isinstance(tensor, Linked):
        tensor.__class__ = _linked_form_of(type(tensor))


def copy_of_weight(weight: Tensor, device: torch.device) -> Tensor | None:
    """The one that the program still holds from an earlier call."""
    link = links.of_weight(weight, device)
    if link is not None:
        links.update(link)
    return None if link is None else link.copy.tensor()


def _deep_copy(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    source = _source_of(tensor)
    if source is None or not source.is_leaf or tensor.is_leaf:
        return copy.deepcopy(tensor, memo)
    values = tensor.detach().clone()
    return nn.Parameter(values) if isinstance(source, nn.Parameter) else values.requires_grad_()


def _unmark(tensor: Tensor) -> None:
    tensor.__class__ = getattr(type(tensor), "own_class", type(tensor))


@functools.cache
def _linked_form_of(kind: type[Tensor]) -> type[Tensor]:
    return type(kind)(kind.__name__, (Linked, kind), {"own_class": kind})  # type: ignore[misc,no-any-return]


def _linked_in(*values: object) -> list[Tensor]:
    return [tensor for tensor in tensors_in(values) if isinstance(tensor, Linked)]


def _as_their_own_class(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """For what must not see this class, or must see another subclass."""
    own = _linked_in(args, kwargs)
    try:
        for tensor in own:
            _unmark(tensor)
        return _with_updates(own, func, args, kwargs)
    finally:
        for tensor in own:
            if links.of(tensor) is not None:
                mark(tensor)


def _with_updates(tensors: list[Tensor], func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    rule = rule_for(func)
    reads_values = rule.name not in _DESCRIBING
    for tensor in tensors:
        if (link := links.of(tensor)) is not None and (reads_values or link.source.has_left_its_place()):
            link.is_exposed |= rule.name in _EXPOSING
            links.update(link)
        _follow_requires_grad(tensor)
        if links.of(tensor) is None:
            _unmark(tensor)
    present = [link for tensor in tensors if (link := links.of(tensor)) is not None]
    source = _source_of(args[0]) if tensors and args and args[0] is tensors[0] else None
    if source is not None and (rule.asks_the_source or rule.name == "detach_") and _stands_for(args[0], source):
        return _ask_the_source(source, func, args, kwargs)
    result = func(*args, **kwargs)
    for link in present:
        if rule.writes or rule.special or kwargs or link.copy.was_written():
            links.update(link, looks_at_source=False)
    for tensor in tensors_in(result) if present else ():
        if links.of(tensor) in present:
            mark(tensor)
    return result


def _source_of(tensor: Tensor) -> Tensor | None:
    """For the copy itself, and not for its views."""
    link = links.of(tensor)
    return link.source.tensor() if link is not None and link.copy.tensor() is tensor else None


def _stands_for(tensor: Tensor, source: Tensor) -> bool:
    """In autograd. The compiler must see the copy as it is."""
    return tensor.requires_grad == source.requires_grad and not tensor_api.is_being_compiled()


def _ask_the_source(source: Tensor, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """For what concerns a tensor's place in autograd, such as `.grad`."""
    tensor, *others = args
    others = [transfer.send(value, source.device) if isinstance(value, Tensor) else value for value in others]
    result = func(source, *others, **kwargs)
    _follow_requires_grad(tensor)
    if result is source:
        return tensor
    if not isinstance(result, Tensor) or result.device == tensor.device:
        return result
    gradient = transfer.send(result, tensor.device)
    if (link := links.add(result, gradient, "The gradient of a returned weight")) is not None:
        links.rest(link)
        mark(gradient)
    return gradient


def _follow_requires_grad(tensor: Tensor) -> None:
    """Only a change of the source counts. An autograd function that returns the copy gives that alone a history."""
    source, link = _source_of(tensor), links.of(tensor)
    if source is None or link is None:
        return
    with tensor_api.ignoring_subclasses():
        if source.requires_grad != link.needed_gradients:
            link.needed_gradients = source.requires_grad
            if autograd_state.follow_requires_grad(tensor, source):
                link.copy.accept()


dispatch_stack.never_compile(_as_their_own_class, with_callees=True)
dispatch_stack.never_compile(vars(Linked)["__torch_function__"].__func__, with_callees=True)
