"""Where a running `nn.TransformerEncoder` would have put zeros, had no function mode been on.

In evaluation, torch drops the padding, and puts zeros in its place after the last layer. A mode turns that off.
"""

from collections.abc import Iterable
from types import FrameType

import torch
from torch import Tensor, nn

_FORWARD = nn.TransformerEncoder.forward.__code__


def padding_after(layer: nn.Module, frames: Iterable[FrameType]) -> Tensor | None:
    """True at the positions to clear in the result of a layer that is just returning. None if there are none."""
    known = next((frame.f_locals for frame in frames if frame.f_code is _FORWARD), None)
    if known is None or "has_torch_function" not in known.get("why_not_sparsity_fast_path", ""):
        return None
    if known["self"].layers[-1] is not layer:
        return None
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in known["tensor_args"]):
        return None
    padding: Tensor = known["src_key_padding_mask"].bool()
    return padding
