"""Quantised weights and adapters: what they take up, and what they keep where `Module.to` does not look."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from autoplace._torch import tensor_api


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(recurse=False, remove_duplicate=False)
    yield from module.named_buffers(recurse=False, remove_duplicate=False)


def stored_bytes(tensor: Tensor) -> int:
    """The data and its scales."""
    if (inner := tensor_api.inner_tensors(tensor)) is not None:
        return sum(stored_bytes(part) for part in inner if part is not None)
    if _is_4bit(tensor):
        return _4bit_bytes(tensor)
    if _is_int8(tensor):
        return tensor.numel() + 4 * tensor.shape[0]  # a float32 scale for each row
    if tensor.is_sparse:
        entries = tensor.detach().coalesce()
        return entries.indices().nbytes + entries.values().nbytes
    return tensor.numel() * tensor.element_size()


def is_packed(tensor: Tensor) -> bool:
    """Whether only the library that made this weight can compute with it."""
    return tensor_api.inner_tensors(tensor) is not None or _is_4bit(tensor) or _is_int8(tensor)


def logical_shape(tensor: Tensor) -> torch.Size:
    state = getattr(tensor, "quant_state", None)
    return tensor.shape if state is None else torch.Size(state.shape)


def is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def adapter_tensors(model: nn.Module) -> set[int]:
    """The ids of the tensors that peft added."""
    found: set[int] = set()
    for module in model.modules():
        for name in getattr(type(module), "adapter_layer_names", ()):
            if isinstance(adapter := getattr(module, name, None), nn.Module):
                found.update(map(id, [*adapter.parameters(), *adapter.buffers()]))
    return found


# bitsandbytes packs a weight when it first moves to a device. Both kinds are counted as they will be then.


def _is_4bit(tensor: Tensor) -> bool:
    return hasattr(tensor, "bnb_quantized")


def _is_int8(tensor: Tensor) -> bool:
    return not getattr(tensor, "has_fp16_weights", True)


def _4bit_bytes(weight: Any) -> int:
    count = logical_shape(weight).numel()
    blocks = math.ceil(count / weight.blocksize)
    # With compressed statistics the scales take a byte each, and have scales, a code book and an offset of their own.
    scales = blocks + 4 * (math.ceil(blocks / 256) + 256 + 1) if weight.compress_statistics else 4 * blocks
    return math.ceil(count / 2) + int(scales) + 4 * 16


def bring_scales(module: nn.Module) -> None:
    """After a move, bring bitsandbytes' 8-bit data and scales to the weight.

    It keeps them on the weight until the first call and on `module.state` afterwards, and every call points the weight
    at that data again.
    """
    if "state" not in vars(module) or not hasattr(weight := getattr(module, "weight", None), "SCB"):
        return
    assert weight is not None
    for holder in (weight, module.state):
        attributes = vars(holder)
        if attributes.get("CB") is not None:
            data = attributes["CB"]
            attributes["CB"] = weight.data if weight.dtype == data.dtype else data.to(weight.device)
        if attributes.get("SCB") is not None:
            attributes["SCB"] = attributes["SCB"].to(weight.device)
