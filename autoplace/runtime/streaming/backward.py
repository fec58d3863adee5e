"""Keeps a graph from holding a block's weights on the device, and fetches them again for its backward."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autoplace._torch import tensor_api
from autoplace.runtime.streaming.schedule import Visit

_MODIFIED = "one of the variables needed for gradient computation has been modified by an inplace operation"


def saving_references(
    visit: Visit,
    swapped: list[tuple[Any, str, Any, Any]],
    refetch: Callable[[], Visit],
    rebuild: Callable[[Any, Visit], Tensor],
) -> torch.autograd.graph.saved_tensors_hooks:
    """The graph keeps these hooks, so they hold only numbers and host tensors."""
    copies = visit.upload.copies
    positions = {(copy.device, copy.data_ptr(), copy.dtype): index for index, copy in enumerate(copies) if copy.numel()}
    wrappers = {id(twin): host for _, _, host, twin in swapped if tensor_api.inner_tensors(twin) is not None}

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        if (host := wrappers.get(id(tensor))) is not None:
            return lambda: rebuild(host, refetch())
        if type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.requires_grad and tensor_api.has_memory(tensor):
            index = positions.get((tensor.device, tensor.untyped_storage().data_ptr(), tensor.dtype))
            if index is not None:
                geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
                return lambda: refetch().upload.copies[index].as_strided(*geometry)
        return functools.partial(_unchanged, tensor.detach(), tensor_api.version(tensor))

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved())


def _unchanged(tensor: Tensor, version: int | None) -> Tensor:
    """torch leaves this check to the hooks."""
    if tensor_api.version(tensor) != version:
        raise RuntimeError(f"{_MODIFIED}: a tensor of shape {list(tensor.shape)} in a streamed block.")
    return tensor


def lend(visit: Visit, positions: list[int], result: Tensor, refetch: Callable[[], Visit]) -> None:
    """Empty these copies when the visit ends, and refill them before the backward of what made `result`."""
    lent = [(index, visit.upload.copies[index]) for index in positions]
    visit.lent += [copy.untyped_storage() for _, copy in lent]

    def refill(gradients: object) -> None:
        again = refetch()
        for index, copy in lent:
            if copy.untyped_storage().nbytes() < copy.nbytes:
                copy.untyped_storage().resize_(copy.nbytes)
                copy.data.copy_(again.upload.copies[index])
                again.lent.append(copy.untyped_storage())

    assert result.grad_fn is not None
    result.grad_fn.register_prehook(refill)
