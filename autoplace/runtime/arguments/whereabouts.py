"""Where a tensor's values are, remembered without keeping them alive."""

import weakref

import torch
from torch import Tensor

from autoplace import transfer
from autoplace._torch import storage_api, tensor_api


class Whereabouts:
    def __init__(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self.storage, self._nbytes, self._dtype = weakref.ref(storage), storage.nbytes(), tensor.dtype
        self._geometry = tensor.storage_offset(), tensor.shape, tensor.stride()

    def values(self) -> Tensor | None:
        """A tensor with a version counter of its own. None if the memory has gone."""
        storage = self.storage()
        if storage is None or storage.nbytes() != self._nbytes:
            return None
        return torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage, *self._geometry)


class SavedCopy:
    """A copy that autograd may have saved."""

    def __init__(self, source: Tensor, copy: Tensor) -> None:
        self._source, self._copy = Whereabouts(source), Whereabouts(copy)

    def refresh(self) -> None:
        with transfer.outside_the_model():
            source, copy = self._source.values(), self._copy.values()
            if source is not None and copy is not None:
                copy.copy_(source)


def can_be_linked(source: Tensor, copy: Tensor) -> bool:
    """Whether each can be written from the other's bytes."""
    is_plain = not storage_api.has_own_dispatch(type(source)) and tensor_api.has_memory(source)
    if not is_plain or not tensor_api.has_memory(copy) or source.is_quantized or source.shape != copy.shape:
        return False
    return 0 not in source.stride() and not (source.is_conj() or source.is_neg())
