"""Makes `torch.autograd.grad` with respect to a copy give the whole gradient of its source, as on one device."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge

from autoplace import transfer
from autoplace._torch import autograd_api

IS_COPY = "autoplace copy"  # in the metadata of a copy's node


def origin_of(node: Any) -> tuple[Any, int]:
    """The node of the tensor that a copy stands for, and which of its results that is. Its source may be a copy too."""
    index = 0
    while node is not None and IS_COPY in node.metadata:
        node, index = next((edge for edge in reversed(node.next_functions) if edge[0] is not None), (None, 0))
    return node, index


@functools.cache
def install() -> None:
    """It stays, since a copy may outlive its model. A pass that names no copy is left as it is."""
    autograd_api.wrap_backward_passes(_run)


def _run(run: Callable[[tuple[Any, ...]], Any], inputs: tuple[Any, ...], accumulates: bool) -> Any:
    origins = tuple(map(_origin_or_itself, inputs))
    copies = {index for index, given in enumerate(inputs) if origins[index] is not given}
    for index in copies if accumulates else ():
        if isinstance(inputs[index], Tensor):
            inputs[index].retain_grad()
    gradients = run(origins)
    if accumulates or not copies:
        return gradients
    return tuple(
        transfer.send(gradient, _device_of(inputs[index])) if index in copies and gradient is not None else gradient
        for index, gradient in enumerate(gradients)
    )


def _device_of(given: Any) -> Any:
    return given.device if isinstance(given, Tensor) else autograd_api.device_at(given)


def _origin_or_itself(given: Any) -> Any:
    """`given` is a tensor, or its edge in the graph."""
    own: Any = given.grad_fn if isinstance(given, Tensor) else getattr(given, "node", None)
    if own is None or IS_COPY not in own.metadata:
        return given
    node, index = origin_of(own)
    return given if node is None else getattr(node, "variable", GradientEdge(node, index))
