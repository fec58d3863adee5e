"""Keeps a graph from holding a block's weights on the device, and fetches them again for its backward.

While a block runs, saved-tensor hooks store a reference in place of each weight. The reference holds the host memory
that the forward pass used, so backward is right even if the module has been given other weights since. Autograd keeps
the hooks as long as the graph, so they must not hold anything on the device.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autoplace import transfer
from autoplace._torch import autograd_api, checkpoint_api, tensor_api
from autoplace.interop.quantised import with_tensors
from autoplace.streaming.order import Visit, view_key
from autoplace.streaming.twins import Twins, twin_of

Refetch = Callable[[list[Tensor]], Visit]  # uploads these host tensors, unless they are on the device
Saved = Callable[[], Tensor]

_MODIFIED = "one of the variables needed for gradient computation has been modified by an inplace operation"


class Saver:
    """The hooks for one visit. Whatever is not a weight goes on to the hooks that were there before."""

    def __init__(self, visit: Visit, refetch: Refetch, twins: Twins | None = None) -> None:
        self._sources, self._refetch, self._visit = visit.sources, refetch, weakref.ref(visit)
        self._twins = weakref.ref(twins) if twins else lambda: None
        self._outer = checkpoint_api.saved_tensor_hooks(True)

    def hooks(self) -> torch.autograd.graph.saved_tensors_hooks:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack)

    def _pack(self, tensor: Tensor) -> Saved:
        """What the graph keeps in place of `tensor`: a function that gives it back.

        A quantised weight, a plain weight and a view of one are each fetched again in their own way. Anything else goes
        to the caller's hooks, or is kept as it is.
        """
        visit, twins = self._visit(), self._twins()
        swap = twins.by_id.get(id(tensor)) if twins else None
        if swap is not None and tensor_api.inner_tensors(tensor) is not None:
            on_host = _as_it_is_now(swap.host)
            return lambda: twin_of(on_host, self._fetch())
        index = None if visit is None or tensor.requires_grad else visit.index_of(tensor)
        is_weight = swap is not None and type(tensor) in tensor_api.PLAIN and not tensor.requires_grad
        if visit is not None and index is not None and tensor.dtype == self._sources[index].dtype:
            version = tensor_api.known_version(self._sources[index]) + (twins.writes_to(index) if twins else 0)
            geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
            saved: Saved = functools.partial(self._view, index, version, geometry)
            if swap is None or not is_weight:
                return saved
            return functools.partial(self._weight, swap.host, id(tensor), tensor.device, saved)
        if swap is not None and is_weight:
            return functools.partial(self._weight, swap.host, id(tensor), tensor.device, None)
        if self._outer is not None:
            pack, unpack = self._outer
            return functools.partial(unpack, pack(tensor))
        return functools.partial(_unchanged, tensor.detach(), tensor_api.version(tensor))

    def _view(self, index: int, version: int, geometry: tuple[Any, ...]) -> Tensor:
        """A view of a weight, on the device again."""
        if self._running() is None and tensor_api.known_version(self._sources[index]) != version:
            raise RuntimeError(f"{_MODIFIED}: a streamed weight of shape {list(self._sources[index].shape)}.")
        return self._fetch().copies[index].as_strided(*geometry)

    def _weight(self, host: Tensor, twin: int, device: torch.device, as_view: Saved | None) -> Tensor:
        """A weight that the graph saved whole, on the device again.

        Unlike a view, it follows a later `weight.data = other`, as it would on one device.
        """
        if (twins := self._running()) is not None:
            return twins.by_id[twin].twin.detach()  # type: ignore[no-any-return]
        if as_view is not None and view_key(host) in map(view_key, self._sources):
            return as_view()
        return transfer.send(host.detach(), device)

    def _running(self) -> Twins | None:
        """The twins, if this is a backward pass inside the block's own call."""
        twins = self._twins()
        return twins if twins is not None and twins.is_running else None

    def _fetch(self) -> Visit:
        """The visit that backward needs.

        With `create_graph=True` the running node saves the weights once more, so it gets hooks of its own.
        """
        visit = self._refetch(self._sources)
        builds_a_graph = torch.is_grad_enabled() and autograd_api.backward_pass() != -1  # as with `create_graph`
        if builds_a_graph and checkpoint_api.may_add_hooks():
            autograd_api.hook_rest_of_node(Saver(visit, self._refetch)._pack, _unpack)
        return visit


def _as_it_is_now(wrapper: Tensor) -> Tensor:
    """A quantised weight that keeps its present parts, whatever the original is given later."""
    with transfer.outside_the_model():
        return with_tensors(wrapper, Tensor.detach)  # type: ignore[no-any-return]


def _unpack(saved: Saved) -> Tensor:
    return saved()


def _unchanged(tensor: Tensor, version: int | None) -> Tensor:
    """Raise if the tensor was written after it was saved. torch leaves this check to the hooks."""
    if tensor_api.version(tensor) != version:
        raise RuntimeError(f"{_MODIFIED}: a tensor of shape {list(tensor.shape)} in a streamed block.")
    return tensor


def lend(visit: Visit, positions: list[int], result: Tensor, refetch: Refetch) -> None:
    """Empty these copies when the visit ends, and refill them before the backward of what made `result`.

    This is for layers that hand their weight to backward in a plain attribute, where no hook sees it.
    """
    lent, sources = [(index, visit.copies[index]) for index in positions], visit.sources
    visit.lent += [copy.untyped_storage() for _, copy in lent]

    def refill(gradients: object) -> None:
        again = refetch(sources)
        for index, copy in lent:
            if copy.untyped_storage().nbytes() < copy.nbytes:
                copy.untyped_storage().resize_(copy.nbytes)
                copy.data.copy_(again.copies[index])
                again.lent.append(copy.untyped_storage())

    assert result.grad_fn is not None
    result.grad_fn.register_prehook(refill)
