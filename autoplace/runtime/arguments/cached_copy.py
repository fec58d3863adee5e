"""A tensor's copy on another device, and whether either has been written since."""

import weakref
from collections.abc import Callable, Sized

import torch

from autoplace._torch import storage_api, tensor_api
from autoplace.transfer.fingerprints import fingerprint, has_changed


class CachedCopy:
    __slots__ = (
        *("_version", "copy", "copy_version", "hooks", "is_in_a_graph", "lent", "may_lack_history", "memory", "node"),
        *("source", "source_memory", "source_version", "written_unseen"),
        "fingerprint",
    )

    def __init__(self, source: torch.Tensor, copy: torch.Tensor, forget: Callable[[object], object] | None) -> None:
        self.source, self.copy, self.node = weakref.ref(source, forget), copy, copy.grad_fn
        self._version = tensor_api.version_reader(source, copy)
        self.source_version, self.copy_version = self._version(source), self._version(copy)
        self.written_unseen = self.may_lack_history = self.is_in_a_graph = False
        self.lent = 0  # to so many running modules, which may have written to it
        self.memory: object = None
        self.source_memory: object = None
        self.hooks: Sized = ()
        self.fingerprint: torch.Tensor | None = None  # from before a raw kernel may have run

    def relink(self) -> None:
        """Accept the copy's present node and version, which have changed though its values have not."""
        self.node, self.copy_version = self.copy.grad_fn, self._version(self.copy)

    def was_written(self) -> bool:
        return self.written_unseen or self._version(self.copy) != self.copy_version

    def expect_raw_kernel(self) -> None:
        if self.fingerprint is None and storage_api.has_dense_values(self.copy) and not tensor_api.is_in_a_transform():
            self.fingerprint = fingerprint(self.copy)

    def find_hidden_write(self) -> bool:
        earlier, self.fingerprint = self.fingerprint, None
        is_hidden = earlier is not None and not self.was_written() and has_changed(self.copy, earlier)
        self.written_unseen |= is_hidden
        return is_hidden

    def is_intact(self, source: torch.Tensor) -> bool:
        versions = self._version(source), self._version(self.copy)
        return versions == (self.source_version, self.copy_version) and not self.written_unseen
