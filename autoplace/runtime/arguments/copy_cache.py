"""Copies each tensor once per call, and carries writes back."""

import torch

from autoplace._torch import tensor_api
from autoplace.runtime import transfer
from autoplace.runtime.arguments.cached_copy import CachedCopy
from autoplace.runtime.checkpointing.regions import OpenRegions
from autoplace.runtime.diagnostics import trace, tracing
from autoplace.runtime.diagnostics.tracing import Reason


class CopyCache:
    def __init__(self, regions: OpenRegions) -> None:
        self._regions = regions
        self._copies: dict[tuple[int, torch.device], CachedCopy] = {}
        self.unversioned: set[torch.device] = set()  # the devices of sources that have no version counter
        self.requests = 0
        self.reached_host = False

    def fetch(self, source: torch.Tensor, device: torch.device, reason: Reason) -> CachedCopy:
        self.requests += 1
        self.reached_host |= device.type == "cpu"
        cached, replaying = self._copies.get((id(source), device)), self._regions.replaying
        if (
            cached is None
            or not cached.holds_value_of(source)
            or (torch.is_grad_enabled() and not source.requires_grad == cached.tracked == cached.copy.requires_grad)
        ):
            copy = replaying.reuse(source, device) if replaying else None
            if copy is None:
                copy = transfer.send_versioned(source, device)
                if trace.active:
                    tracing.record(self, reason, source, device)
            if trace.active:
                tracing.record_gradient(reason, source, copy)
            cached = self._remember(source, copy, (id(source), device), reason)
        for region in self._regions.open:
            region.keep(source, cached.copy)
        return cached

    def _remember(
        self, source: torch.Tensor, copy: torch.Tensor, key: tuple[int, torch.device], reason: Reason
    ) -> CachedCopy:
        copies = self._copies
        cached = CachedCopy(source, copy, lambda _: copies.pop(key, None))
        # A `repair()` block may last for hours, and span writes that cannot be seen.
        if reason.state and (cached.source_version is not None or reason.state.options.repair != "never"):
            copies[key] = cached
            if cached.source_version is None:
                self.unversioned.add(source.device)
        return cached

    def forget_unversioned(self, device: torch.device | None) -> None:
        """Code that is not watched is about to run on `device`, and may write to inference tensors there."""
        for key, cached in list(self._copies.items()):
            source = cached.source()
            if cached.source_version is None and source is not None and device in (None, source.device):
                self._copies.pop(key, None)
        self.unversioned -= {device} if device else set(self.unversioned)

    def note_write(self, tensor: torch.Tensor, unseen: bool = False) -> None:
        """Account for a write that no version counter shows."""
        for key, cached in list(self._copies.items()):
            source = cached.source()
            if source is not None and tensor_api.share_memory(source, tensor):
                self._copies.pop(key, None)
            elif unseen and tensor_api.share_memory(cached.copy, tensor):
                cached.written_unseen = True

    def write_back(self, source: torch.Tensor, cached: CachedCopy, reason: Reason) -> None:
        # A write that autograd did not see in the copy must stay unseen in the source, which a graph may have saved.
        unseen = tensor_api.known_version(cached.copy) == cached.copy_version
        transfer.overwrite(*((source.data, cached.copy.detach()) if unseen else (source, cached.copy)))
        if unseen or self.unversioned:
            self.note_write(source, unseen)
        if trace.active:
            tracing.record(self, reason._replace(kind="write"), cached.copy, source.device)

    def clear(self) -> None:
        self._copies.clear()
