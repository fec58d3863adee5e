"""Scripts that replicate their model."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from autoplace._torch import replica_api
from autoplace.auto import model as auto_model
from autoplace.interop.hf_device_map import REPLICATES_OVER_ALL_DEVICES


def on_distribute(original: Callable[..., None]) -> Callable[..., None]:
    """DistributedDataParallel refuses host weights beside device ones, unless the outermost module lists them."""

    @functools.wraps(original)
    def __init__(self: nn.Module, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        for part in list(module.modules()):
            if auto_model.is_placed(part) and (me := auto_model.owner_of(part)):
                me.replicated, me.devices = True, me.devices[:1]
                me.arrive()  # what is trained goes to the device now, and stays
        if any(weight.is_cpu for weight in module.parameters()) and not all(x.is_cpu for x in module.parameters()):
            waiting = [name for name, x in module.named_parameters() if x.is_cpu and not x.requires_grad]
            replica_api.ignore(module, waiting)
        original(self, module, *args, **kwargs)

    return __init__


def on_device_count(original: Callable[[], int]) -> Callable[[], int]:
    """The script was written for one device, and a library that saw two would double its batches for DataParallel."""

    @functools.wraps(original)
    def device_count() -> int:
        count = original()
        return min(count, 1) if sys._getframe(1).f_globals.get("__name__") in REPLICATES_OVER_ALL_DEVICES else count

    return device_count
