"""Operator repair: brings tensors together where they meet outside a submodule call."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from autoplace import transfer
from autoplace._torch import autograd_api, dispatch_api, proofs
from autoplace._torch.autograd_api import outside_custom_function
from autoplace._torch.checkpoint_api import region_mark, saved_tensor_hooks
from autoplace.diagnostics import trace
from autoplace.hardware.devices import CPU
from autoplace.runtime.arguments import links
from autoplace.runtime.call_state import OUTSIDE, Call, thread
from autoplace.runtime.checkpointing import recompute
from autoplace.runtime.diagnostics import tracing
from autoplace.runtime.host_autocast import accelerator_dtype, call_on_host
from autoplace.runtime.repair.execute import Repair, computes_on_host
from autoplace.runtime.repair.rules import Rule, rule_for
from autoplace.structure.components import suspension

_MIXED = object()
_NUMBERS = frozenset({int, float, bool, str, type(None), slice, torch.dtype, torch.Size})
_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
_MOST_ORDINARY = 4096


_Tensor = torch.Tensor
# What reads only a tensor's description, by function. Properties are new objects each time, but equal ones.
_DESCRIBING = frozenset(
    [getattr(_Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "requires_grad")]
    + [_Tensor.size, _Tensor.dim, _Tensor.numel, _Tensor.stride]
)
_ordinary: set[object] = set(_DESCRIBING)  # functions that need no look while their tensors are together


class _RepairMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if is_dynamo_compiling() or (call := thread.call) is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        # Written out in full: this is all that most operators need, and it runs for each of them.
        scope, copies, regions = call.scope, call.copies, call.regions
        if (
            func in _ordinary
            and scope.is_plain
            and not (trace.active or copies.unversioned or copies.bypassed or (scope.on_host and accelerator_dtype()))
            and (saved_tensor_hooks(True) if outside_custom_function() else region_mark()) == regions.mark
        ):
            first, is_alone, home = None, not regions.open, scope.home
            for value in (*args, *kwargs.values()) if kwargs else args:
                kind = type(value)
                if kind in _NUMBERS:
                    continue
                if kind not in _TENSORS:
                    if not _is_at(home, value) or (first is not None and first.device != home):
                        break
                    is_alone = False
                elif is_alone:
                    first, is_alone = value, False  # it can meet nothing, unless another follows
                elif value.device != home or (first is not None and first.device != home):
                    break
            else:
                if not kwargs:
                    return func(*args)
                if "device" not in kwargs:
                    return func(*args, **kwargs)
        if func in _DESCRIBING:
            return func(*args, **(kwargs or {}))
        rule = rule_for(func)
        if not rule.special and len(_ordinary) < _MOST_ORDINARY:
            _ordinary.add(func)
        if is_compiling() or suspension.active:
            return func(*args, **(kwargs or {}))
        return self._with_care(call, rule, func, args, kwargs or {})

    def _with_care(
        self, call: Call, rule: Rule, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if region_mark() != call.regions.mark:
            recompute.follow_regions(call, self)
        device = _common_device((*args, *kwargs.values()) if kwargs else args)
        if call.regions.open:
            call.regions.will_use(kwargs.get("device", device))
        if (state := call.scope.state) and len(state.scan.devices) > 1:
            # A raw kernel that comes next starts on the current device. "cuda" must keep its meaning, though.
            named = kwargs.get("device", None if rule.name in ("to", "cuda") else device)
            wanted = named if isinstance(named, torch.device) and named.index is not None else None
            # Other operators leave it alone, as they may be inside a block that has set the current device.
            matters = wanted is not None or "device" in kwargs or rule.name in ("to", "cuda")
            if matters and wanted != call.at_operands.device:
                call.at_operands.to(wanted)
        if rule.takes_hook:
            call.copies.note_hook(args[0])
            args = args[0], *(functools.partial(_repaired_hook, hook) for hook in args[1:])
        may_write = (rule.writes or kwargs) and (call.copies.unversioned or call.copies.bypassed)
        if device is _MIXED or rule.special or may_write or kwargs.get("generator") is not None:
            operation = Repair(call, func, rule, args, kwargs)
            result = operation.run()
            if operation.repaired and not autograd_api.outside_custom_function():
                recompute.follow_regions(call, self, devices_met=True)
        elif device == CPU and computes_on_host(call.scope):
            result = call_on_host(func, rule.name, call.scope.mirrors_autocast, *args, **kwargs)
        else:
            result = func(*args, **kwargs)
        if rule.writes and state and not (call.regions.open or call.regions.replaying):
            links.update_all()  # a child may have kept a copy of what was written, or the other way round
        if trace.active:
            tracing.note_result((*args, *kwargs.values()), result)
        return result


MODE = _RepairMode()


def _is_at(home: torch.device | None, value: object) -> bool:
    if isinstance(value, (tuple, list)):
        return all(item.device == home for item in value if isinstance(item, _Tensor))
    return value.device == home if isinstance(value, _Tensor) else not isinstance(value, torch.Generator)


def _repaired_hook(hook: Callable[[torch.Tensor], torch.Tensor | None], gradient: torch.Tensor) -> torch.Tensor | None:
    with repair():
        changed = hook(gradient)
    return changed if changed is None or gradient is None else transfer.send(changed, gradient.device)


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
        thread.call, call.scope = call, scope.but_watched()
        with contextlib.nullcontext() if scope.watched and dispatch_api.mode_count() else MODE:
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
