"""Where a tensor's values are, remembered without keeping them alive."""

import weakref

import torch
from torch import Tensor

from autoplace import transfer
from autoplace._torch import storage_api, tensor_api


class Whereabouts:
    def __init__(self, tensor: Tensor) -> None:
        storage = storage_api.storage_of(tensor)
        self.storage, self._nbytes = weakref.ref(storage), storage.nbytes()
        self._view = _view_of(tensor)

    def is_shown_by(self, tensor: Tensor) -> bool:
        return storage_api.storage_of(tensor) is self.storage() and _view_of(tensor) == self._view

    def values(self) -> Tensor | None:
        """A tensor with a version counter of its own, in which no axis is expanded. None if the memory has gone."""
        storage = self.storage()
        if storage is None or storage.nbytes() != self._nbytes:
            return None
        dtype, offset, shape, steps, is_conj, is_neg = self._view
        distinct = [size if step else min(size, 1) for size, step in zip(shape, steps, strict=True)]
        values = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, distinct, steps)
        return tensor_api.with_lazy_signs(values, is_conj, is_neg)


def _view_of(tensor: Tensor) -> tuple[torch.dtype, int, torch.Size, tuple[int, ...], bool, bool]:
    offset = int(tensor.storage_offset())
    return tensor.dtype, offset, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


class SavedCopy:
    """A copy that autograd may have saved."""

    def __init__(self, source: Tensor, copy: Tensor) -> None:
        self._source, self._copy = Whereabouts(source), Whereabouts(copy)

    def refresh(self) -> None:
        with transfer.outside_the_model():
            source, copy = self._source.values(), self._copy.values()
            if source is not None and copy is not None:
                copy.copy_(source)


def are_dense(source: Tensor, copy: Tensor) -> bool:
    """Whether each can be written from the other's bytes."""
    return storage_api.has_dense_values(source) and storage_api.has_dense_values(copy) and source.shape == copy.shape
