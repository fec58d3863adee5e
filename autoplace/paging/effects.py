"""What an operator changes without declaring it, and must not change twice if it is tried again."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from autoplace.hardware.devices import is_accelerator, random_state, set_random_state
from autoplace.paging.operation import Operation


def save_effects(operation: Operation) -> Callable[[], object] | None:
    """A function that puts the generator and batch norm's statistics back as they are now."""
    device = operation.kwargs.get("device") or (operation.tensors[0].device if operation.tensors else None)
    if device is None or not is_accelerator(device) or operation.ledger.ended_by:
        return None
    if operation.operator.is_random:
        return _save_generator(operation, device)
    if operation.operator.training is not None and not operation.args[operation.operator.training]:
        return None
    statistics = [operation.args[index] for index in operation.operator.statistics if operation.args[index] is not None]
    before = [tensor.clone() for tensor in statistics]

    def undo() -> None:
        for tensor, saved in zip(statistics, before, strict=True):
            tensor.copy_(saved)

    return undo


def _save_generator(operation: Operation, device: torch.device) -> Callable[[], object]:
    given = [value for value in (*operation.args, *operation.kwargs.values()) if isinstance(value, torch.Generator)]
    if given:
        return functools.partial(given[0].set_state, given[0].get_state())
    return functools.partial(set_random_state, device, random_state(device))
