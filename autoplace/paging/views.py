"""Views of a storage that has no memory at present. torch would refuse most, since it checks the storage's size."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autoplace._torch.storage_api import with_geometry
from autoplace._torch.tensor_api import span_of

# These only choose sizes, strides and an offset. The other views either check no size, or are rare.
ONLY_GEOMETRY = re.compile(
    r"t|transpose|permute|expand|slice|select|(un)?squeeze|split(_with_sizes)?|unbind|diagonal|unfold|as_strided"
)


def without_memory(op: Any, args: Sequence[Any], kwargs: dict[str, Any], nbytes: int) -> Any:
    """The view, worked out on a tensor without values. None if it would end beyond the storage's true `nbytes`."""
    tensor = args[0]
    offset = tensor.storage_offset()
    shape = op(with_geometry(_endless(), tensor.shape, tensor.stride(), offset), *args[1:], **kwargs)
    if op is torch.ops.aten.as_strided.default and shape.numel() and span_of(shape)[1] * tensor.element_size() > nbytes:
        return None
    if tensor.is_inference() != torch.is_inference_mode_enabled():  # a view is of the same kind as its base
        with torch.inference_mode(tensor.is_inference()):
            return _like(shape, tensor, offset)
    return _like(shape, tensor, offset)


def _like(shape: Any, tensor: Tensor, offset: int) -> Any:
    if isinstance(shape, list):
        return [_like(each, tensor, offset) for each in shape]
    return with_geometry(tensor, shape.shape, shape.stride(), shape.storage_offset() - offset)


@functools.cache
def _endless() -> Tensor:
    return torch.empty(1 << 56, dtype=torch.uint8, device="meta")
