"""Running operators without their data.

Weights and everything computed from them are fake tensors on the CPU, whose attention is fused as a GPU's is. Small
tensors that do not depend on a weight keep their values, because models branch on masks, lengths and positions.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from autoplace.devices import CPU, is_accelerator
from autoplace.planning import _torch_private as private

_MOST_REAL_BYTES = 4 << 20
aten = torch.ops.aten


def leaves(value: object) -> Iterator[object]:
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from leaves(item)
    elif isinstance(value, Mapping):
        yield from leaves(list(value.values()))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from leaves([getattr(value, field.name, None) for field in dataclasses.fields(value)])
    else:
        yield value


def tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


class ShapesOnly:
    def __init__(self) -> None:
        self._mode = private.new_fake_mode()

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return private.FakeTensor(self._mode, torch.empty(tuple(shape), dtype=dtype, device="meta"), CPU)

    def like(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A host tensor that the run may do anything to."""
        dtype = dtype or tensor.dtype
        if type(tensor) is Tensor and not tensor.is_meta and not tensor.requires_grad and _is_small([tensor]):
            return tensor.to(CPU, dtype, copy=True)
        return self.empty(tensor.shape, dtype)

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], inputs: list[Tensor], may_write: bool) -> Any:
        """`may_write` says that no input belongs to the caller."""
        if kwargs.get("device") is not None and is_accelerator(kwargs["device"]):
            kwargs = {**kwargs, "device": CPU}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        real = [tensor for tensor in inputs if not isinstance(tensor, private.FakeTensor)]
        if any(not tensor.is_cpu for tensor in real):
            args, kwargs = private.tree_map_only(Tensor, self._on_host, (args, kwargs))
        elif len(real) == len(inputs) and kwargs.get("generator") is None:
            if may_write or not private.writes_any_argument(op):
                return self._run_if_small(op, args, kwargs)
        if op is aten.index.Tensor:
            args = (args[0], [part for index in args[1] for part in _positions(index)])
        with self._mode:
            return op(*args, **kwargs)

    def _run_if_small(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op.is_view or private.writes_first_argument(op):
            return op(*args, **kwargs)
        try:
            with self._mode:
                result = op(*args, **kwargs)
        except private.NEEDS_VALUES:
            return op(*args, **kwargs)
        return op(*args, **kwargs) if _is_small(tensors_in(result)) else result

    def _on_host(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.is_cpu else self.empty(tensor.shape, tensor.dtype)


def _is_small(tensors: list[Tensor]) -> bool:
    return all(x.layout == torch.strided for x in tensors) and sum(x.nbytes for x in tensors) <= _MOST_REAL_BYTES


def _positions(index: Tensor | None) -> Sequence[Tensor | None]:
    """A mask whose values are known selects a known number of items."""
    if index is None or index.dtype != torch.bool or isinstance(index, private.FakeTensor):
        return [index]
    return index.nonzero(as_tuple=True)


class AcceleratorKernels(TorchFunctionMode):
    """Where the CPU would keep more for backward than an accelerator does, take the accelerator's path."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _STAND_INS.get(func, func)(*args, **(kwargs or {}))


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, dropout_p: float = 0.0, *args: Any, **kwargs: Any
) -> Tensor:
    """The CPU's fused kernel has no dropout."""
    return functional.scaled_dot_product_attention(query, key, value, attn_mask, 0.0, *args, **kwargs)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """An accelerator keeps a mask of bytes, and the CPU one of floats."""
    if training and 0 < p < 1 and not inplace:
        return torch.native_dropout(input, p, True)[0]
    return functional.dropout(input, p, training, inplace)


_STAND_INS: dict[Callable[..., Any], Callable[..., Any]] = {
    functional.scaled_dot_product_attention: _attention,
    functional.dropout: _dropout,
}
