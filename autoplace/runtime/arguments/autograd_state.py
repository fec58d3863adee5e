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
    copy = cached.copy
    if source.requires_grad and not copy.requires_grad:
        cached.written_unseen = cached.was_written()
        with torch.enable_grad():
            _Link.apply(copy, source)
        cached.relink()
        cached.hooks = relay_hooks(copy)
    elif copy.requires_grad and not source.requires_grad:
        copy.detach_()
        cached.node = None
    return copy if result is source else result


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
