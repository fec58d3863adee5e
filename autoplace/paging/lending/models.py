"""What is known of a model that the script calls, from its module tree and its calls. It is never run to find out."""

from __future__ import annotations

import collections
import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from autoplace._torch import storage_api
from autoplace.diagnostics import frames
from autoplace.paging.lending.dealing import Load, Work
from autoplace.paging.lending.seats import Seat
from autoplace.paging.operators import argument_tensors
from autoplace.structure.blocks import find_blocks, is_callable

WITH_GRADIENT, WITH_STATE = 2, 4  # a trained weight's bytes, in multiples of its own; the state is AdamW's


class CalledModel:
    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        self.calls = self.next_try = 0
        self.is_trained = False
        self.position = self.uploaded = 0  # of the home card, at its latest call
        self.has_looked_for_owner = False
        self.owner: weakref.ref[nn.Module] | None = None  # see `owner_of`
        self.first_block: int | None = None  # by id; its call begins one of the model's, if that is called by a method
        self.serial = 0  # numbers its latest call among all models'
        self.seats: dict[int, Seat] = {}  # by a block's id
        self.loads: dict[int, float] = {}  # the bytes that it keeps on each card, once it has been dealt
        self.dealt_for: tuple[bool, bool] | None = None  # whether it was trained, and whether it recomputed
        self.backward_at_deal = -1
        self.extra = 0.0  # the bytes that it needs beside its weights and their state

    def recomputes(self, latest_backward: int) -> bool:
        """A model that trains on a card which is too small most likely does. Its first backward shows it."""
        if not self.seats or self.dealt_for is None or not self.dealt_for[0]:
            return self.is_trained
        if latest_backward == self.backward_at_deal:
            return self.dealt_for[1]
        return any(seat.has_recomputed for seat in self.seats.values())

    def need(self, module: nn.Module, times_if_trained: int = WITH_STATE) -> int:
        return bytes_of(weights_of(module), times_if_trained if self.is_trained else 1)

    def work(self, blocks: Sequence[nn.Module], inputs: Any, extra: float, recomputes: bool) -> Work:
        """`inputs` are the first block's. `extra` bytes, such as activations, are shared out among the blocks."""
        tensors = [x for x in argument_tensors(inputs) if x.dim() > 1 and x.is_floating_point() and not x.is_nested]
        width = _width(max(tensors, key=Tensor.numel)) if tensors else 1
        stream = [tensor for tensor in tensors if _width(tensor) == width]
        rows = max(sum(tensor.numel() for tensor in stream) // max(width, 1), 1)
        weights = [list(weights_of(block)) for block in blocks]
        counts = [sum(weight.numel() for weight in each) for each in weights]
        trained = sum(weight.numel() for each in weights for weight in each if weight.requires_grad)
        loads = [
            Load(2.0 * count * rows, self.need(block) + extra / len(blocks), len(list(block.modules())))
            for block, count in zip(blocks, counts, strict=True)
        ]
        backward = 1 + trained / max(sum(counts), 1) if self.is_trained else 0
        return Work(loads, sum(x.numel() * x.element_size() for x in stream), backward, recomputes)


def weights_of(module: nn.Module) -> Iterator[Tensor]:
    """Some quantisers keep all of a model's weights in buffers."""
    return itertools.chain(module.parameters(), module.buffers())


def owner_of(module: nn.Module) -> nn.Module | None:
    """The model whose block it is, if a method of that model is calling it, as `forward` does when called by name."""
    selves: list[Any] = [x.f_locals.get(x.f_code.co_varnames[0]) for x in frames.stack() if x.f_code.co_argcount]
    callers = {id(x): x for x in selves if issubclass(type(x), nn.Module) and x is not module}
    return next((x for x in reversed(callers.values()) if id(module) in members(blocks_of(x))), None)


def bytes_of(weights: Iterable[Tensor], times_if_trained: int) -> int:
    total = 0
    for weight in weights:
        if not nn.parameter.is_lazy(weight):
            nbytes = sum(part.numel() * part.element_size() for part in storage_api.dense_parts([weight]))
            total += nbytes * (times_if_trained if weight.requires_grad else 1)
    return total


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Its repeated blocks in their order, or else its layers, or else the model itself."""
    try:
        repeated = set(map(id, find_blocks(model)))
    except TypeError:  # a module cannot be hashed
        repeated = set()
    found = {id(block): block for block in _outermost(model, repeated) if _has_weights(block)}
    return list(found.values()) or [model]


def members(blocks: Sequence[nn.Module]) -> dict[int, int]:
    """For each module that belongs to one block only, that block's id. A checkpoint may call just those."""
    inside = [(id(module), id(block)) for block in blocks for module in block.modules()]
    counts = collections.Counter(module for module, _ in inside)
    return {module: block for module, block in inside if counts[module] == 1}


def _outermost(module: nn.Module, repeated: set[int]) -> Iterator[nn.Module]:
    for child in module.children():
        if id(child) in repeated or (not repeated and is_callable(child)):
            yield child
        else:
            yield from _outermost(child, repeated)


def _has_weights(module: nn.Module) -> bool:
    weights = list(weights_of(module))
    return bool(weights) and not any(map(nn.parameter.is_lazy, weights))


def _width(tensor: Tensor) -> int:
    """The features of a sequence, or the channels of a picture."""
    return tensor.size(1 if tensor.dim() > 3 else -1)
