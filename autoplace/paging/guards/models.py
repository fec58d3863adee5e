"""Moves of whole models, and the script's own clearing of caches after it has deleted one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from autoplace._torch import module_api
from autoplace.paging.guards.patches import Patches
from autoplace.paging.ledger import Ledger
from autoplace.paging.moves import current_move


def install(patches: Patches) -> None:
    patches.guard(nn.Module, module_api.APPLY, _move)
    for backend in (torch.cuda, torch.accelerator):
        patches.guard(backend, "empty_cache", _empty_cache)


def _move(ledger: Ledger, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if current_move.module is not None:
        return original(module, *args, **kwargs)
    with current_move.of(module):
        return original(module, *args, **kwargs)


def _empty_cache(ledger: Ledger, original: Callable[[], None]) -> None:
    """A page that has died is noticed at the next operator, and there may be none for a long time."""
    with ledger.lock:
        ledger.settle()
    original()
