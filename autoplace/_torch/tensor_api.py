"""Version counters, views and the parts of tensor subclasses."""

import operator
from collections.abc import Callable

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
