"""Makes the recomputation of a checkpointed region repeat its forward pass.

torch recomputes on another thread, without our mode, and replays random state only on the devices of the arguments.
So when a region is first seen, its recompute function is wrapped in one that restores all that is missing.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torch.overrides import TorchFunctionMode

from autoplace._torch import autograd_api, checkpoint_api, dispatch_api, proofs
from autoplace.devices import DeviceSwitch
from autoplace.runtime.call_state import Call, thread
from autoplace.runtime.checkpointing.regions import Region
from autoplace.runtime.diagnostics import frames

# Each device recomputes on its own thread, and torch rewinds the generator of every argument's device. Without turns,
# one thread rewinds a generator from which another is drawing.
_turn = threading.RLock()


def require_support() -> None:
    """Inside a checkpoint or its recomputation, raise if this torch's regions cannot be found."""
    if not proofs.CHECKPOINTING.proven and any(map(checkpoint_api.is_checkpointing, frames.stack())):
        proofs.CHECKPOINTING.require()


def follow_regions(call: Call, mode: TorchFunctionMode) -> None:
    """Find the regions that this thread is in. It must run before anything changes `call.scope`."""
    mark, regions = checkpoint_api.region_mark(), []
    if mark is not None:
        require_support()
        for checkpoint in checkpoint_api.running_checkpoints(frames.stack(up_to=Recomputation.__call__.__code__)):
            if not checkpoint.has_begun:
                mark = object()  # look again
                continue
            if not isinstance(found := checkpoint.recompute, Recomputation):
                found = checkpoint.recompute = Recomputation(checkpoint, call, mode)
            regions.append(found.region)
    call.regions.update(mark, regions)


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


class Recomputation:
    """Takes the place of the function with which torch recomputes a region."""

    def __init__(self, checkpoint: checkpoint_api.Checkpoint, call: Call, mode: TorchFunctionMode) -> None:
        self._recompute = checkpoint.recompute
        self._scope, self._latest_home, self._mode = call.scope, call.latest_home, mode
        self.region = Region(checkpoint.take_random_states())
        # A non-reentrant region that spans devices can be asked for by two threads in one backward pass.
        self._passes: set[int] | None = None if checkpoint.reentrant else set()
        if not checkpoint.reentrant:
            checkpoint.check_once_per_pass(_turn)
        if call.scope.home is not None:
            self.region.will_use(call.scope.home)

    def __call__(self, *args: Any) -> Any:
        with _turn, contextlib.ExitStack() as undo:
            if self._passes is not None and (backward_pass := autograd_api.backward_pass()) != -1:
                if backward_pass in self._passes:
                    return None
                self._passes.add(backward_pass)
            if dispatch_api.lift_mode(self._mode):
                undo.callback(dispatch_api.push_mode, self._mode)
            self.region.rewind_generators(undo)
            current, call = DeviceSwitch(), Call(self._scope, self.region, self._latest_home)
            undo.callback(current.back)
            undo.callback(call.at_operands.back)
            current.to(self._scope.home)
            undo.callback(call.close)
            undo.callback(setattr, thread, "call", thread.call)
            thread.call = call
            if (block := self._scope.state and self._scope.state.scan.block) and not block.parked:
                call.will_stream(block.schedule)
                undo.enter_context(block.on_device())
            if self._scope.watched:
                undo.enter_context(self._mode)
            return self._recompute(*args)
