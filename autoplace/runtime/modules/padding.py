"""Gives a split `nn.TransformerEncoder` the values that one device gives at padded positions.

In evaluation, torch drops the padding, and puts zeros in its place after the last layer. It does not while operator
repair watches, as that does in a module which spans devices.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

_SIGNATURE = inspect.signature(nn.TransformerEncoder.forward)


def as_on_one_device(encoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
    given = _SIGNATURE.bind(encoder, *args, **kwargs).arguments
    padding = given.get("src_key_padding_mask")
    if padding is None or given.get("mask") is not None or not _drops_padding(encoder, given["src"]):
        return result
    padding = padding.to(result.device).bool()
    padding = padding & (padding[:, 1:] >= padding[:, :-1]).all()  # only if it all lies at the ends
    filler = torch.zeros_like(result[:1, :1])
    if (norm := getattr(encoder, "norm", None)) is not None:
        filler = norm.forward(filler)  # its hooks have run
    return torch.where(padding[..., None], filler.to(result.device), result)


def _drops_padding(encoder: Any, source: Tensor) -> bool:
    first = encoder.layers[0]
    is_fast = torch.backends.mha.get_fastpath_enabled() and getattr(encoder, "use_nested_tensor", False)
    if not is_fast or first.training or source.dim() != 3 or source.is_nested or torch.is_autocast_enabled():
        return False
    return not (torch.is_grad_enabled() and any(x.requires_grad for x in (source, *first.parameters())))
