"""Makes `tensor.to("sim")` mean the thread's current device.

torch fills in a missing index from the backend's device guard, and a Python backend's guard always says 0. So a thread
whose current device is another turns on a spare dispatch key, where the index is filled in before torch looks.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from autoplace.testing import _torch_private as private
from autoplace.testing._machine import KIND, machine


def register(library: torch.library.Library, fallbacks: torch.library.Library) -> None:
    fallbacks.fallback(torch.library.fallthrough_kernel, private.SPARE_KEY)
    private.skip_spare_key_in_transforms()
    for name in ("to.device", "to.dtype_layout"):
        library.impl(name, functools.partial(_to, private.operator(name)), private.SPARE_KEY)


def _to(op: private.Operator, /, *args: Any, **kwargs: Any) -> Any:
    with private.below(private.SPARE_KEY):
        return op(*map(_with_index, args), **{name: _with_index(value) for name, value in kwargs.items()})


def _with_index(value: object) -> object:
    return machine.card(value).device if isinstance(value, torch.device) and value.type == KIND else value
