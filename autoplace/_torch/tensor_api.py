"""Version counters, views and the parts of tensor subclasses."""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Sized
from typing import Any

import torch

from autoplace._torch.support import find

PLAIN = (torch.Tensor, torch.nn.Parameter)  # as opposed to a library's subclasses


def version(tensor: torch.Tensor) -> int | None:
    """A number that every write raises. Inference tensors have none, and a transform's wrapper none of its own."""
    while _is_transformed(tensor):
        if _is_functional(tensor):
            return int(_mutations(tensor))
        tensor = _unwrapped(tensor)
    return None if tensor.is_inference() else tensor._version


def counter_of(tensor: torch.Tensor) -> torch.Tensor:
    """An empty tensor whose version rises with this one's."""
    if tensor.is_inference():
        with torch.inference_mode():
            return torch.empty(0, device="meta")
    counter = tensor.detach()
    counter.data = _nothing(tensor.dtype)
    return counter


@functools.cache
def _nothing(dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device="cpu")


def is_held(reference: Callable[[], torch.Tensor | None]) -> bool:
    """Whether Python holds a tensor's object. torch keeps that alive too, while a graph or a view uses the tensor."""
    tensor = reference()
    if tensor is None:
        return False
    probe = object()  # it is held as `tensor` is here, by one variable
    return sys.getrefcount(tensor) - is_in_use(tensor) > sys.getrefcount(probe)


def is_in_use(tensor: Any) -> bool:
    """By torch itself: a graph has saved this very tensor, or a view has it as its base."""
    with ignoring_subclasses():
        return bool(tensor._use_count() > 1)


def with_lazy_signs(tensor: torch.Tensor, is_conj: bool, is_neg: bool) -> torch.Tensor:
    tensor = tensor.conj() if is_conj else tensor
    return torch._neg_view(tensor) if is_neg else tensor


def is_being_compiled() -> bool:
    """Whether the compiler is at work on this thread, as when it looks at a graph's inputs."""
    return torch._guards.CompileContext.try_get() is not None


def break_graph() -> None:
    """For code that `torch.compile` is tracing."""
    torch._dynamo.graph_break()


def known_version(tensor: torch.Tensor) -> int:
    return version(tensor) or 0


def memory_of(tensor: torch.Tensor) -> object:
    """The same for tensors that share memory."""
    while _is_transformed(tensor):
        tensor = _unwrapped(tensor)
    is_plain = type(tensor) in PLAIN and tensor.layout == torch.strided
    return tensor.untyped_storage()._cdata if is_plain and not tensor.is_nested else id(view_base(tensor))


def version_reader(*tensors: torch.Tensor) -> Callable[[torch.Tensor], int | None]:
    """`version`, or for ordinary tensors a faster equivalent."""
    for tensor in tensors:
        if _is_transformed(tensor) or tensor.is_inference():
            return version
    return _own_version


_own_version = operator.attrgetter("_version")


def collect_hooks(tensor: torch.Tensor, hooks: dict[int, Any]) -> None:
    """Make `register_hook` on a tensor that is no leaf put the hook there, and do nothing else."""
    tensor._backward_hooks = hooks


def collected_hooks(tensor: torch.Tensor) -> Sized:
    return () if tensor._backward_hooks is None else tensor._backward_hooks


def mark_as_parameter(tensor: Any) -> None:
    tensor._is_param = True


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def span_of(view: torch.Tensor) -> tuple[int, int]:
    """Its first element in its storage, and the one after its last. It must have elements."""
    start = int(view.storage_offset())
    return start, start + sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True)) + 1


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor] | None:
    """What a wrapper subclass, such as a quantised weight, keeps its data in."""
    flatten = getattr(tensor, "__tensor_flatten__", None)
    return None if flatten is None else [getattr(tensor, name) for name in flatten()[0]]


def with_inner_tensors(tensor: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    names, context = tensor.__tensor_flatten__()
    inner = {name: None if getattr(tensor, name) is None else convert(getattr(tensor, name)) for name in names}
    twin: Any = type(tensor).__tensor_unflatten__(inner, context, tensor.size(), tensor.stride())
    twin._is_param = isinstance(tensor, torch.nn.Parameter)
    return twin  # type: ignore[no-any-return]


def as_subclass_of(model: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """Without running the class's constructor."""
    return torch.Tensor._make_subclass(type(model), data, False)


outside_transforms: Callable[[], Any] = find("torch._C:_DisableFuncTorch", contextlib.nullcontext)
ignoring_subclasses: Callable[[], Any] = find("torch._C:DisableTorchFunctionSubclass", contextlib.nullcontext)
is_in_a_transform: Callable[[], bool] = find("torch._C:_are_functorch_transforms_active")


def has_memory(tensor: torch.Tensor) -> bool:
    """Not a sparse tensor, nor what a transform makes."""
    is_wrapper = _is_transformed(tensor) or _is_functional(tensor) or tensor._is_zerotensor()
    return tensor.layout == torch.strided and not tensor.is_nested and not is_wrapper


_is_transformed = find("torch._C._functorch:is_functorch_wrapped_tensor")
_is_functional = find("torch:_is_functional_tensor")
_unwrapped = find("torch._C._functorch:get_unwrapped")
_mutations = find("torch:_functionalize_mutation_counter")


def is_untracked_view(tensor: torch.Tensor) -> bool:
    """Made while gradients were off. Asking such a view for its `grad_fn` may raise."""
    autograd = torch._C._autograd
    return tensor._base is not None and autograd._get_creation_meta(tensor) == autograd.CreationMeta.NO_GRAD_MODE
