"""Watches for outermost calls of modules, before which a model can be attached or split. Models get no hooks for it."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from autoplace._torch import dispatch_stack, mode_stack, operator_api, support
from autoplace.paging.pager import Patches
from autoplace.structure.components import suspension
from autoplace.structure.containers import tensors_in


class _Graph:
    """Stands for the graph of one call, which holds it as a hook, until that graph's backward begins."""

    def __init__(self, model: nn.Module, waiting: weakref.WeakSet[_Graph]) -> None:
        self.model, self._waiting = weakref.ref(model), waiting
        waiting.add(self)

    def __call__(self, *_: object) -> None:
        self._waiting.discard(self)


class Calls:
    def __init__(self, before: Callable[[nn.Module], None]) -> None:
        """`before` is given each outermost module, while no other thread starts a call."""
        self._before = before
        self._lock = threading.RLock()
        self._threads: set[int] = set()  # those that are inside a call
        self._graphs: weakref.WeakSet[_Graph] = weakref.WeakSet()
        self._is_on = True

    def install(self, patches: Patches) -> None:
        original, threads = nn.Module.__call__, self._threads

        @functools.wraps(original)
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or threading.get_ident() in threads:
                return original(module, *args, **kwargs)
            return self._outermost(original, module, args, kwargs)

        dispatch_stack.never_compile(call)
        dispatch_stack.never_compile(Calls._outermost)
        dispatch_stack.never_compile(Calls._enter, with_callees=True)
        dispatch_stack.never_compile(Calls._note_graph, with_callees=True)
        patches.replace(nn.Module, "__call__", call)
        patches.callback(setattr, self, "_is_on", False)

    def are_others_running(self) -> bool:
        return bool(self._threads - {threading.get_ident()})

    def awaiting_backward(self) -> list[nn.Module]:
        """The modules whose results still have a graph that has not been run."""
        return [model for graph in list(self._graphs) if (model := graph.model()) is not None]

    def _outermost(self, original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        try:
            self._enter(module)
            result = original(module, *args, **kwargs)
        finally:
            self._threads.discard(threading.get_ident())
        if self._is_on and torch.is_grad_enabled():
            self._note_graph(module, result)
        return result

    def _enter(self, module: nn.Module) -> None:
        if support.is_proving():  # the thread that waits for the proof may hold the lock
            return
        with self._lock:
            self._threads.add(threading.get_ident())
            is_real = not suspension.active and not torch.compiler.is_compiling()
            if self._is_on and is_real and operator_api.backward_pass_id() < 0:
                self._before(module)

    def _note_graph(self, module: nn.Module, result: object) -> None:
        with mode_stack.without_modes():
            nodes = [tensor.grad_fn for tensor in tensors_in(result) if tensor.grad_fn is not None]
        if nodes and operator_api.backward_pass_id() < 0:
            graph = _Graph(module, self._graphs)
            for node in nodes:
                node.register_prehook(graph)
