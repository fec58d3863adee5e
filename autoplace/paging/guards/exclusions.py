"""What cannot run beside paging, because it uses addresses where no guard sees them.

A script that needs no paging must still run. So the first such call brings everything back and ends paging for the
process, and is refused only if that does not fit.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import comm

from autoplace._torch import inductor_api
from autoplace.paging import access
from autoplace.paging.guards.patches import Patches
from autoplace.paging.ledger import Ledger


def install(patches: Patches) -> None:
    patches.guard(nn.DataParallel, "forward", _replicate)
    for name in ("broadcast", "broadcast_coalesced", "reduce_add"):  # these call NCCL directly
        patches.guard(comm, name, functools.partial(_without_paging, "DataParallel"))
    patches.guard(torch.cuda.CUDAGraph, "capture_begin", functools.partial(_without_paging, "A CUDA graph"))
    patches.guard(
        getattr(torch.accelerator, "Graph", None), "capture_begin", functools.partial(_without_paging, "A graph")
    )
    patches.enter_context(inductor_api.without_script_fusion())  # its fused kernels are no operators


def _replicate(ledger: Ledger, original: Callable[..., Any], model: Any, /, *args: Any, **kw: Any) -> Any:
    if len(model.device_ids) > 1:
        return _without_paging("DataParallel", ledger, original, model, *args, **kw)
    return original(model, *args, **kw)


def _without_paging(feature: str, ledger: Ledger, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    access.end_paging(ledger, feature)
    return original(*args, **kwargs)
