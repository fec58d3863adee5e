"""Operator repair: brings tensors together where they meet outside a submodule call."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from autoplace._torch import checkpoint_api, proofs
from autoplace.components import suspension
from autoplace.runtime.call_state import OUTSIDE, Call, Scope, thread
from autoplace.runtime.checkpointing import recompute
from autoplace.runtime.diagnostics import trace, tracing
from autoplace.runtime.repair import custom_functions
from autoplace.runtime.repair.execute import Operation
from autoplace.runtime.repair.rules import rule_for

_MIXED = object()


class _RepairMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if kwargs is None:
            kwargs = {}
        if is_compiling():
            return func(*args, **kwargs)
        call = thread.call
        if call is None or suspension.active:
            return func(*args, **kwargs)
        if checkpoint_api.region_mark() != call.regions.mark:
            recompute.follow_regions(call, self)
        rule = rule_for(func)
        device = _common_device((*args, *kwargs.values()) if kwargs else args)
        if call.regions.open:
            call.regions.will_use(kwargs.get("device", device))
        if (state := call.scope.state) and len(state.scan.devices) > 1:
            # A raw kernel that comes next starts on the current device. "cuda" must keep its meaning, though.
            named = kwargs.get("device", None if rule.name in ("to", "cuda") else device)
            wanted = named if isinstance(named, torch.device) and named.index is not None else None
            if wanted != call.at_operands.device:
                call.at_operands.to(wanted)
        if device is _MIXED or rule.special or call.copies.unversioned or kwargs.get("generator") is not None:
            operation = Operation(call, func, rule, args, kwargs)
            result = operation.run()
            if operation.repaired:
                custom_functions.repair_backward(repair)
        else:
            result = func(*args, **kwargs)
        if trace.active:
            tracing.note_result((*args, *kwargs.values()), result)
        return result


MODE = _RepairMode()


@contextlib.contextmanager
def repair() -> Iterator[None]:
    """Repair device mismatches in code outside any module, such as a loss or a sampling loop.

    Use it as `with autoplace.repair():` or as the decorator `@autoplace.repair()`. It applies to this thread.
    """
    proofs.REPAIR.require()
    outer = thread.call
    call = outer or Call(OUTSIDE)
    scope = call.scope
    recompute.follow_regions(call, MODE)
    try:
        thread.call, call.scope = call, Scope(scope.state, scope.home, watched=True)
        with contextlib.nullcontext() if scope.watched else MODE:
            yield
    finally:
        thread.call, call.scope = outer, scope
        call.at_operands.back()


def _common_device(values: Iterable[Any]) -> object:
    found = None
    for value in values:
        if isinstance(value, torch.Tensor):
            device: object = value.device
        elif isinstance(value, (tuple, list)):
            device = _common_device([item for item in value if isinstance(item, torch.Tensor)])
        else:
            continue
        if found is None:
            found = device
        elif device is not None and device != found:
            return _MIXED
    return found
