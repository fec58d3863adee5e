"""One eager call's arguments and results on their way between the caller and the module."""

from __future__ import annotations

import collections
import sys
from typing import Any

import torch

from autoplace._torch import checkpoint_api, module_api, tensor_api
from autoplace.errors import PlacementError
from autoplace.hardware.devices import CPU
from autoplace.interop import extensions
from autoplace.runtime.arguments import aliases, linked, links, survivors
from autoplace.runtime.arguments.cached_copy import CachedCopy
from autoplace.runtime.arguments.gradient_hooks import relay_hooks
from autoplace.runtime.arguments.moving import TUPLE, Mover, is_host_metadata, is_host_scalar
from autoplace.runtime.call_state import Call
from autoplace.runtime.diagnostics.tracing import Reason
from autoplace.runtime.modules.state import ModuleState
from autoplace.structure import containers
from autoplace.structure.containers import Items, Kind, leaves

_Moved = tuple[torch.Tensor, CachedCopy, Reason]
_HELD_BY_ENTRY = sys.getrefcount((_entry := (object(),))[0])


class Inputs(Mover):
    """One call's arguments on their way to a module, and the way back for what it writes into them."""

    def __init__(self, call: Call, state: ModuleState, device: torch.device, defer_metadata: bool) -> None:
        super().__init__(state, device)
        self.call, self._defer_metadata = call, defer_metadata
        self._tensors: dict[int, _Moved] = {}
        self._mutable = False
        self._containers: list[tuple[Any, Any, Kind, Items]] = []

    def _move_tensor(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        if (tensor.is_cpu and is_host_scalar(tensor)) or (self._defer_metadata and is_host_metadata(tensor)):
            self.left_behind = True
            return tensor
        if id(tensor) not in self._tensors:
            reason = tuple.__new__(Reason, ("input", self.state, name))  # skips a call of Python code
            cached = self.call.copies.fetch(tensor, self.device, reason)
            self._tensors[id(tensor)] = tensor, cached, reason
            cached.lent += 1
            links.suspend(cached.copy)
            if self._may_hide_writes(name):
                cached.expect_raw_kernel()
        return self._tensors[id(tensor)][1].copy

    def _may_hide_writes(self, name: str) -> bool:
        """Repair sees an address being asked for. It does not see into C++, or into code that it does not watch."""
        state, suspicion = self.state, self.state.trust.may_hide_writes
        if self.call.is_traced or not suspicion.applies_to((name, state.trust.training)):
            return False
        if suspicion.is_proved:
            return True
        return state.runs_own_code and (state.options.repair == "never" or extensions.may_be_in_use())

    def _rebuild(self, value: Any, kind: Kind, items: Items, changes: Items) -> Any:
        if (twin := super()._rebuild(value, kind, items, changes)) is not None:
            self._containers.append((value, twin, kind, items | changes))
            self._mutable |= kind is not TUPLE
        return twin

    def release(self) -> None:
        for _, cached, _ in self._tensors.values():
            cached.lent -= 1
        self._tensors = {}

    def write_back(self, results: Results | None, has_failed: bool = False) -> None:
        """`results` takes the values that were put into a container to the caller's device."""
        is_intact, trust = True, self.state.trust
        for source, cached, reason in self._tensors.values():
            trust.may_hide_writes.note((reason.name, trust.training), cached.find_hidden_write(), has_failed)
            is_intact = is_intact and cached.is_intact(source)
            if cached.copy.__dict__ and type(source) in tensor_api.PLAIN:
                source.__dict__.update(cached.copy.__dict__)
            if cached.node is not None and not cached.copy.requires_grad:  # the module has called `detach_`
                source.detach_()
                cached.node = None
        if not is_intact:
            written = [entry for entry in self._tensors.values() if entry[1].was_written()]
            if _went_apart(list(self._tensors.values()), written):
                raise _parted_aliases(self.state)
            for source, cached, reason in written:
                self.call.copies.write_back(source, cached, reason)
        if self._mutable:
            self._update_containers(results)
        if not self.call.is_traced:
            self._link_to_sources(has_failed)

    def _link_to_sources(self, has_failed: bool) -> None:
        if _is_checkpointed(self.call):
            for source, cached, reason in self._tensors.values():
                survivors.link_if_kept(source, cached.copy, self.state, reason.name, has_failed)
            return
        links.update_all()
        for source, cached, reason in self._tensors.values():
            self.call.survivors.add_argument(source, cached.copy, self.state, reason.name)

    def _update_containers(self, results: Results | None) -> None:
        originals = {id(cached.copy): source for source, cached, _ in self._tensors.values()}
        originals |= {id(rebuilt): given for given, rebuilt, _, _ in self._containers}
        for original, twin, kind, before in (each for each in self._containers if each[2] is not TUPLE):
            after = containers.items_of(twin, kind)
            changed = {key: item for key, item in after.items() if key not in before or before[key] is not item}
            if not changed and list(after) == list(before):
                continue
            for key, item in changed.items():
                if id(item) in originals:
                    changed[key] = originals[id(item)]
                elif results and key not in self.skip_keys:
                    changed[key] = results.move(item, str(key))
            present = containers.items_of(original, kind)  # a callback may have changed it too
            if kind is Kind.LIST and len(present) != len(before):
                raise _parted_aliases(self.state)
            kept = {key: item for key, item in present.items() if key in after or key not in before}
            items = kept | changed
            if kind is Kind.MAPPING:  # the module may have reordered it, as a cache does with `move_to_end`
                items = {key: items[key] for key in after if key in items} | items
            containers.update(original, kind, items)

    def with_originals(self, result: Any) -> Any:
        """What the module returns of its arguments must be the caller's containers, and alias its tensors, again."""
        if self._mutable:
            given = {id(twin): original for original, twin, kind, _ in self._containers if kind is not TUPLE}
            result = Substitutes(self.state, given).move(result, "")
        pairs = {cached.memory: (source, cached.copy) for source, cached, _ in self._tensors.values()}
        tensors = [result] if type(result) is torch.Tensor else containers.tensors_in(result)
        if pairs.keys().isdisjoint(map(tensor_api.memory_of, tensors)):
            return result
        # In a recomputation, two copies can share memory.
        pairs |= {(id(cached.copy),): (source, cached.copy) for source, cached, _ in self._tensors.values()}
        return _Originals(self.state, pairs).move(result, "")


class Substitutes(Mover):
    """Replaces the containers that have these ids, and moves nothing."""

    def __init__(self, state: ModuleState, by_id: dict[int, Any]) -> None:
        super().__init__(state, torch.device("meta"))
        self._done = {key: (None, value) for key, value in by_id.items()}

    def _move_tensor(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        return tensor

    def _looks_into(self, value: object) -> bool:
        return True


class _Originals(Mover):
    def __init__(self, state: ModuleState, pairs: dict[object, tuple[torch.Tensor, torch.Tensor]]) -> None:
        super().__init__(state, torch.device("meta"))
        self._pairs = pairs

    def _move_tensor(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        pair = self._pairs.get((id(tensor_api.view_base(tensor)),)) or self._pairs.get(tensor_api.memory_of(tensor))
        return tensor if pair is None else aliases.same_view(*pair, tensor)


def _went_apart(moved: list[_Moved], written: list[_Moved]) -> bool:
    """Whether a write reached only one of two tensors that are the same memory on one device."""
    if any(tensor_api.version(source) != cached.source_version for source, cached, _ in moved):
        return True
    # On one device, a write to a view takes later gradients past its hooks.
    if any(cached.hooks and tensor_api.view_base(x) is not x for x, cached, _ in written):
        return True
    sharing = collections.defaultdict(list)
    for source, _, _ in moved if written else ():
        sharing[tensor_api.memory_of(source)].append(source)
    pairs = ((source, other) for source, _, _ in written for other in sharing[tensor_api.memory_of(source)])
    return any(other is not source and aliases.overlap(source, other) for source, other in pairs)


class Results(Mover):
    """A call's result on its way to the caller."""

    def __init__(
        self, call: Call, state: ModuleState, device: torch.device, arguments: object, is_outermost: bool
    ) -> None:
        super().__init__(state, device)
        self.call, self._is_outermost = call, is_outermost and not call.is_traced
        # If nothing has computed on the host, a result is there because the model's code put it there.
        self._from_host = call.copies.reached_host or CPU in state.scan.devices or device == state.options.outputs
        self._arguments = arguments
        self._given: set[int] | None = None
        self._whole: Any = None
        self._bases: dict[int, torch.Tensor] | None = None  # by id, for those of its tensors that overlap
        self._rebuilt: list[tuple[Any, Any, Kind, Items]] = []  # innermost first

    def _rebuild(self, value: Any, kind: Kind, items: Items, changes: Items) -> Any:
        if (twin := super()._rebuild(value, kind, items, changes)) is not None:
            self._rebuilt.append((value, twin, kind, changes))
        return twin

    def with_kept_objects(self, moved: Any) -> Any:
        """Put back each mutable container that the model, or anyone else, still holds, so that it keeps its identity.

        The caller must have dropped the result that it gave to `move`: a container that is alive after that is held.
        Its tensors are then replaced in place, but for those that a module or the caller holds too, which stay.
        """
        self._done.clear()
        kept = []
        while self._rebuilt:
            entry = self._rebuilt.pop()  # this frees the last one, and with it its hold on those inside it
            if entry[2] is not TUPLE and sys.getrefcount(entry[0]) > _HELD_BY_ENTRY:
                kept.append(entry)
        if not kept:
            return moved
        substitutes = Substitutes(self.state, {id(twin): original for original, twin, _, _ in kept})
        model: Any = self.state.module()
        staying = set(map(id, (*module_api.attributes_in(model), *leaves(self._arguments))))
        for original, _, kind, changes in kept:
            items = containers.items_of(original, kind)
            free = [key for key in changes if staying.isdisjoint(map(id, containers.tensors_in(items[key])))]
            containers.assign(original, kind, {key: substitutes.move(changes[key], "") for key in free})
        return substitutes.move(moved, "")

    def _move_tensor(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        if tensor.is_cpu and not self._from_host:
            return tensor
        if self._bases is None:
            self._bases = aliases.common_bases(containers.tensors_in(self._whole))
        if (base := self._bases.get(id(tensor), tensor)) is not tensor:
            view = aliases.same_view(self._move_tensor(base, name), base, tensor)
            if view is not tensor:
                return self._with_own_history(tensor, view)
        if self._is_outermost and (earlier := linked.copy_of_weight(tensor, self.device)) is not None:
            return earlier
        copy = self.call.copies.fetch(tensor, self.device, Reason("output", self.state, name)).copy
        is_the_regions = _is_checkpointed(self.call) and tensor_api.view_base(tensor).grad_fn is not None
        if not (is_the_regions or self.call.is_traced):
            self.call.survivors.add_result(tensor, copy, self.state, name)
        return copy

    def _with_own_history(self, tensor: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
        """A view of the caller's base would miss the gradient that other results send to `tensor`.

        What takes its place shares the memory, and torch refuses a write that autograd would have to follow.
        """
        if not aliases.feeds_any(tensor, containers.tensors_in(self._whole)):
            return view
        with torch.enable_grad():
            own: torch.Tensor = aliases.Reuse.apply(tensor, lambda: view.detach()[...])
        relay_hooks(own)
        return own

    def move_result(self, result: Any) -> Any:
        self._whole, self._bases = result, {} if type(result) is torch.Tensor else None
        try:
            return self.move(result, "output")
        finally:
            self._whole = self._bases = None  # or it would look as if the model had kept them

    def _looks_into(self, value: object) -> bool:
        """An object that the caller passed in is state, such as a cache, and keeps its identity."""
        if self._given is None:
            self._given = set(map(id, leaves(self._arguments)))
        return id(value) not in self._given


def _is_checkpointed(call: Call) -> bool:
    """A checkpointed region keeps its copies for itself, and needs them as they were."""
    return bool(call.regions.replaying or (call.regions.open and checkpoint_api.region_mark() is not None))


def _parted_aliases(state: ModuleState) -> PlacementError:
    return PlacementError(
        f"{state.label} got a copy of an argument, and it, the original or another view was written during the "
        "call. The two did not see each other's writes, so results may differ from one device. Name the argument "
        "in skip_keys, or put the module on the argument's device."
    )
