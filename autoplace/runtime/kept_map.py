"""Lets a device map survive the `.to(device)` of a trainer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from autoplace.devices import is_accelerator
from autoplace.interop.quantised import bring_scales
from autoplace.runtime import notes, weights
from autoplace.runtime.methods import Method
from autoplace.runtime.site import site_of

Convert = Callable[[torch.Tensor], torch.Tensor]


class KeepsMap(Method):
    """Stands in for the method that every `.to()` and `.cuda()` ends in, a parent's too."""

    def __call__(self, /, convert: Convert, *args: Any, **kwargs: Any) -> Any:
        module, site = self._module, site_of(self._module)
        device_map = site and site.options.device_map
        # The conversion is a closure, so what it does is learned by trying it.
        single = convert(torch.empty(0, 2, 2, 2, dtype=torch.float32, device="cpu"))
        if site is None or not device_map or not is_accelerator(single.device):
            self._original()(convert, *args, **kwargs)
            for each in module.modules():
                bring_scales(each)
            return module
        if set(device_map.values()) != {single.device}:
            notes.warn_of_kept_map(site, single.device)
        if weights.unloaded(module):  # as for `to_empty`, which gives them memory
            self._original()(convert, *args, **kwargs)
        double = convert(torch.empty(0, dtype=torch.float64, device="cpu"))
        if single.dtype == double.dtype:
            self._original()(lambda tensor: tensor.to(single.dtype) if _has_fractions(tensor) else tensor)
        if single.stride(1) == 1:
            self._original()(lambda t: t.to(memory_format=torch.channels_last) if t.dim() == 4 else t)
        weights.place([(module, device_map)])
        return module


def _has_fractions(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
