"""A copy and its source, and how a write to either reaches the other."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from autoplace import transfer
from autoplace._torch import autograd_api, storage_api, tensor_api
from autoplace.errors import PlacementError
from autoplace.runtime.arguments.whereabouts import Whereabouts


class End:
    """One of the two. It tells whether its values have been written, and whether autograd has followed that.

    A dense tensor is followed by its memory, which its views share. A sparse or quantised one is followed as an object.
    """

    def __init__(self, tensor: Tensor, is_dense: bool) -> None:
        self.tensor: Callable[[], Tensor | None] = weakref.ref(tensor)
        self.place = Whereabouts(tensor) if is_dense else None
        self.memory: Callable[[], object] = self.tensor if self.place is None else self.place.storage
        self._counter = tensor_api.counter_of(tensor) if is_dense else None
        self.accept()

    def accept(self) -> None:
        self._version, self._history = self._present_version(), self._latest_node()

    def was_written(self) -> bool:
        return self._present_version() != self._version

    def has_new_history(self) -> bool:
        return self._latest_node() > self._history

    def has_left_its_place(self) -> bool:
        """As by `x.data = other`, or `set_`."""
        tensor = self.tensor()
        return tensor is not None and self.place is not None and not self.place.is_shown_by(tensor)

    def forget_tensor(self) -> None:
        """Follow only the memory from now on."""
        if self.place is not None:
            self.tensor = lambda: None

    def values(self) -> Tensor | None:
        return self.tensor() if self.place is None else self.place.values()

    def take_values_of(self, other: End) -> None:
        target, written = self.tensor(), other.tensor()
        if target is not None and written is not None and other.has_new_history():
            with torch.inference_mode(False):
                transfer.overwrite(target, written, tracked=True)
        elif (own := self.values()) is not None and (theirs := other.values()) is not None:
            own.copy_(theirs if self.place else transfer.send(theirs, own.device))
            # A graph that has saved the tensor must notice, but only as it would have.
            if self._counter is not None and other.was_written():
                torch.autograd.graph.increment_version(self._counter)

    def _present_version(self) -> int | None:
        counter = self.tensor() if self._counter is None else self._counter
        return None if counter is None else tensor_api.version(counter)

    def _latest_node(self) -> int:
        tensor = self.tensor()
        is_tracked = tensor is not None and tensor.requires_grad and not tensor_api.is_untracked_view(tensor)
        return autograd_api.number_of(tensor.grad_fn if tensor is not None and is_tracked else None)


class Link:
    """Call its methods with subclasses ignored. It keeps no memory alive until it updates itself."""

    def __init__(self, source: Tensor, copy: Tensor, label: str, is_dense: bool, key: int) -> None:
        self.source, self.copy, self.label, self.key = End(source, is_dense), End(copy, is_dense), label, key
        self.updates_itself = False
        self.needed_gradients = copy.requires_grad  # as the source did when the copy last followed it
        self.is_exposed = False  # NumPy or another library may write the copy at any time
        self.on_death: object = None  # a weak reference to the copy's memory
        self._last_seen: Tensor | None = None
        self._source_memory: torch.UntypedStorage | None = None

    def start_updating_itself(self) -> None:
        """From now on, find the writes that raise no version too, as a fused optimizer's and batch norm's.

        The source's memory is held, since its last write must arrive even if nothing else holds it by then.
        """
        self.updates_itself = True
        if self.source.place is not None:
            self._source_memory = self.source.place.storage()
            self._remember_values()

    def holds_source_alone(self) -> bool:
        return self._source_memory is not None and not storage_api.tensors_on(self._source_memory)

    def _remember_values(self) -> None:
        with transfer.outside_the_model():
            values = self.copy.values()
            self._last_seen = None if values is None else values.clone()

    def update(self, looks_at_source: bool) -> None:
        seen = self._last_seen
        written = [end for end in (self.source, self.copy) if end.was_written()]
        if not written and seen is None:
            return
        with transfer.outside_the_model():
            if seen is not None:
                ends = (self.source, self.copy) if looks_at_source else (self.copy,)
                written += [end for end in ends if end not in written and not _are_alike(end.values(), seen)]
            if written:
                self._carry(written)

    def part_from_tensors(self) -> tuple[Tensor, Tensor] | None:
        """If one of the two objects has other memory now, give the other a copy of that, and return both.

        This link goes on for the views of their old memory.
        """
        moved = [end for end in (self.source, self.copy) if end.has_left_its_place()]
        if not moved:
            return None
        is_held = tensor_api.is_held(self.copy.tensor)
        source, copy = self.source.tensor(), self.copy.tensor()
        self.source.forget_tensor()
        self.copy.forget_tensor()
        if source is None or copy is None or not is_held or source.is_meta or copy.is_meta:
            return None
        if len(moved) > 1:
            raise self._both_written()
        leader, follower = (source, copy) if moved[0] is self.source else (copy, source)
        with transfer.outside_the_model():
            follower.data = transfer.stand_in(leader.detach(), follower.device, tracked=False).clone()
        return source, copy

    def _carry(self, written: list[End]) -> None:
        try:
            if len(written) == 1:
                (self.copy if written[0] is self.source else self.source).take_values_of(written[0])
            elif self.copy.place is None or not _are_alike(self.source.values(), self.copy.values()):
                raise self._both_written()
        finally:
            self.source.accept()
            self.copy.accept()
            if self._last_seen is not None:
                self._remember_values()

    def _both_written(self) -> PlacementError:
        return PlacementError(
            f"{self.label} has kept its copy of a tensor from another device, and both have been written since. On one "
            "device they are one tensor. Name the argument in skip_keys, or give the module a clone."
        )


def _are_alike(left: Tensor | None, right: Tensor | None) -> bool:
    """Bit for bit. A tensor whose memory has gone differs from nothing."""
    if left is None or right is None:
        return True
    pair = torch.broadcast_tensors(left.to(right.device), right)
    return torch.equal(*(x.resolve_conj().resolve_neg().reshape(-1).contiguous().view(torch.uint8) for x in pair))
