"""Runs one module call at the module's home, and hands an outermost call's result to its caller.

An outermost call makes a `Call`, which holds the copies made so far, and each module call inside it makes a `Scope`.
Whatever a call sets up, such as the current device or a streamed block, goes on `call.undo` and is taken back in
reverse. So the next call starts clean after any exception, Ctrl-C included.

A scope is *watched* if the repair mode sees its operators. The *relay* notes the calls of a forward pass that cross to
another card, its *legs*, so that the backward pass can recompute them early.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from autoplace._torch import autograd_api, checkpoint_api, dispatch_api, encoder_api
from autoplace.diagnostics import frames
from autoplace.hardware.devices import CPU, DeviceSwitch, is_accelerator
from autoplace.interop import hub_kernels
from autoplace.runtime.arguments import links
from autoplace.runtime.arguments.inputs import Inputs, Results
from autoplace.runtime.arguments.moving import all_at
from autoplace.runtime.call_state import OUTSIDE, Call, Scope, thread
from autoplace.runtime.checkpointing import recompute, turns
from autoplace.runtime.checkpointing.relay import Relay
from autoplace.runtime.diagnostics import messages
from autoplace.runtime.host_autocast import accelerator_dtype
from autoplace.runtime.modules.state import ModuleState
from autoplace.runtime.repair.mode import MODE
from autoplace.runtime.undo import enter, unwind
from autoplace.structure.containers import leaves, tensors_in

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def run_outermost(
    state: ModuleState, module: nn.Module, method: str, function: Callable[..., Any], args: Args, kwargs: Kwargs
) -> Any:
    """Run a call that no attached module made, and send its result where the `outputs` option says."""
    recompute.require_support()
    links.update_all()
    outer, modes = thread.call, dispatch_api.mode_count()
    if outer is not None and checkpoint_api.region_mark() != outer.regions.mark:
        recompute.follow_regions(outer, MODE)
    call = Call(OUTSIDE, outer.regions.replaying if outer else None)
    caller = caller_device(state, method, args, kwargs)
    if caller is not None and is_accelerator(caller) and state.scan.devices == {CPU} and not state.scan.fetches:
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
        if outer is None or outer.scope.state is None:
            call.undo.append(turns.end_forward)
            turns.begin_forward()
        if len(state.scan.devices) > 1:
            _keep_current_device(call, state)
            if _may_recompute_early(state):
                call.relay = Relay(state.options.ahead)
        for order in state.scan.block_orders if state.scan.fetched_to is None else ():
            call.streaming.begin(order, f"{state.path}.{method}")
        result = run(call, state, module, method, function, args, kwargs, destination)
    except Exception as error:
        messages.explain(error, state)
        raise
    finally:
        thread.call = outer
        try:
            _finish(call, modes, result)
        except BaseException:  # Ctrl-C can come as any function begins
            _finish(call, modes, None)
            raise
    links.update_all()
    call.survivors.link(module, result, call.regions.has_had_any)
    return result


def _may_recompute_early(state: ModuleState) -> bool:
    """A card holds only two streamed blocks, so a model that streams keeps torch's timing."""
    cards = sum(map(is_accelerator, state.scan.devices))
    return cards > 1 and not state.scan.block_orders and torch.is_grad_enabled()


def _keep_current_device(call: Call, state: ModuleState) -> None:
    """Put the current device back when the call ends.

    Each switch undoes itself, but ours and those of the model's own code need not nest.
    """
    kind = next(device.type for device in state.scan.devices if device.type != "cpu")
    if hasattr(backend := torch.get_device_module(kind), "current_device"):
        enter(backend.device(backend.current_device()), call.undo)


def _finish(call: Call, modes: int, result: object) -> None:
    """Undo all that an outermost call set up. It is safe to run twice."""
    while dispatch_api.mode_count() > modes and dispatch_api.lift_mode(MODE):
        pass
    call.at_operands.back()
    unwind(call.undo)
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
    """Run `function`, a method of `module`, at the module's home. The repair mode must be off.

    `destination` is where the result goes, if not where it is made.
    """
    if checkpoint_api.region_mark() != call.regions.mark:
        recompute.follow_regions(call, MODE)
    one_call, depth = _ModuleCall(call, state, module, method, args, kwargs), len(call.undo)
    try:
        args, kwargs = one_call.prepare(is_resumed=isinstance(function, GeneratorStep))
        # No variable here may hold the result, or it would look as if the model had kept it.
        return one_call.hand_back([one_call.call_function(function, args, kwargs)], destination)
    finally:
        call.scope = one_call.outer
        if call.at_operands.device is not None:
            call.at_operands.back()
        while len(call.undo) > depth:
            call.undo[-1]()
            call.undo.pop()


class _ModuleCall:
    """The three parts of one call: preparing, calling and returning. What they set up goes on `call.undo`."""

    __slots__ = (
        "_call",
        "_given",
        "_inputs",
        "_is_leg",
        "_method",
        "_module",
        "_repairs",
        "_requests",
        "_scope",
        "_state",
        "outer",
    )

    def __init__(
        self, call: Call, state: ModuleState, module: nn.Module, method: str, args: Args, kwargs: Kwargs
    ) -> None:
        self._call, self._state, self._module, self._method = call, state, module, method
        self.outer = call.scope  # the caller's, which `run` puts back; `hand_back` may turn watching on in it
        self._scope = call.scope  # from `prepare` on, the module's first; a child may change `call.scope`
        self._given, self._repairs = (args, kwargs), state.options.repair != "never"
        self._inputs: Inputs | None = None  # if any argument had to move
        self._requests = call.copies.requests
        self._is_leg = False  # the relay wants the result

    # Preparing

    def prepare(self, is_resumed: bool) -> tuple[Args, Kwargs]:
        """Bring the inputs, the current device, autocast and any streamed weights to the home. Returns the inputs."""
        call, scan, arguments = self._call, self._state.scan, self._given
        call.scope = self._choose_scope()
        if call.at_operands.device is not None:
            call.at_operands.back()
        for region in call.regions.open:
            region.note_module_call()
        home = call.scope.home
        if not scan.devices:
            _make_current(call, caller_device(self._state, self._method, *arguments))
        elif home is not None:
            self._note_home(home)
            if not is_resumed and not (all_at(home, arguments[0]) and all_at(home, arguments[1].values())):
                arguments = self._move_inputs(home)
            _make_current(call, home)
        if CPU in scan.devices or self.outer.mirrors_autocast:
            _mirror_autocast(call, self._state)
        self._scope = call.scope
        if call.copies.unversioned and not call.scope.watched and (home is None or home in call.copies.unversioned):
            call.copies.forget_unversioned(home)
        if scan.block is not None and not scan.block.parked:
            enter(call.streaming.enter(scan.block, self._module), call.undo)
        return arguments

    def _choose_scope(self) -> Scope:
        """Where the module's own code runs, and whether it is watched."""
        state, scan, outer, is_forward = self._state, self._state.scan, self.outer, self._method == "forward"
        watched = state.trust.should_watch(self._module, *self._given) or (self._repairs and not is_forward)
        if not scan.devices:  # a weightless module is part of the code that calls it
            watched |= self._may_watch() and (outer.watched or outer.state is None)
        wants_results_home = self._repairs and state.trust.is_library and is_forward and len(scan.devices) == 1
        home = scan.home if scan.devices else outer.home
        return Scope(state, home, watched, wants_results_home, outer.mirrors_autocast)

    def _may_watch(self) -> bool:
        return self._repairs and not self._state.scan.unwatchable

    def _note_home(self, home: torch.device) -> None:
        """A recomputation must replay this device's random numbers, and may run early on it."""
        call = self._call
        call.latest_home = home
        for region in call.regions.open:
            region.will_use(home)
        self._is_leg = call.relay is not None and call.relay.enter(home, self._given)

    def _move_inputs(self, home: torch.device) -> tuple[Args, Kwargs]:
        call, state = self._call, self._state
        if not (call.regions.open or call.regions.replaying):
            links.update_all()
        defer_metadata = self._repairs and _may_read_metadata(state, *self._given)
        inputs = self._inputs = Inputs(call, state, home, defer_metadata)
        call.undo.append(inputs.release)
        moved = inputs.move_all(state.parameter_names(self._method)[0], *self._given)
        if inputs.left_behind and self._may_watch():  # only repair can fetch what was left behind
            call.scope = call.scope.but_watched()
        return moved

    # Calling

    def call_function(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        try:
            try:
                if self._scope.watched:
                    dispatch_api.push_mode(MODE)
                return function(*args, **kwargs)
            finally:
                if self._call.scope.watched:  # a child may have turned watching on
                    dispatch_api.lift_mode(MODE)
        except Exception:
            if self._inputs is not None:  # the caller may catch the error and go on
                self._inputs.write_back(None, has_failed=True)
            raise

    # Returning

    def hand_back(self, boxed_result: list[Any], destination: torch.device | None) -> Any:
        """Carry writes back to the caller's tensors, and bring the result to where the caller needs it."""
        call, outer, result = self._call, self.outer, boxed_result.pop()
        self._learn_from(result)
        if self._state.scan.is_encoder_layer and outer.watched and not self._module.training:
            padding = encoder_api.padding_after(self._module, frames.stack())
            result = result if padding is None else result.masked_fill(padding.to(result.device)[..., None], 0)
        # Library code may run unwatched, so it must get this result on its own device. The result may be elsewhere if
        # this module fetched something, or has another home.
        may_be_elsewhere = call.copies.requests != self._requests or self._scope.home not in (None, outer.home)
        if outer.wants_results_home and may_be_elsewhere:
            destination = outer.home
        results = Results(call, self._state, destination, self._given, outer.state is None) if destination else None
        if self._inputs is not None:
            self._inputs.write_back(results)
            if outer.watched or destination:
                result = self._inputs.with_originals(result)
        if results is not None:
            result = results.move_result(result)
            if self._repairs and outer.state is None:
                result = results.with_kept_objects(result)
        if (
            self._repairs
            and outer.unwatched_home
            and call.scope.watched
            and not _stays_at(outer.unwatched_home, result)
        ):
            self.outer = _watched_from_now_on(outer)
        return result

    def _learn_from(self, result: object) -> None:
        """Show the result to the relay and to a streamed block, and note whether the module can be trusted."""
        scan, trust, home = self._state.scan, self._state.trust, self._scope.home
        if self._is_leg and self._call.relay is not None:
            self._call.relay.leave(result)
        if scan.block is not None and scan.hides_weight:
            scan.block.lend_to_graph(self._module, result)
        if self._scope.watched and self._method == "forward":
            if home is not None and not _stays_at(home, result):
                trust.revoke()
            trust.note_clean_run(self._module)


def _make_current(call: Call, device: torch.device | None) -> None:
    """Raw kernels start on the current device, whichever device their tensors are on."""
    if device is not None and device.index is not None:
        switch = DeviceSwitch()
        call.undo.append(switch.back)
        switch.to(device)


class GeneratorStep(functools.partial[Any]):
    """One step of a generator. It gets the method's arguments only because they say where the caller is."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return super().__call__()


def _mirror_autocast(call: Call, state: ModuleState) -> None:
    """Make a module on the CPU follow the accelerator's autocast, so that both sides agree on types.

    Its code is then watched, since the two devices keep different operators in float32.
    """
    scope, dtype = call.scope, accelerator_dtype()
    if dtype is not None and not scope.mirrors_autocast and scope.home == CPU:
        enter(torch.autocast("cpu", dtype), call.undo)
    elif not scope.mirrors_autocast:
        return
    watched = scope.watched or (scope.home == CPU and not state.scan.unwatchable)
    call.scope = Scope(state, scope.home, watched, scope.wants_results_home, mirrors_autocast=True)


def _stays_at(home: torch.device, result: object) -> bool:
    """Whether every tensor in `result` is on `home`."""
    if type(result) is torch.Tensor:
        return result.device == home
    return all(tensor.device == home for tensor in tensors_in(result))


def _watched_from_now_on(scope: Scope) -> Scope:
    """The scope for unwatched code that is about to get a tensor from another device.

    The user's code is watched for the rest of its call. That is not possible under another mode, since ours could then
    not be removed in turn.
    """
    state = scope.state
    if state is None or state.scan.unwatchable or state.options.repair == "never" or dispatch_api.mode_count():
        return scope
    return scope.but_watched() if state.scan.holds_user_code else scope


def _may_read_metadata(state: ModuleState, args: Args, kwargs: Kwargs) -> bool:
    """Whether the module may read lengths or offsets on the host, so that they should stay there.

    Those always come with the tensor that they describe. Library code expects them on that tensor's device.
    """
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
