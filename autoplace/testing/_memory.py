"""Device memory: a block of host bytes that is seen either as a device tensor or as a host tensor."""

from __future__ import annotations

from typing import Any

import torch

from autoplace.testing import _torch_private as private
from autoplace.testing._caching_allocator import Allocation
from autoplace.testing._machine import HOST, KIND, Card, machine
from autoplace.testing._races import BLOCK


class Block:
    """Host bytes, charged to a device for as long as they live."""

    __slots__ = ("allocation", "card", "host", "is_complete", "nbytes", "stream")

    def __init__(self, host: torch.UntypedStorage, card: Card) -> None:
        self.host, self.card, self.nbytes = host, card, 0
        self.allocation: Allocation | None = None
        self.stream = machine.stream_of(card.index)
        self.is_complete = True  # False while a kernel's result has no tensor yet; on a GPU no thread could see it
        self.settle()

    def settle(self) -> None:
        """Charge the device for the host bytes as they now are. A new size is a new allocation, as on a GPU."""
        nbytes = private.size_of(self.host)
        allocation = self.card.allocate(nbytes, replacing=self.nbytes)
        self._release()
        self.nbytes, self.allocation, self.stream = nbytes, allocation, machine.stream_of(self.card.index)
        if machine.timeline and nbytes:
            machine.timeline.checker.allocate(self, nbytes, self.stream, machine.timeline.moment(self.stream))

    def new_storage(self) -> torch.UntypedStorage:
        storage = private.storage_at(private.address_of(self.host), self.card.device, self.nbytes)
        setattr(storage, BLOCK, self)
        return storage

    def _release(self) -> None:
        self.card.free(self.nbytes, self.allocation)
        if machine and machine.timeline:  # the interpreter may be shutting down
            machine.timeline.checker.free(self, self.stream)

    __del__ = _release


def host_bytes(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    block: Block | None = getattr(storage, BLOCK, None)
    address = private.address_of(storage)
    if block is not None and address == private.address_of(block.host):
        return block.host
    # A slice of a storage, one that came through DLPack, or one that was pointed at host memory.
    return private.storage_at(address, HOST, private.size_of(storage))


def host_view(tensor: torch.Tensor) -> torch.Tensor:
    """A host tensor on the same bytes."""
    storage = tensor.untyped_storage()
    if not (private.size_of(storage) and private.address_of(storage)) and tensor.numel():
        raise RuntimeError(f"{tensor.device}: an illegal memory access was encountered. A storage had been freed.")
    view = torch.empty(0, dtype=tensor.dtype, device=HOST)
    view.set_(host_bytes(storage), tensor.storage_offset(), tensor.shape, tensor.stride())
    private.copy_lazy_signs(tensor, view)
    return view


def adopt(host: torch.Tensor, card: Card, storage: torch.UntypedStorage | None = None) -> torch.Tensor:
    """A device tensor that takes over a host tensor's bytes. Pass `storage` if the device holds them already."""
    if host.layout != torch.strided or host.is_nested or host.is_quantized:
        raise NotImplementedError("Simulated devices hold only dense tensors, not sparse, nested or quantized ones.")
    if storage is None:
        block = Block(host.untyped_storage(), card)
        block.is_complete = False
        storage = block.new_storage()
    tensor = private.point(private.blank_tensor(card.index, host.dtype), storage, host)
    if hasattr(storage, BLOCK):
        getattr(storage, BLOCK).is_complete = True
    private.copy_lazy_signs(host, tensor)
    return tensor


def follow_resize(tensor: torch.Tensor, view: torch.Tensor) -> None:
    """Bring a device tensor up to date after a kernel that may have resized its host view."""
    storage = tensor.untyped_storage()
    has_grown = private.size_of(view.untyped_storage()) != private.size_of(storage)
    if has_grown:
        _follow_bytes(storage)
    if has_grown or view.shape != tensor.shape or view.stride() != tensor.stride():
        private.point(tensor, storage, view)


def _follow_bytes(storage: torch.UntypedStorage) -> None:
    block: Block = getattr(storage, BLOCK)
    try:
        block.settle()
    except torch.OutOfMemoryError:
        torch.UntypedStorage.resize_(block.host, block.nbytes)
        raise
    finally:
        private.rebind(storage, private.address_of(block.host), block.nbytes)


def support_bare_storages() -> None:
    """`torch.load` and `copy.deepcopy` allocate storages without a tensor."""
    host_new: Any = torch.UntypedStorage.__new__
    host_resize, host_resizable = torch.UntypedStorage.resize_, torch.UntypedStorage.resizable

    def new(cls: type[torch.UntypedStorage], *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if device is None or torch.device(device).type != KIND:
            return host_new(cls, *args, **kwargs)
        return Block(host_new(cls, *args), machine.card(device)).new_storage()

    def resize_(storage: torch.UntypedStorage, size: int) -> Any:
        if not hasattr(storage, BLOCK):
            return host_resize(storage, size)
        host_resize(host_bytes(storage), size)
        _follow_bytes(storage)
        return storage

    def resizable(storage: torch.UntypedStorage) -> bool:
        block: Block | None = getattr(storage, BLOCK, None)
        return host_resizable(storage) if block is None else block.is_complete

    private.replace_storage_methods({"__new__": staticmethod(new), "resize_": resize_, "resizable": resizable})
