"""Whether a device can use pinned host memory as if it were its own.

If it can, a page that is out is pointed at its copy. A wrong guess would kill the CUDA context, so the systems that
are known to lack it are ruled out before the device is tried.
"""

import functools

import torch

from autoplace._torch import operator_api, storage_api
from autoplace.hardware.devices import has_windows_driver
from autoplace.transfer import pinned

_PROBE = 256


def works(device: torch.device) -> bool:
    return storage_api.CAN_MIRROR and not has_windows_driver() and _proves(device)


@functools.cache
def _proves(device: torch.device) -> bool:
    with operator_api.unobserved():
        host = pinned.buffer(_PROBE)
        if host is None or device.type == "xpu":
            return False
        host.fill_(3)
        try:
            shell = storage_api.shell_at(host.data_ptr(), device, _PROBE)
            seen = torch.empty(0, dtype=torch.uint8, device=device).set_(shell)
            seen.add_(4)
            return seen.tolist() == host.tolist() == [7] * _PROBE
        except RuntimeError:
            return False
