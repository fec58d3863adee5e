"""The work that one operator is: its arithmetic, and what bounds its time on an accelerator."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils import flop_counter

from autoplace._torch import fake_api
from autoplace.transfer.speeds import Product

aten = torch.ops.aten
# What a consumer card computes in 16 bits while it moves one byte within its memory.
FLOPS_PER_BYTE = 190
_UNKNOWN_SIDE = 512
_GATHERING = (aten.embedding, aten.index, aten.index_select, aten.gather)
_LAUNCHING_NOTHING = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, fake_api.UNCHECKED_VIEW)

Flops: TypeAlias = dict[Product, int]
Work: TypeAlias = "collections.Counter[Product]"


@dataclasses.dataclass(slots=True)
class Effort:
    """A sum over operators. Each counts with its arithmetic or with its traffic, whichever takes longer."""

    flops: float = 0  # as if all were in 16 bits
    nbytes: float = 0
    kernels: int = 0
    operators: int = 0  # with the views, which cost only Python's time

    def add(self, other: Effort) -> None:
        self.flops += other.flops
        self.nbytes += other.nbytes
        self.kernels += other.kernels
        self.operators += other.operators


def work_of(op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Flops:
    """The FLOPs of one operator."""
    packet = op.overloadpacket
    if packet is fake_api.HOST_ATTENTION:
        flops = _attention_flops(*args[:3])
    elif packet is fake_api.HOST_ATTENTION_BACKWARD:
        flops = 5 * _attention_flops(*args[1:4]) // 2  # five products, since it computes the scores again
    elif op is fake_api.GROUPED_PRODUCT:
        left, right = args[:2]  # a flat operand is shared out between the groups
        flops = 2 * left.shape[-2:].numel() * right.shape[-1] * (len(left) if left.dim() == right.dim() == 3 else 1)
    elif formula := flop_counter.flop_registry.get(packet):
        flops = formula(*args, **kwargs, out_val=result)
    else:
        return {}
    if packet in (aten.mm, aten.addmm):
        rows, inner = args[-2].shape
        return {Product(result.dtype, rows, inner, result.shape[1]): flops}
    return {Product(args[0].dtype, _UNKNOWN_SIDE, _UNKNOWN_SIDE, _UNKNOWN_SIDE): flops}


def _attention_flops(query: Tensor, key: Tensor, value: Tensor) -> int:
    # With the query's head count for all three, since older torch refuses grouped keys and values.
    shapes = [(*query.shape[:2], *tensor.shape[2:]) for tensor in (query, key, value)]
    return int(flop_counter.sdpa_flop_count(*shapes))


def effort_of(op: Any, work: Flops, inputs: list[Tensor], results: list[Tensor]) -> Effort:
    if op.is_view or op.overloadpacket in _LAUNCHING_NOTHING:
        return Effort(operators=1)
    written = sum(map(_traffic, results))
    nbytes = written + (written if op.overloadpacket in _GATHERING else sum(map(_traffic, inputs)))
    flops = sum(count * slowness(product.dtype) for product, count in work.items())
    if flops > FLOPS_PER_BYTE * nbytes:
        return Effort(flops=flops, kernels=1, operators=1)
    return Effort(nbytes=nbytes, kernels=1, operators=1)


def slowness(dtype: torch.dtype) -> float:
    """The time of a product in this type, over that of one in 16 bits."""
    return 3.0 if dtype.itemsize > 2 else dtype.itemsize / 2


def _traffic(tensor: Tensor) -> int:
    """An expanded tensor is read once."""
    if tensor.layout != torch.strided:
        return 0
    nbytes = tensor.dtype.itemsize
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        nbytes *= size if stride else 1
    return nbytes
