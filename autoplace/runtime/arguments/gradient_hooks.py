"""Makes a hook or `retain_grad` on a copy see the whole gradient of its source, and not only the copy's share."""

import collections
import functools
import weakref
from collections.abc import Callable, Sized
from typing import Any

import torch
from torch import Tensor

from autoplace import transfer
from autoplace._torch import tensor_api
from autoplace.runtime.arguments import whole_gradients
from autoplace.runtime.arguments.whole_gradients import IS_COPY

Hook = Callable[[Tensor], Tensor | None]


def relay_hooks(copy: Tensor) -> Sized:
    """Returns the hooks that the copy will get."""
    if copy.grad_fn is None or not tensor_api.has_memory(copy):
        return ()
    copy.grad_fn.metadata[IS_COPY] = True  # type: ignore[index]
    whole_gradients.install()
    node, index = whole_gradients.origin_of(copy.grad_fn)
    if node is None:  # a view that was made without gradients
        return ()
    leaf = getattr(node, "variable", None)
    tensor_api.collect_hooks(copy, hooks := _Hooks(copy, leaf))
    if leaf is None:
        node.register_prehook(functools.partial(hooks.before_node, index))
    return hooks


def _is_unwritten(copy: Tensor) -> bool:
    return copy.grad_fn is None or IS_COPY in copy.grad_fn.metadata  # type: ignore[operator]


class _Hooks(collections.OrderedDict[int, Hook]):
    def __init__(self, copy: Tensor, leaf: Tensor | None) -> None:
        super().__init__()
        self._copy, self._device = weakref.ref(copy), copy.device
        self._leaf = None if leaf is None else weakref.ref(leaf)
        self._elsewhere: set[int] = set()
        self._retained: Tensor | None = None

    def __setitem__(self, key: int, hook: Hook) -> None:
        super().__setitem__(key, hook)
        copy = self._copy()
        if copy is not None and copy.grad_fn is not None and not _is_unwritten(copy):
            self._elsewhere.add(key)  # whatever reads the new values does so through the copy
            copy.grad_fn.register_prehook(lambda gradients: (self._run(key, gradients[0]), *gradients[1:]))
        elif self._leaf is not None and (leaf := self._leaf()) is not None:
            leaf.register_hook(functools.partial(self._run, key))

    def before_node(self, index: int, gradients: tuple[Any, ...]) -> tuple[Any, ...] | None:
        copy, gradient = self._copy(), gradients[index]
        retains = copy is not None and copy.retains_grad and _is_unwritten(copy)
        if gradient is None or not (self or retains):
            return None
        for key in [key for key in self if key not in self._elsewhere]:
            gradient = self._run(key, gradient)
        if copy is not None and retains:
            arrived = transfer.send(gradient, self._device).clone(memory_format=torch.contiguous_format)
            copy.grad = arrived if self._retained is None or copy.grad is None else self._retained + arrived
            self._retained = copy.grad.detach().clone()
        return (*gradients[:index], gradient, *gradients[index + 1 :])

    def _run(self, key: int, gradient: Tensor) -> Tensor:
        changed = self[key](transfer.send(gradient, self._device)) if key in self and gradient is not None else None
        return gradient if changed is None else transfer.send(changed, gradient.device)
