"""Finding the checkpointed regions that are running, and what recomputes them."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch.utils import checkpoint as torch_checkpoint

from autoplace._torch import autograd_api
from autoplace._torch.autograd_api import context_in, outside_custom_function
from autoplace._torch.support import find
from autoplace.diagnostics.frames import stack

saved_tensor_hooks = find("torch._C._autograd:_top_saved_tensors_default_hooks")
nodes_made = find("torch._C._autograd:_get_sequence_nr")
_hooks_are_allowed = find("torch._C._autograd:_saved_tensors_hooks_is_enabled")
_dispatch_modes = find("torch._C:_len_torch_dispatch_stack")
_dispatch_mode_at = find("torch._C:_get_dispatch_stack_at")
_CHECKPOINTING = vars(torch_checkpoint)


def region_mark() -> object:
    """A cheap value that changes whenever a checkpointed region begins.

    A non-reentrant region installs saved-tensor hooks. A reentrant one is the forward of a new autograd node.
    """
    return saved_tensor_hooks(True) if outside_custom_function() else nodes_made()


class Checkpoint:
    """A checkpointed region whose forward pass is running."""

    def __init__(self, holder: Any, attribute: str, unpack: Any = None) -> None:
        self.holder, self._attribute = holder, attribute
        self.unpack = unpack  # the hook through which backward reads a non-reentrant region's tensors

    @property
    def recompute(self) -> Callable[..., Any]:
        return getattr(self.holder, self._attribute)  # type: ignore[no-any-return]

    @recompute.setter
    def recompute(self, function: Callable[..., Any]) -> None:
        setattr(self.holder, self._attribute, function)

    @property
    def reentrant(self) -> bool:
        return self._attribute == "run_function"

    @property
    def has_begun(self) -> bool:
        """A reentrant checkpoint reads its arguments' attributes before it has set itself up."""
        return not self.reentrant or hasattr(self.holder, "tensor_indices")

    def take_random_states(self) -> dict[torch.device, torch.Tensor] | None:
        """The states that the caller must replay from now on. None if the user turned replaying off."""
        context = self.holder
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

    def arguments(self) -> dict[int, object]:
        """By position, those that its recomputation gets as detached tensors."""
        context = self.holder
        if self.reentrant:
            return dict(zip(context.tensor_indices, context.to_save, strict=True))
        if len(_all_saved_tensor_hooks()) < 2:  # only another's hooks, around its own, detach them
            return {}
        given = _arguments_of(context)
        return dict(enumerate(given, -len(given)))  # from the end, since some versions put the keywords first

    def check_once_per_pass(self, lock: Any) -> None:
        """torch fetches a recomputation's inputs before it and checks its tensors after it. Both work only once."""
        frame, checked, inputs = weakref.ref(self.holder), set(), {}
        kind = type(self.holder)

        def check(backward_pass: object) -> None:
            with lock:
                inputs[autograd_api.backward_pass()] = ()
                inputs.pop(-1, None)
                if backward_pass not in checked:
                    checked.add(backward_pass)
                    kind.check_recomputed_tensors_match(frame(), backward_pass)

        def get_inputs() -> object:
            with lock:
                if autograd_api.backward_pass() not in inputs:
                    inputs[autograd_api.backward_pass()] = kind.get_inputs(frame())
                return inputs[autograd_api.backward_pass()]

        vars(self.holder).update(check_recomputed_tensors_match=check, get_inputs=get_inputs)


def is_checkpointing(frame: FrameType) -> bool:
    return frame.f_globals is _CHECKPOINTING


def _arguments_of(holder: object) -> Sequence[object]:
    """A non-reentrant region is set up by a generator, which waits in `checkpoint`'s frame while the region runs."""
    for frame in filter(is_checkpointing, stack()):
        for generator in filter(inspect.isgenerator, frame.f_locals.values()):
            variables = inspect.getgeneratorlocals(generator)
            if any(value is holder for value in variables.values()):
                return variables["args"]  # type: ignore[no-any-return]
    return ()


def running_checkpoints(frames: Iterable[FrameType]) -> Iterator[Checkpoint]:
    """Regions are told by what they hold, since torch renames its functions and their variables."""
    for frame in frames:
        if frame.f_globals is _CHECKPOINTING and frame.f_code.co_name == "forward":  # noqa: SIM102
            if (context := context_in(frame)) is not None:
                yield Checkpoint(context, "run_function")
    for pack, unpack in _all_saved_tensor_hooks():
        for cell in pack.__closure__ or () if getattr(pack, "__globals__", None) is _CHECKPOINTING else ():
            if "recompute_fn" in getattr(cell.cell_contents, "__dict__", ()):
                yield Checkpoint(cell.cell_contents, "recompute_fn", unpack)


def _all_saved_tensor_hooks() -> list[Any]:
    """All on this thread, innermost first. torch shows only the top of their stack."""
    found = []
    try:
        while (hooks := saved_tensor_hooks(True)) is not None:
            torch._C._autograd._pop_saved_tensors_default_hooks()
            found.append(hooks)
    finally:
        for hooks in reversed(found):
            torch._C._autograd._push_saved_tensors_default_hooks(*hooks)
    return found


def may_add_hooks() -> bool:
    """Whether saved-tensor hooks can be added: not straight inside torch's checkpoint, nor under `torch.func.grad`."""
    owners = [getattr(hook, "__module__", None) for hook in saved_tensor_hooks(True) or ()]
    return torch_checkpoint.__name__ not in owners and bool(_hooks_are_allowed())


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


may_be_selective: Callable[[], int] = _dispatch_modes
