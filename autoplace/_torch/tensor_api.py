"""Version counters, views and the parts of tensor subclasses."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import torch

from autoplace._torch.support import find

share_memory: Callable[[torch.Tensor, torch.Tensor], bool] = find("torch._C:_is_alias_of")
# For a tensor that is known to have one.
known_version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")


def version(tensor: torch.Tensor) -> int | None:
    """A number that every write raises. Inference tensors have none."""
    return None if tensor.is_inference() else tensor._version


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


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


def has_memory(tensor: torch.Tensor) -> bool:
    """Not a sparse tensor, nor the wrapper of a transform."""
    is_wrapper = _is_transformed(tensor) or _is_functional(tensor)
    return tensor.layout == torch.strided and not tensor.is_nested and not is_wrapper


_is_transformed = find("torch._C._functorch:is_functorch_wrapped_tensor")
_is_functional = find("torch:_is_functional_tensor")
