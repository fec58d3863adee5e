"""The two operators through which a compiled graph saves and replays random state, for its checkpointed regions."""

from collections.abc import Callable
from typing import Any

import torch

from autoplace._torch.support import find

_KEY = torch._C.DispatchKey.BackendSelect
_OPERATORS = [find(f"torch._prims.rng_prims:{name}", None) for name in ("run_and_save_rng_state", "run_with_rng_state")]


def wrap_kernels(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """A kernel gets the random operator and its arguments. The one that replays gets the state before those."""
    for operator in filter(None, _OPERATORS):
        operator.py_kernels[_KEY] = wrap(operator.py_kernels[_KEY])
        operator._dispatch_cache.clear()
