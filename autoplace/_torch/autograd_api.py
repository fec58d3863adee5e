"""Custom autograd functions, and backward passes."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

from autoplace._torch.support import find

_INPUTS = 4  # their position among the arguments of a backward pass

backward_pass: Callable[[], int] = find("torch._C:_current_graph_task_id", lambda: -1)  # -1 outside of one
outside_custom_function: Callable[[], bool] = find("torch._C:_is_fwd_grad_enabled", lambda: True)


def context_in(frame: FrameType) -> Any:
    """The context of a custom function, if this frame got it as its first argument."""
    code = frame.f_code
    if not code.co_argcount and not code.co_flags & inspect.CO_VARARGS:
        return None
    first = frame.f_locals.get(code.co_varnames[0 if code.co_argcount else code.co_kwonlyargcount])
    if not code.co_argcount:  # a decorator takes *args
        first = first[0] if isinstance(first, tuple) and first else None
    return first if issubclass(type(first), FunctionCtx) else None


def running_custom_functions(frames: Iterable[FrameType]) -> list[Any]:
    """The contexts of those whose forward takes the context, innermost first."""
    if outside_custom_function() or torch.is_inference_mode_enabled():
        return []
    return list({id(context): context for context in map(context_in, frames) if context is not None}.values())


def replaced_backward(context: Any) -> object:
    return vars(context).get("apply")


def gradient_devices(context: Any) -> list[torch.device | None]:
    """For each input of a custom function, where its gradient must be."""
    devices = (node._input_metadata[index].device for node, index in context.next_functions if node is not None)
    return [next(devices, None) if needed else None for needed in context.needs_input_grad]


def number_of(node: Any) -> int:
    """Later nodes have higher ones. -1 for None."""
    return -1 if node is None else int(node._sequence_nr())


def device_at(edge: Any) -> torch.device:
    """Where the tensor of a `GradientEdge` is."""
    device: torch.device = edge.node._input_metadata[edge.output_nr].device
    return device


def replace_backward(context: Any, backward: Callable[..., Any]) -> None:
    context.apply = backward


def own_backward(context: Any, *gradients: Any) -> Any:
    return type(context).apply(context, *gradients)


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """A pass that fails drops the callback without calling it."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the running pass has ended, even with an error."""

    def held_by_the_pass() -> None:
        pass

    weakref.finalize(held_by_the_pass, callback).atexit = False
    at_end_of_backward(held_by_the_pass)


def hook_rest_of_node(pack: Callable[[torch.Tensor], Any], unpack: Callable[[Any], torch.Tensor]) -> None:
    """Add saved-tensor hooks until the running backward node ends. The engine then restores the thread's state."""
    torch._C._autograd._push_saved_tensors_default_hooks(pack, unpack)


def wrap_backward_passes(wrapper: Callable[[Callable[[tuple[Any, ...]], Any], tuple[Any, ...], bool], Any]) -> None:
    """For passes that name their inputs. `wrapper` gets a function of those, them, and whether it fills `.grad`."""
    original = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    @functools.wraps(original)
    def run(*args: Any, **kwargs: Any) -> Any:
        if len(args) <= _INPUTS or not args[_INPUTS]:
            return original(*args, **kwargs)

        def with_inputs(inputs: tuple[Any, ...]) -> Any:
            return original(*args[:_INPUTS], inputs, *args[_INPUTS + 1 :], **kwargs)

        return wrapper(with_inputs, tuple(args[_INPUTS]), bool(kwargs.get("accumulate_grad")))

    vars(torch.autograd)["_engine_run_backward"] = run
