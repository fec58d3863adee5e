"""Copies between devices. Here are the plain ones, for arguments and results.

Streaming, paging and planning share the rest: `pinned` has the one budget of pinned memory, `uploads` the copies that
overlap with compute, and `speeds` the measures of devices and links.
"""

import contextlib
import math
from collections.abc import Iterator

import torch

from autoplace._torch import checkpoint_api, tensor_api

_ALIGNED = 16  # elements; fused kernels want strides that are multiples of 8 or 16


@contextlib.contextmanager
def outside_the_model() -> Iterator[None]:
    """For work on weights, which autograd, inference mode, transforms and checkpoints must not take for the model's."""
    with torch.inference_mode(False), torch.no_grad(), tensor_api.outside_transforms():  # noqa: SIM117
        with checkpoint_api.unseen_by_selective_checkpoints():
            yield


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.to(device)


def stand_in(tensor: torch.Tensor, device: torch.device, tracked: bool) -> torch.Tensor:
    """A copy that behaves as `tensor` does, and whose version counter shows writes even in inference mode."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            return _with_same_gaps(tensor, device)
    if tracked and not torch.is_grad_enabled():  # the receiver may turn gradients back on
        with torch.enable_grad():
            return _with_same_gaps(tensor, device)
    return _with_same_gaps(tensor, device)


def _with_same_gaps(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`reshape` and `contiguous` copy a slice, and alias a dense tensor. So the copy of a slice must not be dense."""
    if type(tensor) is not torch.Tensor or not tensor_api.has_memory(tensor) or tensor.is_contiguous():
        return tensor.to(device)
    sizes, steps = tensor.shape, tensor.stride()
    if 0 in steps and not tensor.requires_grad:  # expanded
        distinct = tensor[tuple(slice(None if step else 1) for step in steps)]
        if distinct.shape != sizes:
            return _with_same_gaps(distinct, device).expand(sizes)
    strides, theirs, ours, has_gaps = list(steps), 1, 1, False
    for axis in sorted((axis for axis, size in enumerate(sizes) if size > 1), key=lambda axis: steps[axis] or math.inf):
        if steps[axis] != theirs:
            gap, has_gaps = steps[axis] - theirs, True
            ours += 1 if ours < _ALIGNED else min(gap, _ALIGNED) if gap > 0 else _ALIGNED
        strides[axis], theirs, ours = ours, steps[axis] * sizes[axis], ours * sizes[axis]
    if not has_gaps:
        return tensor.to(device)
    return torch.empty_strided(sizes, strides, dtype=tensor.dtype, device=device).copy_(tensor)


def overwrite(target: torch.Tensor, copy: torch.Tensor, tracked: bool = False) -> None:
    """Give `target` the values and the shape of its copy."""
    with torch.set_grad_enabled(tracked and not (target.is_leaf and target.requires_grad)):
        if copy.shape == target.shape and 0 in copy.stride():  # both are expanded
            distinct = tuple(slice(None if step else 1) for step in copy.stride())
            target[distinct].copy_(copy[distinct])
        elif copy.shape == target.shape:
            target.copy_(copy)
        elif copy.numel() == target.numel() and target.is_contiguous():  # such as `unsqueeze_`
            target.as_strided_(copy.shape, target.view(copy.shape).stride()).copy_(copy)
        else:
            target.set_(copy.to(target.device))  # type: ignore[call-overload]
