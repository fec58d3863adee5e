"""Copies each tensor once per call, and carries writes back."""

import contextlib

import torch

from autoplace import transfer
from autoplace._torch import checkpoint_api, tensor_api
from autoplace.diagnostics import trace
from autoplace.errors import PlacementError
from autoplace.hardware import links
from autoplace.runtime.arguments.cached_copy import CachedCopy
from autoplace.runtime.arguments.gradient_hooks import relay_hooks
from autoplace.runtime.arguments.whereabouts import SavedCopy, are_dense
from autoplace.runtime.checkpointing.regions import OpenRegions
from autoplace.runtime.diagnostics import tracing
from autoplace.runtime.diagnostics.tracing import Reason

_WRITTEN_AFTER_SAVING = (
    "A tensor is written through .data after a checkpointed region copied it to another device. Backward reads the "
    "copy's earlier values, so gradients may differ from one device. Write to a clone, or without .data."
)
_HOOKED_AFTER_WRITING = (
    "A module on another device wrote to a view of this tensor. A hook or retain_grad here misses that module's share "
    "of the gradient, so it may differ from one device. Give the module a clone."
)
_NOTHING = contextlib.nullcontext()
_Key = tuple[int, torch.device]


class CopyCache:
    def __init__(self, regions: OpenRegions) -> None:
        self._regions = regions
        self._copies: dict[_Key, CachedCopy] = {}
        self._by_memory: dict[object, set[_Key]] = {}  # that of each source and each copy
        self.unversioned: set[torch.device] = set()  # the devices of sources that have no version counter
        self.bypassed: set[object] = set()  # memory that has been reached through `.data`
        # For the memory of a source, each copy that autograd may have saved. None for one that cannot be updated.
        self._in_a_graph: dict[object, list[SavedCopy | None]] = {}
        self._written_through_view: set[object] = set()
        self.requests = 0
        self.reached_host = False

    def fetch(self, source: torch.Tensor, device: torch.device, reason: Reason) -> CachedCopy:
        self.requests += 1
        self.reached_host |= device.type == "cpu"
        cached, handed_over = self._copies.get((id(source), device)), reason.kind in ("input", "output")
        follows = (handed_over or torch.is_grad_enabled()) and not torch.is_inference_mode_enabled()
        if (
            cached is None
            or not (cached.is_intact(source) or (cached.lent and tensor_api.version(source) == cached.source_version))
            or (follows and not cached.lent and source.requires_grad != cached.copy.requires_grad)
            or (follows and source.requires_grad and cached.node is None)
            or (follows and cached.may_lack_history)
        ):
            is_counted = checkpoint_api.may_be_selective()
            with checkpoint_api.unseen_by_selective_checkpoints() if is_counted else _NOTHING:
                cached = self._copy(source, device, reason, follows)
        if reason.state and (torch.is_grad_enabled() or self._regions.open) and not cached.is_in_a_graph:
            cached.is_in_a_graph = True
            can_update = not self._regions.open and are_dense(source, cached.copy)
            saved = SavedCopy(source, cached.copy) if can_update else None
            self._in_a_graph.setdefault(cached.source_memory, []).append(saved)
        if handed_over and type(source) in tensor_api.PLAIN and source.__dict__:
            cached.copy.__dict__ = source.__dict__  # the same attributes, whichever of the two is given one
        for region in self._regions.open:
            region.keep(source, cached.copy)
        return cached

    def _copy(self, source: torch.Tensor, device: torch.device, reason: Reason, follows: bool) -> CachedCopy:
        replaying, copies, key = self._regions.replaying, self._copies, (id(source), device)
        is_wrapper = not tensor_api.has_memory(source)  # a transform's does not say whether it needs gradients
        copy = replaying.reuse(source, device, follows) if replaying else None
        if copy is None:
            links.check_once(source.device, device)
            copy = transfer.stand_in(source, device, follows and (source.requires_grad or is_wrapper))
            if trace.active:
                tracing.record(self, reason, source, device)
        if trace.active:
            tracing.record_gradient(reason, source, copy)
        cached = CachedCopy(source, copy, lambda _: copies.pop(key, None))
        cached.source_memory, cached.memory = tensor_api.memory_of(source), tensor_api.memory_of(copy)
        cached.hooks, cached.may_lack_history = relay_hooks(copy), is_wrapper and not follows
        # A `repair()` block may last for hours, and span writes that cannot be seen.
        if reason.state and (cached.source_version is not None or reason.state.options.repair != "never"):
            copies[key] = cached
            for memory in (cached.source_memory, cached.memory):
                self._by_memory.setdefault(memory, set()).add(key)
            if cached.source_version is None:
                self.unversioned.add(source.device)
        return cached

    def lent_as(self, copy: torch.Tensor) -> CachedCopy | None:
        """The entry of this very copy, if a running module got it as an argument and has given it no other history."""
        entries = filter(None, map(self._copies.get, self._by_memory.get(tensor_api.memory_of(copy), ())))
        return next((x for x in entries if x.copy is copy and x.lent and copy.grad_fn is x.node), None)

    def forget_unversioned(self, device: torch.device | None) -> None:
        """Code that is not watched is about to run on `device`, and may write to inference tensors there."""
        for key, cached in list(self._copies.items()):
            source = cached.source()
            if cached.source_version is None and source is not None and device in (None, source.device):
                self._copies.pop(key, None)
        self.unversioned -= {device} if device else set(self.unversioned)

    def note_bypass(self, tensor: torch.Tensor) -> None:
        self.bypassed.add(tensor_api.memory_of(tensor))

    def note_address(self, tensor: torch.Tensor) -> None:
        """A raw kernel may be about to get the tensor. A recomputation must not make the host wait."""
        memory = tensor_api.memory_of(tensor)
        for cached in filter(None, map(self._copies.get, self._by_memory.get(memory, ()))):
            if cached.memory == memory and cached.lent and not self._regions.replaying:
                cached.expect_raw_kernel()

    def note_hook(self, tensor: torch.Tensor) -> None:
        if tensor_api.memory_of(tensor) in self._written_through_view:
            raise PlacementError(_HOOKED_AFTER_WRITING)

    def note_write(self, tensor: torch.Tensor, unseen: bool = False) -> None:
        """Account for a write that a version counter may not show."""
        memory = tensor_api.memory_of(tensor)
        if memory in self.bypassed and memory in self._in_a_graph:
            self._update_saved_copies(memory)
        for key in list(self._by_memory.get(memory, ())):
            cached = self._copies.get(key)
            source = None if cached is None else cached.source()
            if cached is not None and cached.memory == memory:
                cached.written_unseen |= unseen or memory in self.bypassed
                continue
            self._by_memory[memory].discard(key)
            if source is not None and tensor_api.memory_of(source) == memory:
                self._copies.pop(key, None)

    def _update_saved_copies(self, memory: object) -> None:
        """On one device, backward would read the new values of a tensor that was written through `.data`."""
        for saved in self._in_a_graph[memory]:
            if saved is None:
                raise PlacementError(_WRITTEN_AFTER_SAVING)
            saved.refresh()

    def write_back(self, source: torch.Tensor, cached: CachedCopy, reason: Reason) -> None:
        # A write that autograd did not see in the copy must stay unseen in the source, which a graph may have saved.
        unseen = tensor_api.version(cached.copy) == cached.copy_version
        tracked = cached.copy.grad_fn is not cached.node
        if unseen and (source.shape, source.dtype) != (cached.copy.shape, cached.copy.dtype):  # by `x.data = other`
            source.data = transfer.send(cached.copy.detach(), source.device)
        else:
            transfer.overwrite(source.data if unseen else source, cached.copy, tracked)
        if tracked and tensor_api.view_base(source) is source:
            relay_hooks(source)  # it is now a copy of its copy
        elif tracked:
            self._written_through_view.add(cached.source_memory)
        if cached.memory in self.bypassed:
            self.note_bypass(source)
        if unseen or self.unversioned or self.bypassed:
            self.note_write(source, unseen)
        if trace.active:
            tracing.record(self, reason._replace(kind="write"), cached.copy, source.device)

    def clear(self) -> None:
        self._copies.clear()
        self._by_memory.clear()
