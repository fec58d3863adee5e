"""Where the CPU would keep other tensors for backward than an accelerator does, take the accelerator's path."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# An accelerator's autocast runs these in float32, and the CPU's does not.
_FLOAT32 = {
    *(functional.layer_norm, functional.rms_norm, functional.group_norm, functional.interpolate),
    *(functional.softmax, functional.log_softmax, functional.softplus, Tensor.__pow__),
    *(getattr(owner, name) for owner in (torch, Tensor) for name in ("softmax", "log_softmax", "pow", "exp", "log")),
}


class AcceleratorKernels(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FLOAT32 and torch.is_autocast_enabled("cpu") and kwargs.get("dtype") is None:
            args, kwargs = list(map(_widened, args)), {name: _widened(value) for name, value in kwargs.items()}
        return _STAND_INS.get(func, func)(*args, **kwargs)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16) else value


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, dropout_p: float = 0.0, *args: Any, **kwargs: Any
) -> Tensor:
    """The CPU's fused kernel has no dropout."""
    return functional.scaled_dot_product_attention(query, key, value, attn_mask, 0.0, *args, **kwargs)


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
    functional.scaled_dot_product_attention: _attention,
    functional.multi_head_attention_forward: _multi_head_attention,
    functional.dropout: _dropout,
}
