"""A tensor's copy on another device, and whether either has been written since."""

import weakref
from collections.abc import Callable

import torch

from autoplace._torch import tensor_api


class CachedCopy:
    __slots__ = ("copy", "copy_version", "lent", "node", "source", "source_version", "written_unseen")

    def __init__(self, source: torch.Tensor, copy: torch.Tensor, forget: Callable[[object], object] | None) -> None:
        self.source = weakref.ref(source, forget)
        self.copy, self.lent = copy, 0  # to so many running modules, which may have written to it
        self.agree(source)

    def agree(self, source: torch.Tensor) -> None:
        """The two hold the same values now."""
        self.source_version, self.copy_version = tensor_api.version(source), tensor_api.known_version(self.copy)
        self.node, self.written_unseen = self.copy.grad_fn, False

    def was_written(self) -> bool:
        return self.written_unseen or tensor_api.known_version(self.copy) != self.copy_version

    def holds_value_of(self, source: torch.Tensor) -> bool:
        return tensor_api.version(source) == self.source_version and (self.lent > 0 or not self.was_written())
