"""Gives a copy its source's place in autograd: whether it needs gradients, whether it is a leaf, and its `.grad`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autoplace import transfer
from autoplace._torch import tensor_api
from autoplace.runtime.arguments.cached_copy import CachedCopy
from autoplace.runtime.arguments.gradient_hooks import relay_hooks


def ask_the_source(cached: CachedCopy, source: Tensor, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run on the source what was meant for its copy, and make the copy follow. `args` come after the tensor."""
    args = tuple(transfer.send(value, source.device) if isinstance(value, Tensor) else value for value in args)
    was_unwritten = tensor_api.version(source) == cached.source_version
    result = function(source, *args, **kwargs)
    if was_unwritten:  # a source that is a copy itself gets a new version with its new history
        cached.source_version = tensor_api.version(source)
    was_written = cached.was_written()
    if follow_requires_grad(cached.copy, source):
        cached.written_unseen = was_written
        cached.relink()
        cached.hooks = tensor_api.collected_hooks(cached.copy)
    return cached.copy if result is source else result


def follow_requires_grad(copy: Tensor, source: Tensor) -> bool:
    """False if the two agree already."""
    if source.requires_grad == copy.requires_grad:
        return False
    if copy.requires_grad:
        copy.detach_()
        return True
    with torch.inference_mode(False), torch.enable_grad():
        _Link.apply(copy, source)
    relay_hooks(copy)
    return True


class _Link(torch.autograd.Function):
    """Sends the gradient of a copy to its source from now on, and leaves the copy's values as they are."""

    @staticmethod
    def forward(ctx: Any, copy: Tensor, source: Tensor) -> Tensor:
        ctx.device = source.device
        ctx.mark_dirty(copy)
        return copy

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, transfer.send(gradient, ctx.device)
