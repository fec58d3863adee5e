"""Every private torch API that the runtime uses. Each has a test that fails when torch changes it."""

from __future__ import annotations

import inspect
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise, repeat
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_globals
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint as torch_checkpoint

# Modules. torch looks these up on the instance, so an instance attribute takes their place.

CALL = "_call_impl"
COMPILED_CALL = "_compiled_call_impl"
APPLY = "_apply"
REPLICATE = "_replicate_for_data_parallel"

Store = dict[str, Any]


def stores(module: nn.Module) -> tuple[Store, ...]:
    """The dicts that hold a module's own parameters and buffers, parameters first."""
    return vars(module).get("_former_parameters") or module._parameters, module._buffers


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name, child) for name, child in module._modules.items() if child is not None]


def layout(modules: list[Any]) -> tuple[list[object], ...]:
    """What changes when a weight moves, or a child is replaced or compiled. It runs on every outermost call."""
    weights = chain(
        chain.from_iterable([module._parameters.values() for module in modules]),
        chain.from_iterable([module._buffers.values() for module in modules]),
    )
    return (
        list(map(getattr, weights, repeat("device"), repeat(None))),
        list(map(id, chain.from_iterable([module._modules.values() for module in modules]))),
        [id(module._compiled_call_impl) for module in modules],
    )


def behaviour(module: nn.Module) -> tuple[object, ...]:
    """What changes when other code comes to run in a call of this module."""
    return vars(module).get("forward"), module.training, len(module._forward_pre_hooks), len(module._forward_hooks)


def other_forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    pre_hooks = [hook for key, hook in module._forward_pre_hooks.items() if key != _OUR_HOOK]
    return [*pre_hooks, *module._forward_hooks.values()]


# torch numbers hooks from 0 in each process, so a later hook would take the place of an unpickled one.
_OUR_HOOK = -1


def set_pre_hook(module: nn.Module, hook: Callable[..., Any] | None) -> None:
    """Register a forward-pre-hook that takes keywords, in place of the one set before."""
    if hook is not None:
        module._forward_pre_hooks[_OUR_HOOK] = hook
        module._forward_pre_hooks_with_kwargs[_OUR_HOOK] = True
    elif _OUR_HOOK in module._forward_pre_hooks:
        del module._forward_pre_hooks[_OUR_HOOK], module._forward_pre_hooks_with_kwargs[_OUR_HOOK]


jit_trace: Callable[[], object] = torch._C._get_tracing_state


def has_other_hooks(module: nn.Module) -> bool:
    attributes = module.__dict__  # a module's own attribute lookup is slow
    pre_hooks = attributes["_forward_pre_hooks"]
    return bool(
        len(pre_hooks) > (_OUR_HOOK in pre_hooks)
        or attributes["_forward_hooks"]
        or attributes["_backward_hooks"]
        or attributes["_backward_pre_hooks"]
        or module_globals._global_forward_pre_hooks
        or module_globals._global_forward_hooks
        or module_globals._global_backward_pre_hooks
        or module_globals._global_backward_hooks
        or jit_trace()  # it records a scope for each module
    )


def weight_at(module: nn.Module, store: int, key: str) -> Any:
    found = stores(module)[store]
    return found[key] if key in found else None  # noqa: SIM401, since TorchScript's stores have no `get`


def call_with_hooks(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module)._call_impl(module, *args, **kwargs)


def is_compiled_wrapper(module: nn.Module) -> bool:
    """Whether `torch.compile(module)` made it."""
    return "_orig_mod" in module._modules and "dynamo_ctx" in vars(module)


def leave_graph(reason: str) -> None:
    """Make `torch.compile` stop tracing here. An error raised in a trace only makes it try without the graph."""
    torch._dynamo.graph_break(msg=reason)


def apply_to_own(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Convert one module's own weights and gradients as `.to()` would, through its own override if that allows it."""
    apply = type(module)._apply
    if apply is not nn.Module._apply and "recurse" not in inspect.signature(apply).parameters:
        apply = nn.Module._apply
    apply(module, convert, recurse=False)


# Tensors


# For a tensor that is known to have one.
known_version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")


def version(tensor: torch.Tensor) -> int | None:
    """A number that every write raises. Inference tensors have none."""
    return None if tensor.is_inference() else tensor._version


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


# Operators


def is_custom_operator(function: object) -> bool:
    if isinstance(function, torch._ops.OpOverloadPacket):
        return not function._qualified_op_name.startswith("aten::")
    return isinstance(function, torch._ops.OperatorBase) and getattr(function, "namespace", None) != "aten"


def schemas(function: object, name: str) -> list[list[tuple[str, bool, bool]]]:
    """For each overload of an operator, its parameters as (name, takes a tensor, is written)."""
    if isinstance(function, torch._ops.OpOverload):
        found = [function._schema]
    elif isinstance(function, torch._ops.OpOverloadPacket):
        found = torch._C._jit_get_schemas_for_operator(function._qualified_op_name)
    else:
        found = torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    return [
        [
            (parameter.name, "Tensor" in str(parameter.type), bool(parameter.alias_info and parameter.is_write))
            for parameter in schema.arguments
        ]
        for schema in found
    ]


# The stack of function modes

mode_count: Callable[[], int] = torch._C._len_torch_function_stack
push_mode: Callable[[TorchFunctionMode], None] = torch._C._push_on_torch_function_stack
pop_mode: Callable[[], object] = torch._C._pop_torch_function_stack


def lift_mode(mode: TorchFunctionMode) -> bool:
    """Pop `mode` if it is on top."""
    count = mode_count()
    if count and torch._C._get_function_stack_at(count - 1) is mode:
        pop_mode()
        return True
    return False


# Custom autograd functions

_outside_custom_function = torch._C._is_fwd_grad_enabled
_APPLY = torch.autograd.Function.apply.__func__.__code__  # type: ignore[attr-defined]


def running_custom_function(frames: Iterable[FrameType]) -> tuple[Any, tuple[Any, ...]] | None:
    """The context and the inputs of the innermost one, if its forward takes the context and it is no checkpoint."""
    if _outside_custom_function() or torch.is_inference_mode_enabled():
        return None
    for forward, caller in pairwise(frames):
        if caller.f_code is _APPLY and forward.f_code is not _REENTRANT:
            values = [*forward.f_locals.values(), *forward.f_locals.get("args", ())]  # a decorator takes *args
            context = next((v for v in values if isinstance(v, torch.autograd.function.BackwardCFunction)), None)
            return None if context is None else (context, caller.f_locals["args"])
    return None


def replace_backward(context: Any, backward: Callable[..., Any]) -> None:
    context.apply = backward


def own_backward(context: Any, *gradients: Any) -> Any:
    return type(context).apply(context, *gradients)


# Gradient checkpointing

backward_pass: Callable[[], int] = torch._C._current_graph_task_id  # -1 outside of one

_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_nodes_made = torch._C._autograd._get_sequence_nr
_REENTRANT = torch_checkpoint.CheckpointFunction.forward.__code__
_NON_REENTRANT = inspect.unwrap(torch_checkpoint.checkpoint).__code__


def region_mark() -> object:
    """A cheap value that changes whenever a checkpointed region begins.

    A non-reentrant region installs saved-tensor hooks. A reentrant one is the forward of a new autograd node.
    """
    return _saved_tensor_hooks(True) if _outside_custom_function() else _nodes_made()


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

        def check(backward_pass: object) -> None:
            with lock:
                if backward_pass not in checked:
                    checked.add(backward_pass)
                    torch_checkpoint._CheckpointFrame.check_recomputed_tensors_match(frame(), backward_pass)  # type: ignore[arg-type]

        self._holder.check_recomputed_tensors_match = check


def running_checkpoints(frames: Iterable[FrameType]) -> Iterator[Checkpoint]:
    for frame in frames:
        if frame.f_code is _REENTRANT:
            yield Checkpoint(frame.f_locals["ctx"], "run_function")
        elif frame.f_code is _NON_REENTRANT:
            steps = frame.f_locals.get("gen")
            region = steps and steps.gi_frame and steps.gi_frame.f_locals.get("new_frame")
            if region:
                yield Checkpoint(region, "recompute_fn")
