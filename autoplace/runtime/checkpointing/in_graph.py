"""Makes a compiled graph replay the random numbers of the device that drew them.

torch saves and restores the current device's state, whichever device the operator runs on. So in a model that is split
and compiled whole, a checkpointed block would draw a new dropout mask when it is recomputed.
"""

import functools
from collections.abc import Callable
from typing import Any

from autoplace._torch import graph_random_api
from autoplace.hardware.devices import DeviceSwitch, is_accelerator
from autoplace.structure.containers import tensors_in


@functools.cache
def install() -> None:
    """It stays, since a graph may outlive its model. An operator on the current device runs as before."""
    graph_random_api.wrap_kernels(_on_the_operators_device)


def _on_the_operators_device(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        devices = [kwargs.get("device"), *(tensor.device for tensor in tensors_in(args))]
        switch = DeviceSwitch()
        try:
            switch.to(next((x for x in devices if x and x.index is not None and is_accelerator(x)), None))
            return kernel(*args, **kwargs)
        finally:
            switch.back()

    return run
