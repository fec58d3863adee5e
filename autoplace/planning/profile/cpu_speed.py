"""How long a call takes on this CPU, estimated from its FLOPs."""

import collections
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.utils import flop_counter

from autoplace._torch import fake_api
from autoplace.planning.result.details import CpuEstimate

aten = torch.ops.aten
_SAMPLE_SECONDS = 0.25


class Product(NamedTuple):
    """The size of a matrix product, which decides its speed: one row is bound by memory, many by arithmetic."""

    dtype: torch.dtype
    rows: int
    inner: int
    columns: int


Work: TypeAlias = "collections.Counter[Product]"


def work_of(op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> dict[Product, int]:
    """The FLOPs of one operator."""
    packet = op.overloadpacket
    if packet is fake_api.HOST_ATTENTION:
        # With the query's head count for all three, since older torch refuses grouped keys and values.
        flops = flop_counter.sdpa_flop_count(*((*args[0].shape[:2], *tensor.shape[2:]) for tensor in args[:3]))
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
    return {Product(args[0].dtype, 512, 512, 512): flops}


def estimate(work: Work) -> CpuEstimate:
    """All the FLOPs, at the speed that this CPU shows on the product that has most of them."""
    return CpuEstimate(work.total(), work.total() / _flops_per_second(work.most_common(1)[0][0]))


def _flops_per_second(product: Product) -> float:
    rows, inner, columns = min(product.rows, 512), min(product.inner, 2048), min(product.columns, 2048)
    inputs = torch.ones(rows, inner, dtype=product.dtype, device="cpu")
    # A model reads each weight once per call, so the sample must not find its own in the cache.
    count = min(max((128 << 20) // (inner * columns * product.dtype.itemsize), 1), 64)
    weights = torch.ones(count, columns, inner, dtype=product.dtype, device="cpu")
    times: list[float] = []
    while len(times) < 2 or (sum(times) < _SAMPLE_SECONDS and len(times) < 200):
        start = time.perf_counter()
        torch.nn.functional.linear(inputs, weights[len(times) % count])
        times.append(time.perf_counter() - start)
    return 2 * rows * inner * columns * (len(times) - 1) / sum(times[1:])
