"""Carries a repair in the forward of an `autograd.Function` over to its hand-written backward."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from autoplace.runtime import _torch_private as private
from autoplace.runtime import frames


def repair_backward(repair: Callable[[], AbstractContextManager[None]]) -> None:
    running = private.running_custom_function(frames.stack())
    if running is not None:
        context, inputs = running
        devices = [each.device if isinstance(each, torch.Tensor) else None for each in inputs]
        private.replace_backward(context, functools.partial(_backward, weakref.ref(context), devices, repair))


def _backward(
    reference: Callable[[], Any],
    devices: list[torch.device | None],
    repair: Callable[[], AbstractContextManager[None]],
    *gradients: Any,
) -> Any:
    with repair():
        results = private.own_backward(reference(), *gradients)
    results = results if isinstance(results, tuple) else (results,)
    placed = [
        result.to(device) if device and isinstance(result, torch.Tensor) else result
        for result, device in zip(results, devices, strict=False)
    ]
    return (*placed, *results[len(placed) :])
