"""Registers the simulated devices with torch, once for the life of the process."""

from __future__ import annotations

import threading

import torch

from autoplace.errors import PlacementError
from autoplace.testing import _autocast, _collectives, _current_device, _device_module, _generators, _memory, _operators
from autoplace.testing import _torch_private as private
from autoplace.testing._machine import KIND

_libraries: list[torch.library.Library] = []  # torch drops a library's kernels when the library is collected
_registering = threading.Lock()


def register() -> None:
    with _registering:
        if _libraries:
            return
        if taken := private.backend_name():
            raise PlacementError(
                f"torch has room for one out-of-tree backend, and {taken!r} has taken it. "
                "Call simulate() in a process that does not load that backend. "
                "If torch loads it by itself, set TORCH_DEVICE_BACKEND_AUTOLOAD=0."
            )
        library, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
        private.register_backend(KIND, _device_module)
        private.serve_torch_accelerator(_device_module)
        private.run_backward_on_calling_thread()
        private.replay_draws_in_compiled_graphs(KIND, _device_module)
        _memory.support_bare_storages()
        _generators.support_generators()
        for part in (_operators, _autocast, _current_device):
            part.register(library, fallbacks)
        distributed = torch.library.Library("c10d", "IMPL")
        _collectives.register(distributed)
        _libraries.extend((library, fallbacks, distributed))
