"""Copies between devices, and the pinned host memory that non-blocking copies use."""

from __future__ import annotations

from typing import Any

import torch

from autoplace.testing import _torch_private as private
from autoplace.testing._machine import HOST, KIND, machine
from autoplace.testing._memory import adopt, host_view

_PINNED = "sim_pinned"
_to_copy = private.operator("_to_copy")


def copy_(target: torch.Tensor, source: torch.Tensor | complex, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(source, torch.Tensor):  # the dispatcher unwraps a number that torch had wrapped
        host_view(target).fill_(source)
        return target
    _off_device(target).copy_(_off_device(source))
    _count(source, target, non_blocking)
    return target


def to_copy(
    source: torch.Tensor,
    *,
    device: torch.device | None = None,
    non_blocking: bool = False,
    pin_memory: bool | None = None,
    **options: Any,
) -> torch.Tensor:
    device = device or source.device
    target: torch.Tensor
    if device.type == KIND:
        target = adopt(_to_copy(_off_device(source), device=HOST, **options), machine.card(device))
    else:
        target = _to_copy(_off_device(source), device=device, **options)
        if target.is_cpu and (non_blocking or pin_memory):
            _mark_pinned(target)
    _count(source, target, non_blocking)
    return target


def pin(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=HOST)
    return _mark_pinned(pinned.copy_(tensor))


def is_pinned(tensor: torch.Tensor, device: torch.device | None = None) -> bool:
    return hasattr(tensor.untyped_storage(), _PINNED)


def _mark_pinned(tensor: torch.Tensor) -> torch.Tensor:
    setattr(tensor.untyped_storage(), _PINNED, True)
    return tensor


def _off_device(tensor: torch.Tensor) -> torch.Tensor:
    return host_view(tensor) if tensor.device.type == KIND else tensor


def _count(source: torch.Tensor, target: torch.Tensor, non_blocking: bool) -> None:
    if not target.is_meta:
        machine.count_copy(source.device, target.device, source.numel() * source.element_size())
    if non_blocking and target.is_cpu:
        machine.async_to_host += 1
