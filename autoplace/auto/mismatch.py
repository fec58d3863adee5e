"""Notes on errors that come from tensors being on different devices, for someone who runs another person's script."""

from __future__ import annotations

import re
import sys
from types import FrameType

from torch import nn

from autoplace._torch import call_frames
from autoplace.interop import hooks as library_hooks

_MISMATCH = re.compile(r"same device|[Ii]nput type .* and weight type|Expected a '\w+' device type for generator")
_REPAIR = "autoplace: `autoplace run --repair`, or `enable(repair=True)`, moves tensors to where they are needed."
_OFFLOADING = (
    "autoplace: The likely cause is the script's own offloading or block swapping, since part of this model is on the "
    "CPU. Turn that off: autoplace pages the model by itself."
)


def explain(error: BaseException) -> None:
    """For an operator's error."""
    if _MISMATCH.search(str(error)) and _REPAIR not in getattr(error, "__notes__", ()):
        model = _outermost_model()
        if model is not None and _is_offloaded(model):
            error.add_note(_OFFLOADING)
        error.add_note(_REPAIR)


def _outermost_model() -> nn.Module | None:
    model = None
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if id(frame.f_code) in call_frames.CODES and isinstance(frame.f_locals.get("self"), nn.Module):
            model = frame.f_locals["self"]
        frame = frame.f_back
    return model


def _is_offloaded(model: nn.Module) -> bool:
    has_hooks = any(next(library_hooks.accelerate_hooks(part), None) for part in model.modules())
    return has_hooks or {weight.is_cpu for weight in model.parameters()} == {True, False}
