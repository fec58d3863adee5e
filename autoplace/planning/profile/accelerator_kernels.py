"""Where the CPU would keep other tensors for backward than an accelerator does, take the accelerator's path."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from autoplace._torch import fake_api
from autoplace.hardware.attention_rule import Kernels, why_unfused
from autoplace.hardware.autocast_rules import widened_arguments
from autoplace.hardware.devices import accelerator_type
from autoplace.planning.profile.fake_ops import ShapesOnly


class Address:
    """What `data_ptr()` gives. Libraries ask whether it is aligned before they choose a kernel, and a GPU's is.

    It answers nothing else and is no number, so a raw kernel cannot be launched on it.
    """

    is_only_checked = False

    def __mod__(self, alignment: int) -> int:
        self.is_only_checked = True
        return 0

    def __eq__(self, other: object) -> bool:
        raise TypeError("A tensor has no address while it is planned.")


class AcceleratorKernels(TorchFunctionMode):
    def __init__(self, shapes: ShapesOnly, kernels: Kernels) -> None:
        super().__init__()
        self.shapes, self.kernels = shapes, kernels
        self.unfused: dict[str, None] = {}  # why attention took the math kernel
        self._address: Address | None = None
        self._is_for_cuda = accelerator_type() == "cuda" and fake_api.has_cuda_kernels()

    @property
    def wanted_an_address(self) -> bool:
        """Whether the latest address was asked for to be used, and not only to check its alignment."""
        return self._address is not None and not self._address.is_only_checked

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.is_autocast_enabled("cpu"):
            args, kwargs = widened_arguments(getattr(func, "__name__", ""), args, kwargs)
        if func is functional.scaled_dot_product_attention:
            return self._attention(*args, **kwargs)
        if func in (functional.rms_norm, torch.rms_norm) and self._is_for_cuda:
            return self._rms_norm(*args, **kwargs)
        if func in (Tensor.numpy, Tensor.__array__):
            args = self.shapes.values_of(args[0]), *args[1:]
        if func is Tensor.data_ptr and self.shapes.made(args[0]):
            self._address = Address()
            return self._address
        return _STAND_INS.get(func, func)(*args, **kwargs)

    def _rms_norm(
        self, input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
    ) -> Any:
        if self.shapes.made(input) and (weight is None or weight.dtype == input.dtype):
            # It reads, writes and saves as much as layer norm does, which the CPU fuses too.
            return torch.native_layer_norm(input, normalized_shape, weight, None, 1e-6)[0]
        return functional.rms_norm(input, list(normalized_shape), weight, eps)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        dtype = query.dtype
        if torch.is_autocast_enabled("cpu") and dtype != torch.float64:
            dtype = torch.get_autocast_dtype("cpu")
        if (reason := why_unfused(query, key, dtype, attn_mask is not None, self.kernels)) is None:
            if self._is_for_cuda and attn_mask is not None and attn_mask.requires_grad:
                # CUDA's fused kernel gives a bias its gradient. The CPU's would leave that to the math kernel.
                query, attn_mask = _WithBias.apply(query, attn_mask, key.size(-2)), attn_mask.detach()
            # The CPU's fused kernel has no dropout.
            return functional.scaled_dot_product_attention(query, key, value, attn_mask, 0.0, *args, **kwargs)
        self.unfused[reason] = None
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.zeros_like(attn_mask, dtype=dtype).masked_fill_(~attn_mask, float("-inf"))
        with torch.autocast("cpu", enabled=False):
            inputs = (tensor.to(dtype) for tensor in (query, key, value))
            return fake_api.MATH_ATTENTION(*inputs, attn_mask, dropout_p, *args, **kwargs)[0]


class _WithBias(torch.autograd.Function):
    """Passes the query on, and in backward makes the bias's gradient at the size of the scores."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, bias: Tensor, keys: int) -> Tensor:
        ctx.bias_shape, ctx.keys = bias.shape, keys
        return query.view_as(query)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, gradient.new_zeros(*gradient.shape[:-1], ctx.keys).sum_to_size(ctx.bias_shape), None


def _multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    """The mode does not see the attention inside this function."""
    call = inspect.signature(functional.multi_head_attention_forward).bind(*args, **kwargs)
    if not call.arguments.get("need_weights", True):
        call.arguments["dropout_p"] = 0.0
    return functional.multi_head_attention_forward(*call.args, **call.kwargs)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """An accelerator keeps a mask of bytes, and the CPU one of floats."""
    if training and 0 < p < 1 and not inplace:
        return torch.native_dropout(input, p, True)[0]
    return functional.dropout(input, p, training, inplace)


_STAND_INS: dict[Callable[..., Any], Callable[..., Any]] = {
    functional.multi_head_attention_forward: _multi_head_attention,
    functional.dropout: _dropout,
}
