"""Runs one module call at the module's home, and hands an outermost call's result to its caller."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from autoplace._torch import autograd_api, checkpoint_api, dispatch_api
from autoplace.devices import CPU, DeviceSwitch, is_accelerator
from autoplace.interop import hub_kernels
from autoplace.runtime.arguments import copy_cache
from autoplace.runtime.arguments.moving import Inputs, Results, all_at, leaves
from autoplace.runtime.call_state import OUTSIDE, Call, Scope, thread
from autoplace.runtime.checkpointing import recompute
from autoplace.runtime.diagnostics import messages
from autoplace.runtime.host_autocast import host_autocast
from autoplace.runtime.modules import trust
from autoplace.runtime.modules.state import Site
from autoplace.runtime.repair.mode import MODE

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def run_outermost(
    site: Site, module: nn.Module, method: str, function: Callable[..., Any], args: Args, kwargs: Kwargs
) -> Any:
    recompute.require_support()
    outer, modes = thread.call, dispatch_api.mode_count()
    if outer is not None and checkpoint_api.region_mark() != outer.mark:
        recompute.follow_regions(outer, MODE)
    call = Call(OUTSIDE, replaying=outer.replaying if outer else None)
    caller = caller_device(site, method, args, kwargs)
    if caller is not None and is_accelerator(caller) and site.devices == {CPU}:
        messages.warn_of_model_on_host(site, caller)
    if CPU in site.devices and hub_kernels.may_be_in_use():
        hub_kernels.guard(module)
    outputs = site.options.outputs
    # Another library's checkpointing is recomputing this block, whose result stayed where it was the first time.
    if outer is None and not site.is_root and autograd_api.backward_pass() != -1:
        outputs = "stay"
    destination = outputs if isinstance(outputs, torch.device) else caller if outputs == "caller" else None
    # Without weights on the host, a result is there because the model's code put it there.
    call.computed_on_host = CPU in site.devices or isinstance(outputs, torch.device)
    try:
        thread.call = call
        return run(call, site, module, method, function, args, kwargs, destination)
    except Exception as error:
        messages.explain(error, site)
        raise
    finally:
        thread.call = outer
        call.crossings.clear()
        # Ctrl-C can come between any two lines.
        while dispatch_api.mode_count() > modes and dispatch_api.lift_mode(MODE):
            pass


def run(
    call: Call,
    site: Site,
    module: nn.Module,
    method: str,
    function: Callable[..., Any],
    args: Args,
    kwargs: Kwargs,
    destination: torch.device | None = None,
) -> Any:
    """The repair mode must be off. `destination` is where the result goes, if not where it is made."""
    if checkpoint_api.region_mark() != call.mark:
        recompute.follow_regions(call, MODE)
    outer, home, repairs = call.scope, site.home, site.options.repair != "never"
    watched = trust.should_watch(site, module) or (repairs and method != "forward")
    sealed = repairs and site.is_library and method == "forward" and len(site.devices) == 1
    if not site.devices:  # a weightless module is part of the code that calls it
        watched |= repairs and not site.unwatchable and (outer.watched or outer.site is None)
    scope = Scope(site, home if site.devices else outer.home, watched, sealed)
    inputs, transfers, current, autocast, pushed = None, call.transfers, DeviceSwitch(), None, False
    given = args, kwargs
    try:
        call.scope = scope
        if call.at_operands.device is not None:
            call.at_operands.back()
        if not site.devices:
            current.to(caller_device(site, method, args, kwargs))
        elif home is not None:
            call.latest_home = home
            for region in call.regions:
                region.will_use(home)
            if not (all_at(home, args) and all_at(home, kwargs.values())):
                inputs = Inputs(call, site, home, defer_metadata=repairs and _may_read_metadata(site, args, kwargs))
                args, kwargs = inputs.move_all(method, args, kwargs)
                if inputs.left_behind and repairs and not watched and not site.unwatchable:
                    scope = call.scope = Scope(site, home, True, sealed)
            if home.type != "cpu":
                current.to(home)
            elif outer.home != CPU and (autocast := host_autocast()):
                autocast.__enter__()
        if call.unversioned and not scope.watched and (scope.home is None or scope.home in call.unversioned):
            copy_cache.forget_unversioned(call, scope.home)
        if scope.watched:
            pushed = True
            dispatch_api.push_mode(MODE)
        try:
            result = function(*args, **kwargs)
        finally:
            if pushed:
                dispatch_api.lift_mode(MODE)
        if watched and method == "forward":
            trust.note_clean_run(site)
        if outer.sealed and (call.transfers != transfers or home not in (None, outer.home)):
            destination = outer.home
        results = Results(call, site, destination, call.computed_on_host, given) if destination else None
        if inputs is not None:
            inputs.write_back(results)
        return results.move(result, "output") if results else result
    finally:
        call.scope = outer
        if call.at_operands.device is not None:
            call.at_operands.back()
        if current.device is not None:
            current.back()
        if autocast is not None:
            autocast.__exit__(None, None, None)


def _may_read_metadata(site: Site, args: Args, kwargs: Kwargs) -> bool:
    """Lengths and offsets come with the tensor that they describe. Library code expects them on its device."""
    if site.unwatchable or (site.is_library and not site.holds_reader_of_lengths):
        return False
    return sum(isinstance(leaf, torch.Tensor) for leaf in leaves((args, kwargs))) > 1


def caller_device(site: Site, method: str, args: Args, kwargs: Kwargs) -> torch.device | None:
    """The device of the first accelerator input in signature order, else the host if there are tensors at all."""
    if len(kwargs) > 1:
        kwargs = {name: kwargs[name] for name in site.parameter_names(method)[1] if name in kwargs} | kwargs
    found = None
    for leaf in leaves((args, kwargs), site.skip_keys):
        if isinstance(leaf, torch.Tensor) and not leaf.is_meta:
            if not leaf.is_cpu:
                return leaf.device
            found = CPU
    return found
