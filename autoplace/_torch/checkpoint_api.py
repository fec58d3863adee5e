"""Finding the checkpointed regions that are running, and what recomputes them."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, GeneratorType
from typing import Any

import torch
from torch.utils import checkpoint as torch_checkpoint

from autoplace._torch.autograd_api import context_in, outside_custom_function
from autoplace._torch.support import find

_saved_tensor_hooks = find("torch._C._autograd:_top_saved_tensors_default_hooks")
_nodes_made = find("torch._C._autograd:_get_sequence_nr")
_hooks_are_allowed = find("torch._C._autograd:_saved_tensors_hooks_is_enabled")
_dispatch_modes = find("torch._C:_len_torch_dispatch_stack")
_dispatch_mode_at = find("torch._C:_get_dispatch_stack_at")
_CHECKPOINTING = vars(torch_checkpoint)


def region_mark() -> object:
    """A cheap value that changes whenever a checkpointed region begins.

    A non-reentrant region installs saved-tensor hooks. A reentrant one is the forward of a new autograd node.
    """
    return _saved_tensor_hooks(True) if outside_custom_function() else _nodes_made()


class Checkpoint:
    """A checkpointed region whose forward pass is running."""

    def __init__(self, holder: Any, attribute: str) -> None:
        self._holder, self._attribute = holder, attribute

    @property
    def recompute(self) -> Callable[..., Any]:
        return getattr(self._holder, self._attribute)  # type: ignore[no-any-return]

    @recompute.setter
    def recompute(self, function: Callable[..., Any]) -> None:
        setattr(self._holder, self._attribute, function)

    @property
    def reentrant(self) -> bool:
        return self._attribute == "run_function"

    @property
    def has_begun(self) -> bool:
        """A reentrant checkpoint reads its arguments' attributes before it has set itself up."""
        return not self.reentrant or hasattr(self._holder, "tensor_indices")

    def take_random_states(self) -> dict[torch.device, torch.Tensor] | None:
        """The states that the caller must replay from now on. None if the user turned replaying off."""
        context = self._holder
        if not self.reentrant:  # its own replaying is part of `recompute`
            function: Any = self.recompute
            cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
            return {} if cells["preserve_rng_state"].cell_contents else None
        if not context.preserve_rng_state:
            return None
        context.preserve_rng_state = False
        states = {torch.device("cpu"): context.fwd_cpu_state}
        if context.had_device_in_fwd:
            for index, state in zip(context.fwd_devices, context.fwd_device_states, strict=True):
                states[torch.device(context.device_type, index)] = state
        return states

    def check_once_per_pass(self, lock: Any) -> None:
        """torch checks a recomputation's tensors after it, and fails if another thread has used one by then."""
        frame, checked = weakref.ref(self._holder), set()
        check_tensors = type(self._holder).check_recomputed_tensors_match

        def check(backward_pass: object) -> None:
            with lock:
                if backward_pass not in checked:
                    checked.add(backward_pass)
                    check_tensors(frame(), backward_pass)

        self._holder.check_recomputed_tensors_match = check


def is_checkpointing(frame: FrameType) -> bool:
    return frame.f_globals is _CHECKPOINTING


def running_checkpoints(frames: Iterable[FrameType]) -> Iterator[Checkpoint]:
    """Regions are told by what they hold, since torch renames its functions and their variables."""
    for frame in frames:
        if frame.f_globals is not _CHECKPOINTING:
            continue
        if frame.f_code.co_name == "forward" and (context := context_in(frame)) is not None:
            yield Checkpoint(context, "run_function")
        for steps in frame.f_locals.values():
            if isinstance(steps, GeneratorType) and steps.gi_frame and steps.gi_frame.f_globals is _CHECKPOINTING:
                for held in steps.gi_frame.f_locals.values():
                    if "recompute_fn" in getattr(held, "__dict__", ()):
                        yield Checkpoint(held, "recompute_fn")


def may_hook_saved_tensors() -> bool:
    """Not if a checkpoint or the user has hooks of their own, which ours would hide, nor under `torch.func.grad`."""
    return _saved_tensor_hooks(True) is None and bool(_hooks_are_allowed())


@contextlib.contextmanager
def unseen_by_selective_checkpoints() -> Iterator[None]:
    """They count operators, and expect as many in a recomputation."""
    modes = []
    try:
        while (count := _dispatch_modes()) and type(_dispatch_mode_at(count - 1)).__module__ == _CHECKPOINTING[
            "__name__"
        ]:
            modes.append(torch._C._pop_torch_dispatch_stack(None))
        yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_dispatch_stack(mode)
