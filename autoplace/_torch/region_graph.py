"""Where a non-reentrant checkpointed region lies in the autograd graph, and how to recompute it before its time.

torch recomputes a region when backward first reads a tensor that was saved in it. A *witness* is a node that holds such
a tensor. If backward will run the witness, the region is sure to be recomputed, so doing that sooner adds no work and
no side effect.

The graph holds a region's state through C++, where Python's collector cannot see a cycle. So everything here refers to
that state weakly, and a witness may be kept only by later parts of the graph.
"""

from __future__ import annotations

import contextlib
import functools
import heapq
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import Node

from autoplace._torch import autograd_api, checkpoint_api
from autoplace._torch.support import find

_engine_will_visit = find("torch._C:_will_engine_execute_node")
_COMPILED, _MODULE_HOOK = "CompiledFunctionBackward", "BackwardHookFunctionBackward"


class _Recomputed(Exception):
    """Leaves torch's unpack hook after the recomputation, and before it hands out a tensor."""


class _NoTensor:
    @property
    def handles(self) -> object:
        raise _Recomputed


class Recall:
    """Starts a region's recomputation through torch's own code, which then finds it done."""

    def __init__(self, checkpoint: checkpoint_api.Checkpoint) -> None:
        self._unpack, self._frame = weakref.ref(checkpoint.unpack), weakref.ref(checkpoint.holder)

    def is_for(self, unpack: object) -> bool:
        return unpack is not None and unpack is self._unpack()

    def recompute(self) -> None:
        """Only inside a backward pass. If that pass fails, the results are dropped with it."""
        unpack = self._unpack()
        if unpack is None:
            return
        autograd_api.after_backward(functools.partial(self._forget, autograd_api.backward_pass()))
        with contextlib.suppress(_Recomputed):
            unpack(_NoTensor())

    def _forget(self, backward_pass: int) -> None:
        frame = self._frame()
        if frame is not None:
            frame.recomputed.pop(backward_pass, None)


class Span:
    """The nodes that a running region has made. It holds the witness, so it must not outlive the forward pass."""

    def __init__(self, checkpoint: checkpoint_api.Checkpoint) -> None:
        self.recall = Recall(checkpoint)
        self.witness: Node | None = None
        self._first = self._end = int(checkpoint_api.nodes_made())

    def extend_to(self, results: Iterable[Tensor]) -> None:
        """A module has returned `results` inside the region.

        A module with backward hooks gets no witness, since a hook may prepare what the recomputation reads.
        """
        self._end = checkpoint_api.nodes_made()
        if self.witness is not None:
            return
        for node in _latest_first(results, lambda node: _number(node) >= self._first):
            if _number(node) < self._first or node.name() == _MODULE_HOOK:
                return
            if any(self.recall.is_for(saved.unpack_hook) for saved in _surely_read_by(node)):
                self.witness = node
                return

    def leads_to(self, tensors: list[Tensor]) -> bool:
        """Whether backward comes here from `tensors` with no code of the user's on the way.

        A tensor's hook or a custom function may set something up for the recomputation, which must then wait for it.
        """
        if self.witness is None or any(tensor._backward_hooks for tensor in tensors if not tensor.is_leaf):
            return False
        for node in _latest_first(tensors, lambda node: _number(node) >= self._end):
            if _number(node) < self._end:
                return self._first <= _number(node)
            if isinstance(node, FunctionCtx) and node.name() != _COMPILED:
                return False
        return False


def will_run(node: Node) -> bool:
    """Whether the running backward pass computes this node.

    `autograd.grad` also visits a node only to take its incoming gradient. Then it visits nothing below it.
    """
    return _will_visit(node) and any(_will_visit(below) for below, _ in node.next_functions if below is not None)


def _will_visit(node: Node) -> bool:
    try:
        return bool(_engine_will_visit(node))
    except RuntimeError:  # torch refuses the question for a leaf whose gradient `autograd.grad` is to return
        return True


def _number(node: Any) -> int:
    return int(node._sequence_nr())


def _latest_first(tensors: Iterable[Tensor], goes_below: Callable[[Node], bool]) -> Iterator[Node]:
    """The nodes behind `tensors`, in the order in which backward runs them, without those of leaves."""
    seen: set[Node] = set()
    waiting: list[tuple[int, int, Node]] = []

    def add(node: Node | None) -> None:
        if node is not None and node not in seen and node.next_functions:
            seen.add(node)
            heapq.heappush(waiting, (-_number(node), len(seen), node))

    for tensor in tensors:
        with contextlib.suppress(RuntimeError):  # a view whose base was written in a way that torch forbids
            add(tensor.grad_fn)
    while waiting:
        node = heapq.heappop(waiting)[2]
        yield node
        if goes_below(node):
            for below, _ in node.next_functions:
                add(below)


def _surely_read_by(node: Node) -> Iterator[Any]:
    """The node's saved tensors. A hand-written backward need not read what it saved, so it has none here."""
    if isinstance(node, FunctionCtx) and node.name() != _COMPILED:
        return
    for name in _saved_names(type(node)):
        with contextlib.suppress(RuntimeError):  # a backward pass inside the region has freed it
            saved = getattr(node, name)
            yield from saved if isinstance(saved, tuple) else [saved]


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
