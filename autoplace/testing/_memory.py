"""Device memory: a block of host bytes that is seen either as a device tensor or as a host tensor."""

from __future__ import annotations

from typing import Any

import torch

from autoplace.testing import _torch_private as private
from autoplace.testing._machine import HOST, KIND, Card, machine
from autoplace.testing._races import BLOCK


class Block:
    """Host bytes, charged to a device for as long as they live."""

    __slots__ = ("card", "host", "nbytes", "stream")

    def __init__(self, host: torch.UntypedStorage, card: Card) -> None:
        self.host, self.card, self.nbytes = host, card, 0
        self.stream = machine.stream_of(card.index)
        self.settle()
        if timeline := machine.timeline:
            timeline.checker.allocate(self, self.nbytes, self.stream, timeline.moment(self.stream))

    def settle(self) -> None:
        nbytes = self.host.nbytes()
        self.card.charge(nbytes - self.nbytes)
        self.nbytes = nbytes

    def new_storage(self) -> torch.UntypedStorage:
        storage = private.storage_at(self.host.data_ptr(), self.card.device, self.nbytes)
        setattr(storage, BLOCK, self)
        return storage

    def __del__(self) -> None:
        self.card.charge(-self.nbytes)
        if machine and machine.timeline:  # the interpreter may be shutting down
            machine.timeline.checker.free(self, self.stream)


def host_bytes(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    block: Block | None = getattr(storage, BLOCK, None)
    # A slice of a storage, or one that came through DLPack, has no block of its own.
    return private.storage_at(storage.data_ptr(), HOST, storage.nbytes()) if block is None else block.host


def host_view(tensor: torch.Tensor) -> torch.Tensor:
    """A host tensor on the same bytes."""
    view = torch.empty(0, dtype=tensor.dtype, device=HOST)
    view.set_(host_bytes(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride())
    private.copy_lazy_signs(tensor, view)
    return view


def adopt(host: torch.Tensor, card: Card, storage: torch.UntypedStorage | None = None) -> torch.Tensor:
    """A device tensor that takes over a host tensor's bytes. Pass `storage` if the device holds them already."""
    if host.layout != torch.strided or host.is_nested or host.is_quantized:
        raise NotImplementedError("Simulated devices hold only dense tensors, not sparse, nested or quantized ones.")
    if storage is None:
        storage = Block(host.untyped_storage(), card).new_storage()
    tensor = private.point(private.blank_tensor(card.index, host.dtype), storage, host)
    private.copy_lazy_signs(host, tensor)
    return tensor


def follow_resize(tensor: torch.Tensor, view: torch.Tensor) -> None:
    """Bring a device tensor up to date after a kernel that may have resized its host view."""
    storage = tensor.untyped_storage()
    if view.untyped_storage().nbytes() != storage.nbytes():
        private.point(tensor, _follow_bytes(storage), view)
    elif view.shape != tensor.shape or view.stride() != tensor.stride():
        private.point(tensor, storage, view)


def _follow_bytes(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    block: Block = getattr(storage, BLOCK)
    try:
        block.settle()
    except torch.OutOfMemoryError:
        block.host.resize_(block.nbytes)
        raise
    finally:
        moved = block.new_storage()
        swapped = private.swap_bytes(storage, moved)  # in place, so that every view follows
    return storage if swapped else moved


def support_bare_storages() -> None:
    """`torch.load` and `copy.deepcopy` allocate storages without a tensor."""
    host_new: Any = torch.UntypedStorage.__new__
    host_resize = torch.UntypedStorage.resize_

    def new(cls: type[torch.UntypedStorage], *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if device is None or torch.device(device).type != KIND:
            return host_new(cls, *args, **kwargs)
        return Block(host_new(cls, *args), machine.card(device)).new_storage()

    def resize_(storage: torch.UntypedStorage, size: int) -> Any:
        if not hasattr(storage, BLOCK):
            return host_resize(storage, size)
        host_resize(host_bytes(storage), size)
        return _follow_bytes(storage)

    private.replace_storage_methods({"__new__": staticmethod(new), "resize_": resize_})
