"""Every use of torch's private API by the planner, so that a new torch breaks one file."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]

FakeTensor = fake_tensor.FakeTensor
NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
HOST_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
GROUPED_PRODUCT = torch.ops.aten._grouped_mm.default
without_function_modes = torch._C.DisableTorchFunction
tree_map_only = _pytree.tree_map_only


def new_fake_mode() -> Any:
    return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)


@contextlib.contextmanager
def quiet_fake_errors() -> Iterator[None]:
    """A fake operator logs a traceback before it raises."""
    before = fake_tensor.log.level
    fake_tensor.log.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        fake_tensor.log.setLevel(before)


@contextlib.contextmanager
def outside_autocast() -> Iterator[None]:
    """Autocast frees its copies of the weights only when its outermost block ends, so leave the caller's blocks."""
    with torch.autocast("cpu", enabled=False):
        depth = 1
        while torch.autocast_decrement_nesting():
            depth += 1
        try:
            yield
        finally:
            for _ in range(depth):
                torch.autocast_increment_nesting()


def newest_node_number() -> int:
    """The number of the autograd node that this thread made last."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def running_node_number() -> int | None:
    """The number of the autograd node whose backward is running, if one is."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def run_backward(loss: torch.Tensor) -> None:
    """`loss.backward()`, except that function modes stay on while checkpointed blocks are recomputed."""
    torch.autograd.graph._engine_run_backward(
        (loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


@functools.cache
def writes_first_argument(op: Any) -> bool:
    arguments = op._schema.arguments
    return bool(arguments) and arguments[0].alias_info is not None and arguments[0].alias_info.is_write


@functools.cache
def writes_any_argument(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor] | None:
    """What a wrapper subclass, such as a quantised weight, keeps its data in."""
    flatten = getattr(tensor, "__tensor_flatten__", None)
    return None if flatten is None else [getattr(tensor, name) for name in flatten()[0]]


def parameter_slots(module: torch.nn.Module) -> dict[str, Any]:
    """Writing here skips `Module.__setattr__`, which takes nothing but a Parameter."""
    return module._parameters


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside `torch.compile`'s wrapper."""
    return children(module).get("_orig_mod", module)


def children(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Unlike `named_children`, this lists a shared module under each of its names."""
    return {name: child for name, child in module._modules.items() if child is not None}
