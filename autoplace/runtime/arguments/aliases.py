"""Tensors that share memory."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autoplace import transfer
from autoplace._torch import autograd_api, tensor_api
from autoplace._torch.tensor_api import span_of
from autoplace.hardware.devices import CPU


def overlap(left: Tensor, right: Tensor) -> bool:
    """Whether two views of one storage have an element in common. True if that cannot be told."""
    if left.dtype != right.dtype or not (tensor_api.has_memory(left) and tensor_api.has_memory(right)):
        return True
    with transfer.outside_the_model():
        marks = torch.zeros(left.untyped_storage().nbytes() // left.element_size(), dtype=torch.bool, device=CPU)
        marks.as_strided(left.shape, left.stride(), left.storage_offset()).fill_(True)
        return bool(marks.as_strided(right.shape, right.stride(), right.storage_offset()).any())


def common_bases(tensors: list[Tensor]) -> dict[int, Tensor]:
    """By id, for tensors that may overlap another, one tensor of which they can all be views."""
    by_memory: dict[object, dict[int, Tensor]] = {}
    for tensor in tensors:
        if type(tensor) in tensor_api.PLAIN and tensor_api.has_memory(tensor) and tensor.numel():
            by_memory.setdefault((tensor_api.memory_of(tensor), tensor.dtype), {})[id(tensor)] = tensor
    bases = {}
    for group in by_memory.values():
        if len(group) > 1 and (base := _base_of(list(group.values()))) is not None:
            bases.update(dict.fromkeys(group, base))
    return bases


def _base_of(views: list[Tensor]) -> Tensor | None:
    """None if they lie apart. With gradients it is the tensor that they were taken from, which has their history."""
    spans = sorted(map(span_of, views))
    if all(left[1] <= right[0] for left, right in itertools.pairwise(spans)):
        return None
    start, end = spans[0][0], max(end for _, end in spans)
    bases = [tensor_api.view_base(view) for view in views if view.requires_grad] or views
    covering = [x for x in bases if x.dtype == views[0].dtype and span_of(x)[0] <= start and end <= span_of(x)[1]]
    whole = next(filter(Tensor.is_contiguous, covering), None)
    if whole is None and not bases[0].requires_grad:
        return views[0].as_strided((end - start,), (1,), start)
    return whole


def same_view(source: Tensor, copy: Tensor, view: Tensor) -> Tensor:
    """What is to `source` as `view` is to its copy. `view` itself if that cannot be built."""
    if view is copy:
        return source
    if view.dtype != copy.dtype or view.is_conj() or not tensor_api.has_memory(view) or copy.shape != source.shape:
        return view
    if 0 in source.stride() or (view.requires_grad and tensor_api.view_base(view) is not copy):
        return view  # nothing can be written through it, or it has a history of its own
    axes = sorted(
        (
            (ours, theirs)
            for ours, theirs, size in zip(copy.stride(), source.stride(), copy.shape, strict=True)
            if size > 1 and ours
        ),
        reverse=True,
    )

    def translated(distance: int) -> int:
        """The copy has its source's order of axes, and gaps in the same places."""
        total = 0
        for ours, theirs in axes:
            steps, distance = divmod(distance, ours)
            total += steps * theirs
        return total

    offset = source.storage_offset() + translated(int(view.storage_offset() - copy.storage_offset()))
    base = source if view.requires_grad else source.detach()
    with torch.set_grad_enabled(not tensor_api.is_untracked_view(view)):
        return base.as_strided(view.shape, list(map(translated, view.stride())), offset)


def feeds_any(tensor: Tensor, others: list[Tensor]) -> bool:
    """Whether one of the others was computed from it, and so sends it a gradient."""
    node = None if tensor_api.is_untracked_view(tensor) else tensor.grad_fn
    seen: set[Any] = set()
    pending = [x.grad_fn for x in others if not tensor_api.is_untracked_view(x)] if node is not None else []
    while pending:
        later = pending.pop()
        if later not in seen and autograd_api.number_of(later) > autograd_api.number_of(node):
            seen.add(later)
            pending += [earlier for earlier, _ in later.next_functions]  # type: ignore[union-attr]
    return any(earlier is node for later in seen for earlier, _ in later.next_functions)


class Reuse(torch.autograd.Function):
    """`source.to(device)`, when the result is already there."""

    generate_vmap_rule = True

    @staticmethod
    def forward(source: torch.Tensor, copy: Callable[[], torch.Tensor]) -> torch.Tensor:
        return copy()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.device = inputs[0].device

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return transfer.send(gradient, ctx.device), None
