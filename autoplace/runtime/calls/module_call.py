"""Runs one module call at the module's home, and hands an outermost call's result to its caller."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from autoplace._torch import autograd_api, checkpoint_api, dispatch_api
from autoplace.containers import leaves, tensors_in
from autoplace.devices import CPU, DeviceSwitch, is_accelerator
from autoplace.interop import hub_kernels
from autoplace.runtime.arguments.moving import Inputs, Results, all_at
from autoplace.runtime.call_state import OUTSIDE, Call, Scope, thread
from autoplace.runtime.checkpointing import recompute
from autoplace.runtime.diagnostics import messages
from autoplace.runtime.host_autocast import host_autocast
from autoplace.runtime.modules.state import ModuleState
from autoplace.runtime.repair.mode import MODE

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def run_outermost(
    state: ModuleState, module: nn.Module, method: str, function: Callable[..., Any], args: Args, kwargs: Kwargs
) -> Any:
    recompute.require_support()
    outer, modes = thread.call, dispatch_api.mode_count()
    if outer is not None and checkpoint_api.region_mark() != outer.regions.mark:
        recompute.follow_regions(outer, MODE)
    call = Call(OUTSIDE, outer.regions.replaying if outer else None)
    caller = caller_device(state, method, args, kwargs)
    if caller is not None and is_accelerator(caller) and state.scan.devices == {CPU}:
        messages.warn_of_model_on_host(state, caller)
    if CPU in state.scan.devices and hub_kernels.may_be_in_use():
        hub_kernels.guard(module)
    outputs = state.options.outputs
    # Another library's checkpointing is recomputing this block, whose result stayed where it was the first time.
    if outer is None and not state.root and autograd_api.backward_pass() != -1:
        outputs = "stay"
    destination = outputs if isinstance(outputs, torch.device) else caller if outputs == "caller" else None
    result = None
    try:
        thread.call = call
        for schedule in state.scan.schedules if state.scan.fetched_to is None else ():
            call.will_stream(schedule, f"{state.path}.{method}")
        result = run(call, state, module, method, function, args, kwargs, destination)
        return result
    except Exception as error:
        messages.explain(error, state)
        raise
    finally:
        thread.call = outer
        # Ctrl-C can come between any two lines.
        while dispatch_api.mode_count() > modes and dispatch_api.lift_mode(MODE):
            pass
        call.close(result)


def run(
    call: Call,
    state: ModuleState,
    module: nn.Module,
    method: str,
    function: Callable[..., Any],
    args: Args,
    kwargs: Kwargs,
    destination: torch.device | None = None,
) -> Any:
    """The repair mode must be off. `destination` is where the result goes, if not where it is made."""
    if checkpoint_api.region_mark() != call.regions.mark:
        recompute.follow_regions(call, MODE)
    outer, home, repairs = call.scope, state.scan.home, state.options.repair != "never"
    watched = state.trust.should_watch(module) or (repairs and method != "forward")
    wants_results_home = repairs and state.trust.is_library and method == "forward" and len(state.scan.devices) == 1
    if not state.scan.devices:  # a weightless module is part of the code that calls it
        watched |= repairs and not state.scan.unwatchable and (outer.watched or outer.state is None)
    scope = Scope(state, home if state.scan.devices else outer.home, watched, wants_results_home)
    inputs, transfers, current, autocast = None, call.copies.requests, DeviceSwitch(), None
    given = args, kwargs
    try:
        call.scope = scope
        if call.at_operands.device is not None:
            call.at_operands.back()
        if not state.scan.devices:
            current.to(caller_device(state, method, args, kwargs))
        elif home is not None:
            call.latest_home = home
            for region in call.regions.open:
                region.will_use(home)
            if not (all_at(home, args) and all_at(home, kwargs.values())):
                inputs = Inputs(call, state, home, defer_metadata=repairs and _may_read_metadata(state, args, kwargs))
                args, kwargs = inputs.move_all(state.parameter_names(method)[0], args, kwargs)
                if inputs.left_behind and repairs and not watched and not state.scan.unwatchable:
                    scope = call.scope = Scope(state, home, True, wants_results_home)
            if home.type != "cpu":
                current.to(home)
            elif outer.home != CPU and (autocast := host_autocast()):
                autocast.__enter__()
        if (
            call.copies.unversioned
            and not scope.watched
            and (scope.home is None or scope.home in call.copies.unversioned)
        ):
            call.copies.forget_unversioned(scope.home)
        if (block := state.scan.block) is None or block.parked:
            result = _invoke(scope, function, args, kwargs)
        else:
            call.will_stream(block.schedule)
            with block.on_device():
                result = _invoke(scope, function, args, kwargs)
                if state.scan.hides_weight:
                    block.lend_to_graph(module, result)
        if watched and method == "forward":
            state.trust.note_clean_run()
        # It may have fetched something from elsewhere, or have a home of its own.
        if outer.wants_results_home and (call.copies.requests != transfers or home not in (None, outer.home)):
            destination = outer.home
        results = Results(call, state, destination, given) if destination else None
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


def _invoke(scope: Scope, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    if not scope.watched:
        return function(*args, **kwargs)
    try:
        dispatch_api.push_mode(MODE)
        return function(*args, **kwargs)
    finally:
        dispatch_api.lift_mode(MODE)


def _may_read_metadata(state: ModuleState, args: Args, kwargs: Kwargs) -> bool:
    """Lengths and offsets come with the tensor that they describe. Library code expects them on its device."""
    if state.scan.unwatchable or (state.trust.is_library and not state.scan.holds_reader_of_lengths):
        return False
    return len(tensors_in((args, kwargs))) > 1


def caller_device(state: ModuleState, method: str, args: Args, kwargs: Kwargs) -> torch.device | None:
    """The device of the first accelerator input in signature order, else the host if there are tensors at all."""
    if len(kwargs) > 1:
        kwargs = {name: kwargs[name] for name in state.parameter_names(method)[1] if name in kwargs} | kwargs
    found = None
    for leaf in leaves((args, kwargs), state.scan.skip_keys):
        if isinstance(leaf, torch.Tensor) and not leaf.is_meta:
            if not leaf.is_cpu:
                return leaf.device
            found = CPU
    return found
