"""Carries a repair in the forward of an `autograd.Function` over to its hand-written backward."""

import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from autoplace._torch import autograd_api, checkpoint_api, proofs
from autoplace.runtime import transfer
from autoplace.runtime.diagnostics import frames


def repair_backward(repair: Callable[[], AbstractContextManager[None]]) -> None:
    context = autograd_api.running_custom_function(
        frame for frame in frames.stack() if not checkpoint_api.is_checkpointing(frame)
    )
    if context is not None:
        proofs.CUSTOM_FUNCTIONS.require()
        autograd_api.replace_backward(context, functools.partial(_backward, weakref.ref(context), repair))


def _backward(reference: Callable[[], Any], repair: Callable[[], AbstractContextManager[None]], *gradients: Any) -> Any:
    with repair():
        results = autograd_api.own_backward(reference(), *gradients)
    results = results if isinstance(results, tuple) else (results,)
    placed = [
        transfer.send(result, device) if device and isinstance(result, torch.Tensor) else result
        for result, device in zip(results, autograd_api.gradient_devices(reference()), strict=False)
    ]
    return (*placed, *results[len(placed) :])
