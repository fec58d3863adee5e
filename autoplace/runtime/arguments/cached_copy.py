"""A tensor's copy on another device, and whether either has been written since."""

import weakref
from collections.abc import Callable

import torch

from autoplace._torch import tensor_api


class CachedCopy:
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
