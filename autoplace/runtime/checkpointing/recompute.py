"""Makes the recomputation of a checkpointed region, or a custom function's backward, continue its forward pass.

torch recomputes on another thread, without our mode, and replays random state only on the devices of the arguments.
So when a region is first seen, its recompute function is wrapped in one that restores all that is missing.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from autoplace import transfer
from autoplace._torch import autograd_api, checkpoint_api, dispatch_api, proofs, tensor_api
from autoplace.diagnostics import frames
from autoplace.hardware.devices import DeviceSwitch
from autoplace.runtime import host_autocast
from autoplace.runtime.call_state import Call, Scope, thread
from autoplace.runtime.checkpointing import turns
from autoplace.runtime.checkpointing.regions import Region
from autoplace.runtime.undo import Undo, enter, unwind
from autoplace.structure.placement_rule import is_weight


def require_support() -> None:
    """Inside a checkpoint or its recomputation, raise if this torch's regions cannot be found."""
    if not proofs.CHECKPOINTING.proven and any(map(checkpoint_api.is_checkpointing, frames.stack())):
        proofs.CHECKPOINTING.require()


def follow_regions(call: Call, mode: TorchFunctionMode, devices_met: bool = False) -> None:
    """Find the regions that this thread is in. It must run before anything changes `call.scope`."""
    mark, regions = checkpoint_api.region_mark(), []
    outermost = None
    if mark is not None:
        require_support()
        # Without this frame, which would otherwise refer to itself.
        stack = [] if autograd_api.outside_custom_function() else [*frames.stack(Recomputation.__call__.__code__)][1:]
        for checkpoint in checkpoint_api.running_checkpoints(stack):
            if not checkpoint.has_begun:
                mark = object()  # look again
                continue
            if not isinstance(found := checkpoint.recompute, Recomputation):
                proofs.CHECKPOINTING.require()
                found = checkpoint.recompute = _of_checkpoint(checkpoint, call, mode)
            regions.append(found.region)
            outermost = checkpoint
        for context in autograd_api.running_custom_functions(
            x for x in stack if not checkpoint_api.is_checkpointing(x)
        ):
            backward = autograd_api.replaced_backward(context)
            if backward is None and (devices_met or not call.scope.is_plain) and hasattr(context, "needs_input_grad"):
                proofs.CUSTOM_FUNCTIONS.require()
                autograd_api.replace_backward(context, backward := _of_custom_function(context, call, mode))
            regions += [backward.region] if isinstance(backward, Recomputation) else []
    call.regions.update(mark, regions)
    if call.relay is not None:
        call.relay.follow(outermost if outermost and proofs.EARLY_RECOMPUTATION.works() else None)


def _of_checkpoint(checkpoint: checkpoint_api.Checkpoint, call: Call, mode: TorchFunctionMode) -> Recomputation:
    function, region = checkpoint.recompute, Region(checkpoint.take_random_states())
    given = checkpoint.arguments().items()
    if weights := [index for index, value in given if isinstance(value, torch.Tensor) and is_weight(value)]:
        function = functools.partial(_with_weights, function, weights)
    if not checkpoint.reentrant:
        checkpoint.check_once_per_pass(turns.turn)
    return Recomputation(function, region, call.scope, call.latest_home, mode, once=not checkpoint.reentrant)


def _with_weights(function: Callable[..., Any], positions: list[int], *args: Any) -> Any:
    """An operator runs where a weight is, so a detached weight must still be known as one."""
    for position in positions:
        tensor_api.mark_as_parameter(args[position])
    return function(*args)


def _of_custom_function(context: Any, call: Call, mode: TorchFunctionMode) -> Recomputation:
    """Its hand-written backward meets the same devices, and may be another library's recomputation."""
    function = functools.partial(_placed_backward, weakref.ref(context))
    return Recomputation(function, Region({}, recomputes=False), call.scope.but_watched(), call.latest_home, mode)


def _placed_backward(reference: Callable[[], Any], *gradients: Any) -> Any:
    results = autograd_api.own_backward(reference(), *gradients)
    results = results if isinstance(results, tuple) else (results,)
    placed = [
        transfer.send(result, device) if device and isinstance(result, torch.Tensor) else result
        for result, device in zip(results, autograd_api.gradient_devices(reference()), strict=False)
    ]
    return (*placed, *results[len(placed) :])


class Recomputation:
    """Runs a function in backward under the conditions of its forward pass."""

    def __init__(
        self,
        function: Callable[..., Any],
        region: Region,
        scope: Scope,
        latest_home: torch.device | None,
        mode: TorchFunctionMode,
        once: bool = False,
    ) -> None:
        self._function, self.region = function, region
        self._scope, self._latest_home, self._mode = scope, latest_home, mode
        # A non-reentrant region that spans devices can be asked for by two threads in one backward pass.
        self._passes: set[int] | None = set() if once else None
        # torch restores autocast only for the arguments' kind of device.
        self._autocast = host_autocast.accelerator_dtype() if region.recomputes else None
        if scope.home is not None:
            region.will_use(scope.home)

    def __call__(self, *args: Any) -> Any:
        undo: Undo = []
        with turns.turn:
            if self._passes is not None and (backward_pass := autograd_api.backward_pass()) != -1:
                if backward_pass in self._passes:
                    return None
                self._passes.add(backward_pass)
            try:
                self._restore(undo)
                return self._function(*args)
            finally:
                try:
                    unwind(undo)
                except BaseException:
                    unwind(undo)
                    raise

    def _restore(self, undo: Undo) -> None:
        scope, current = self._scope, DeviceSwitch()
        if dispatch_api.lift_mode(self._mode):
            undo.append(functools.partial(dispatch_api.push_mode, self._mode))
        if self.region.must_rewind():
            turns.await_forwards()
        self.region.rewind_generators(undo)
        call = Call(scope, self.region, self._latest_home)
        undo += [current.back, call.at_operands.back, call.close, functools.partial(unwind, call.undo)]
        undo.append(functools.partial(setattr, thread, "call", thread.call))
        current.to(scope.home)
        thread.call = call
        if self._autocast and (accelerator := torch.accelerator.current_accelerator()):
            enter(torch.autocast(accelerator.type, self._autocast), undo)
        if (block := scope.state and scope.state.scan.block) and not block.parked and self.region.recomputes:
            enter(call.streaming.enter(block, None), undo)
        undo.append(functools.partial(dispatch_api.lift_mode, self._mode))
        if scope.watched:
            dispatch_api.push_mode(self._mode)
