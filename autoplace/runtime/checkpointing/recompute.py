"""Makes the recomputation of a checkpointed region repeat its forward pass.

torch recomputes on another thread, without our mode, and replays random state only on the devices of the arguments.
So when a region is first seen, its recompute function is wrapped in one that restores all that is missing.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from autoplace._torch import autograd_api, checkpoint_api, dispatch_api, proofs
from autoplace.devices import DeviceSwitch, is_accelerator
from autoplace.runtime.arguments.copy_cache import Crossing
from autoplace.runtime.call_state import Call, thread
from autoplace.runtime.diagnostics import frames
from autoplace.runtime.host_autocast import random_state, set_random_state

# Each device recomputes on its own thread, and torch rewinds the generator of every argument's device. Without turns,
# one thread rewinds a generator from which another is drawing.
_turn = threading.RLock()


def require_support() -> None:
    """Inside a checkpoint or its recomputation, raise if this torch's regions cannot be found."""
    if not proofs.CHECKPOINTING.proven and any(map(checkpoint_api.is_checkpointing, frames.stack())):
        proofs.CHECKPOINTING.require()


def follow_regions(call: Call, mode: TorchFunctionMode) -> None:
    """Find the regions that this thread is in. It must run before anything changes `call.scope`."""
    call.mark = checkpoint_api.region_mark()
    call.regions = []
    if call.mark is not None:
        require_support()
        for checkpoint in checkpoint_api.running_checkpoints(frames.stack(up_to=Region.__call__.__code__)):
            if not checkpoint.has_begun:
                call.mark = object()  # look again
                continue
            region = checkpoint.recompute
            if not isinstance(region, Region):
                region = checkpoint.recompute = Region(checkpoint, call, mode)
            call.regions.append(region)


@contextlib.contextmanager
def turn_given_up() -> Iterator[None]:
    """For a backward pass inside a recomputation, which may wait for a thread that waits for its turn."""
    held = 0
    with contextlib.suppress(RuntimeError):
        while True:
            _turn.release()
            held += 1
    try:
        yield
    finally:
        for _ in range(held):
            _turn.acquire()


class Region:
    def __init__(self, checkpoint: checkpoint_api.Checkpoint, call: Call, mode: TorchFunctionMode) -> None:
        self._recompute = checkpoint.recompute
        self._scope, self._latest_home, self._mode = call.scope, call.latest_home, mode
        self._random_states = checkpoint.take_random_states()
        self._kept: dict[object, Crossing] = {}
        # A non-reentrant region that spans devices can be asked for by two threads in one backward pass.
        self._passes: set[int] | None = None if checkpoint.reentrant else set()
        if not checkpoint.reentrant:
            checkpoint.check_once_per_pass(_turn)
        if call.scope.home is not None:
            self.will_use(call.scope.home)

    def will_use(self, device: torch.device) -> None:
        if self._random_states is not None and device not in self._random_states and is_accelerator(device):
            self._random_states[device] = random_state(device)

    def keep(self, source: torch.Tensor, copy: torch.Tensor) -> None:
        """Hold a copy for the recomputation, for as long as its source lives."""
        self.will_use(copy.device)
        if (view := _view(source)) is not None:
            kept, key = self._kept, (view, copy.device)
            kept[key] = Crossing(source, copy.detach(), lambda _: kept.pop(key, None))

    def reuse(self, source: torch.Tensor, device: torch.device) -> torch.Tensor | None:
        """Looks a source up by its memory, because a reentrant recomputation gets detached arguments."""
        view = _view(source)
        crossing = self._kept.get((view, device))
        original = None if crossing is None else crossing.source()
        if crossing is None or original is None or _view(original) != view or not crossing.holds_value_of(source):
            return None
        return _Reuse.apply(source, [crossing.copy])  # type: ignore[no-any-return]

    def __del__(self) -> None:
        self._kept.clear()  # its entries refer back to it

    def __call__(self, *args: Any) -> Any:
        with _turn, contextlib.ExitStack() as undo:
            if self._passes is not None and (backward_pass := autograd_api.backward_pass()) != -1:
                if backward_pass in self._passes:
                    return None
                self._passes.add(backward_pass)
            if dispatch_api.lift_mode(self._mode):
                undo.callback(dispatch_api.push_mode, self._mode)
            for device, state in (self._random_states or {}).items():
                undo.callback(set_random_state, device, random_state(device))
                set_random_state(device, state)
            current, call = DeviceSwitch(), Call(self._scope, replaying=self)
            undo.callback(current.back)
            undo.callback(call.at_operands.back)
            current.to(self._scope.home)
            call.latest_home = self._latest_home
            undo.callback(call.crossings.clear)
            undo.callback(setattr, thread, "call", thread.call)
            thread.call = call
            if self._scope.watched:
                undo.enter_context(self._mode)
            return self._recompute(*args)


def _view(tensor: torch.Tensor) -> object:
    """What identifies the values of an ordinary tensor while it lives."""
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
        return None
    flags = tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), flags


class _Reuse(torch.autograd.Function):
    """`source.to(device)`, when the result is already there."""

    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, copy: list[torch.Tensor]) -> torch.Tensor:
        ctx.device = source.device
        return copy[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient.to(ctx.device), None
