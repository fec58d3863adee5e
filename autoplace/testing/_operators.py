"""Gives every ATen operator a kernel for the simulated devices."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from autoplace.testing import _copies, _fused, _streams
from autoplace.testing import _torch_private as private
from autoplace.testing._host_kernel import HostKernel
from autoplace.testing._machine import KIND

# These change only a tensor's geometry, so the CPU's kernel serves any device.
_GEOMETRY = {
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"),
    *("set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"),
}
# These have no CPU kernel of their own: they choose one by device, and know none for this backend.
_CHOOSE_BY_DEVICE = {"convolution", "_convolution", "convolution_backward"}
# These have a fused kernel beside a decomposition, whose temporaries a GPU would not allocate.
_FUSED_TOO = {"silu_backward", "mish_backward"}


def register(library: torch.library.Library, fallbacks: torch.library.Library) -> None:
    names = private.operators_with_kernel("CPU") - private.operators_with_kernel("CompositeImplicitAutograd")
    kernels = {name: _on_first_call(name) for name in names | _CHOOSE_BY_DEVICE | _FUSED_TOO} | _special_kernels()
    for name, kernel in kernels.items():
        library.impl(name, private.unobserved(kernel), private.BACKEND_KEY)
    for name, kernel in _composite_kernels().items():
        for key in (private.AUTOGRAD_KEY, private.BACKEND_KEY):  # inference mode skips the first
            library.impl(name, functools.partial(_below_function_modes, kernel), key)
    library.impl("_pin_memory", private.unobserved(_copies.pin), "CPU")
    library.impl("is_pinned", private.unobserved(_copies.is_pinned), "CPU")
    fallbacks.fallback(private.unobserved(_custom_operator), private.BACKEND_KEY)


def _on_first_call(name: str) -> private.Kernel:
    """A run uses few of the thousand operators, and reading their schemas takes time."""

    @functools.cache
    def build() -> private.Kernel:
        op = private.operator(name)
        return functools.partial(private.call_host_kernel, op) if name in _GEOMETRY else HostKernel(op)

    return lambda *args, **kwargs: build()(*args, **kwargs)


_kernel_for = functools.cache(HostKernel)


def _custom_operator(op: private.Operator, /, *args: Any, **kwargs: Any) -> Any:
    return _kernel_for(op)(*args, **kwargs)


def _below_function_modes(kernel: private.Kernel, /, *args: Any, **kwargs: Any) -> Any:
    with private.below():
        return kernel(*args, **kwargs)


def _special_kernels() -> dict[str, private.Kernel]:
    kernels: dict[str, private.Kernel] = {
        "copy_": _copies.copy_,
        "_to_copy": _copies.to_copy,
        "set_": lambda tensor: tensor.set_(tensor.new_empty(0)),
        "native_dropout": _dropout,
        "_efficientzerotensor": torch.zeros,
        "histc": HostKernel(private.operator("histc"), _histogram),
        "record_stream": _streams.record_stream,
        # There are no nested tensors here. This answer keeps nn.TransformerEncoder from making one.
        "_nested_tensor_from_mask_left_aligned": lambda tensor, mask: False,
    }
    for name in ("_softmax", "_log_softmax"):
        forward, backward = private.operator(name), private.operator(f"{name}_backward_data")
        kernels[name] = HostKernel(forward, functools.partial(_softmax, forward))
        kernels[f"{name}_backward_data"] = HostKernel(backward, functools.partial(_softmax_backward, backward))
    return kernels


def _composite_kernels() -> dict[str, private.Kernel]:
    return {
        "scaled_dot_product_attention": _fused.attention,
        "_thnn_fused_lstm_cell": _fused.lstm_cell,
        "_thnn_fused_gru_cell": _fused.gru_cell,
        "_has_compatible_shallow_copy_type": _can_swap_data,
    }


def _dropout(tensor: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """The CPU's kernel takes no generator, so it would draw from the host's stream."""
    if train is False:
        return tensor.clone(), torch.ones_like(tensor, dtype=torch.bool)
    mask = torch.empty_like(tensor, dtype=torch.bool).bernoulli_(1 - p)
    return tensor.mul(mask).mul_(0.0 if p == 1 else 1 / (1 - p)), mask


def _histogram(tensor: Tensor, *args: Any) -> Tensor:
    """Only an accelerator's kernel takes integers, and mixtures of experts count their tokens with it."""
    return torch.histc(tensor if tensor.is_floating_point() else tensor.double(), *args).to(tensor.dtype)


def _softmax(op: private.Operator, tensor: Tensor, dim: int, to_float: bool) -> Any:
    """Only an accelerator's softmax goes from half to float by itself."""
    return op(tensor.float() if to_float else tensor, dim, False)


def _softmax_backward(op: private.Operator, gradient: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Any:
    return op(gradient, output, dim, gradient.dtype).to(dtype)


def _can_swap_data(tensor: Tensor, data: Tensor) -> bool:
    """Lets `Module.to` keep Parameter objects, and so ties, as it does between the CPU and CUDA."""
    return all(x.device.type in ("cpu", KIND) and x.layout == torch.strided for x in (tensor, data))
