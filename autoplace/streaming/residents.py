"""A streamed weight stays on the device while the program keeps a tensor in the memory that it had there.

Its memory on the host is kept too, since a state dict may show that, and the two are brought in line around each call.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from autoplace import transfer
from autoplace._torch import autograd_api, module_api, storage_api, tensor_api
from autoplace.errors import PlacementError
from autoplace.streaming.twins import Lent
from autoplace.structure.holders import Search
from autoplace.transfer.fingerprints import fingerprint, has_changed
from autoplace.transfer.uploads import Uploader


class Residents:
    """Those of one block."""

    def __init__(self, uploader: Uploader, path: str) -> None:
        self._uploader, self._path = uploader, path
        self._weights: list[_Resident] = []
        self._unheld_tensors: dict[object, set[int]] = {}  # see `Search.holders`

    def __len__(self) -> int:
        return len(self._weights)

    def __contains__(self, weight: Tensor) -> bool:
        return any(weight is each.weight for each in self._weights)

    def after_call(self, block: nn.Module | None, lent: list[Lent]) -> None:
        """Nothing of ours may hold the twins any more."""
        self.bring_in_line()
        shared = [each for each in lent if storage_api.tensors_on(storage_api.storage_of(each.copy)) > 1]
        if shared and block is not None:
            self._weights += [_Resident(*each, self._path) for each in self._aliased(block, shared)]

    def send_back_unwanted(self, is_about_to_run: bool) -> None:
        if is_about_to_run or not all(each.is_wanted() for each in self._weights):
            self.bring_in_line()
            for resident in [each for each in self._weights if not each.is_wanted()]:
                resident.go_back()
                self._weights.remove(resident)

    def bring_in_line(self) -> None:
        if self._weights:
            self._uploader.finish()
            self._weights = [each for each in self._weights if each.bring_in_line()]

    def _aliased(self, block: nn.Module, shared: list[Lent]) -> list[Lent]:
        """A traceback and the compiler hold tensors for a while too, so beside them only the block is searched."""
        is_calm = sys.exception() is None and not any(map(module_api.is_compiled, block.modules()))
        search = Search(block, looks_everywhere=is_calm and autograd_api.backward_pass() == -1)
        aliased = []
        for weight in shared:
            kind = id(weight.host), torch.is_grad_enabled(), search.looks_everywhere
            explained = self._unheld_tensors.setdefault(kind, set())
            if len(search.holders(storage_api.storage_of(weight.copy), [weakref.ref(weight.copy)], explained)) > 1:
                aliased.append(weight)
        return aliased


class _Resident:
    def __init__(self, weight: Tensor, copy: Tensor, twin: weakref.ref[Tensor], path: str) -> None:
        self.weight, self._twin, self._path = weight, twin, path
        with transfer.outside_the_model():
            self._on_host, weight.data = weight.data, copy.data
        self._key, self._view = storage_api.key_of(weight), _view_of(weight)
        self._remember()

    def _remember(self) -> None:
        self._seen_on_host, self._seen_on_device = fingerprint(self._on_host), fingerprint(self._on_device())

    def _on_device(self) -> Tensor:
        """As the weight showed it at first. To hold this would count as one more alias."""
        dtype, geometry = self._view
        return storage_api.start_of(storage_api.storage_of(self.weight), dtype).as_strided(*geometry)

    def is_wanted(self) -> bool:
        """One that is trained now is, since its optimizer's state is on the device."""
        has_aliases = storage_api.tensors_on(storage_api.storage_of(self.weight)) > 1
        return has_aliases or self.weight.requires_grad or tensor_api.is_in_use(self.weight)

    def bring_in_line(self) -> bool:
        """No upload may be reading the host's memory. False if the weight has been given other data, and so stays."""
        with transfer.outside_the_model():
            if (twin := self._twin()) is not None and storage_api.key_of(twin) != self._key:
                self.weight.data = twin.data
            if storage_api.key_of(self.weight) != self._key:
                return False
            on_host, on_device = self._on_host, self._on_device()
            written = has_changed(on_host, self._seen_on_host), has_changed(on_device, self._seen_on_device)
            if all(written) and not torch.equal(on_host, on_device.cpu()):
                raise PlacementError(
                    f"{self._path} has kept a tensor in a streamed weight's memory. That and an older view of the "
                    "weight, such as a state dict's, have both been written. Do not stream this module."
                )
            if any(written):
                target, source = (on_device, on_host) if written[0] else (on_host, on_device)
                with torch.inference_mode(target.is_inference()):
                    target.copy_(source)
                self._remember()
        return _view_of(self.weight) == self._view

    def go_back(self) -> None:
        with transfer.outside_the_model():
            self.weight.data = self._on_host


def _view_of(tensor: Tensor) -> tuple[torch.dtype, tuple[Any, ...]]:
    return tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset())
