"""Copies tensors between devices, once per call, and carries writes back."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch

from autoplace._torch import tensor_api
from autoplace.runtime.call_state import Call
from autoplace.runtime.diagnostics import tracing
from autoplace.runtime.diagnostics.tracing import Reason


class Crossing:
    """A tensor's copy on another device."""

    __slots__ = ("copy", "copy_version", "source", "source_version", "tracked", "written_unseen")

    def __init__(self, source: torch.Tensor, copy: torch.Tensor, forget: Callable[[object], object] | None) -> None:
        self.source = weakref.ref(source, forget)
        self.source_version = tensor_api.version(source)
        self.copy = copy
        self.copy_version = tensor_api.known_version(copy)
        self.tracked = copy.requires_grad
        self.written_unseen = False

    def was_written(self) -> bool:
        return self.written_unseen or tensor_api.known_version(self.copy) != self.copy_version

    def holds_value_of(self, source: torch.Tensor) -> bool:
        return tensor_api.version(source) == self.source_version and not self.was_written()


def cross(call: Call, source: torch.Tensor, device: torch.device, reason: Reason) -> Crossing:
    call.transfers += 1
    call.computed_on_host |= device.type == "cpu"
    key = id(source), device
    crossing = call.crossings.get(key)
    if (
        crossing is None
        or not crossing.holds_value_of(source)
        or (torch.is_grad_enabled() and not source.requires_grad == crossing.tracked == crossing.copy.requires_grad)
    ):
        copy = call.replaying.reuse(source, device) if call.replaying else None
        if copy is None:
            copy = _copy(source, device)
            if tracing.active:
                tracing.record(call, reason, source, device)
        if tracing.active:
            tracing.record_gradient(call, reason, source, copy)
        crossing = _remember(call, key, source, copy)
    for region in call.regions:
        region.keep(source, crossing.copy)
    return crossing


def _copy(source: torch.Tensor, device: torch.device) -> torch.Tensor:
    if not torch.is_inference_mode_enabled():
        return source.to(device)
    with torch.inference_mode(False), torch.no_grad():  # so that the copy has a version counter
        return source.to(device)


def _remember(call: Call, key: tuple[int, torch.device], source: torch.Tensor, copy: torch.Tensor) -> Crossing:
    crossings, site = call.crossings, call.scope.site
    crossing = Crossing(source, copy, lambda _: crossings.pop(key, None))
    if site is None:
        return crossing  # a `repair()` block may last for hours, and span writes that cannot be seen
    if crossing.source_version is None:
        if site.options.repair == "never":
            return crossing
        call.unversioned.add(source.device)
    crossings[key] = crossing
    return crossing


def forget_unversioned(call: Call, device: torch.device | None) -> None:
    """Code that is not watched is about to run on `device`, and may write to inference tensors there."""
    for key, crossing in list(call.crossings.items()):
        source = crossing.source()
        if crossing.source_version is None and source is not None and device in (None, source.device):
            call.crossings.pop(key, None)
    call.unversioned -= {device} if device else set(call.unversioned)


def note_write(call: Call, tensor: torch.Tensor, unseen: bool = False) -> None:
    """Account for a write that no version counter shows."""
    for key, crossing in list(call.crossings.items()):
        source = crossing.source()
        if source is not None and tensor_api.share_memory(source, tensor):
            call.crossings.pop(key, None)
        elif unseen and tensor_api.share_memory(crossing.copy, tensor):
            crossing.written_unseen = True


def write_back(call: Call, source: torch.Tensor, crossing: Crossing, reason: Reason) -> None:
    copy = crossing.copy
    # A write that autograd did not see in the copy must stay unseen in the source, which a graph may have saved.
    unseen = tensor_api.known_version(copy) == crossing.copy_version
    target = source.data if unseen else source
    with torch.set_grad_enabled(
        torch.is_grad_enabled() and not unseen and not (source.is_leaf and source.requires_grad)
    ):
        if copy.shape == source.shape:
            target.copy_(copy)
        elif copy.numel() == source.numel() and source.is_contiguous():  # such as `unsqueeze_`
            target.as_strided_(copy.shape, source.view(copy.shape).stride()).copy_(copy)
        else:
            target.set_(copy.to(source.device))  # type: ignore[call-overload]
    if unseen or call.unversioned:
        note_write(call, source, unseen)
    if tracing.active:
        tracing.record(call, reason._replace(kind="write"), copy, source.device)
