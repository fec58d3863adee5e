"""A streamed weight stays on the device while the program keeps a tensor in the memory that it had there.

Its memory on the host is kept too, since a state dict may show that, and the two are brought in line around each call.
"""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

from autoplace import transfer
from autoplace._torch import storage_api, tensor_api
from autoplace.errors import PlacementError
from autoplace.transfer.fingerprints import fingerprint, has_changed


class ResidentWeight:
    def __init__(self, weight: Tensor, copy: Tensor, twin: weakref.ref[Tensor], path: str) -> None:
        self.weight, self._twin, self._path = weight, twin, path
        with transfer.outside_the_model():
            self._on_host, weight.data = weight.data, copy.data
        self._key = storage_api.key_of(weight)
        self._remember()

    def _remember(self) -> None:
        self._seen_on_host, self._seen_on_device = fingerprint(self._on_host), fingerprint(self.weight)

    def is_wanted(self) -> bool:
        return storage_api.tensors_on(storage_api.storage_of(self.weight)) > 1 or tensor_api.is_in_use(self.weight)

    def bring_in_line(self) -> bool:
        """No upload may be reading the host's memory. False if the weight has been given other memory."""
        with transfer.outside_the_model():
            if (twin := self._twin()) is not None and storage_api.key_of(twin) != self._key:
                self.weight.data = twin.data
            if storage_api.key_of(self.weight) != self._key:
                return False
            on_host, on_device = self._on_host, self.weight.data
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
        return True

    def go_back(self) -> None:
        with transfer.outside_the_model():
            self.weight.data = self._on_host
