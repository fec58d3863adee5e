"""Lets a device map survive the `.to(device)` of a trainer."""

from collections.abc import Callable
from typing import Any

import torch

from autoplace.devices import is_accelerator
from autoplace.interop.quantised import bring_scales
from autoplace.runtime import weights
from autoplace.runtime.diagnostics import messages
from autoplace.runtime.modules.state import state_of
from autoplace.runtime.overrides.method import Method
from autoplace.runtime.streaming import setup as streaming

Convert = Callable[[torch.Tensor], torch.Tensor]


class KeepsMap(Method):
    """Stands in for the method that every `.to()` and `.cuda()` ends in, a parent's too."""

    def __call__(self, /, convert: Convert, *args: Any, **kwargs: Any) -> Any:
        module, state = self._module, state_of(self._module)
        device_map = state and state.options.device_map
        # The conversion is a closure, so what it does is learned by trying it. MPS refuses even an empty float64.
        single = convert(torch.empty(0, dtype=torch.float32, device="cpu"))
        blocks = streaming.blocks_of(module)
        if state is None or not device_map or not is_accelerator(single.device):
            if blocks and convert(torch.empty(0, device=blocks[0].device)).is_cpu:
                for block in blocks:
                    block.parked = True
            self._original()(convert, *args, **kwargs)
            for each in module.modules():
                bring_scales(each)
            if state and blocks:
                streaming.pin(blocks, state.options.pin)  # a new type means new memory
            return module
        if set(device_map.values()) != {single.device}:
            messages.warn_of_kept_map(state, single.device)
        if weights.unloaded(module):  # as for `to_empty`, which gives them memory
            self._original()(convert, *args, **kwargs)
        if single.dtype == convert(torch.empty(0, dtype=torch.float16, device="cpu")).dtype:
            self._original()(lambda tensor: tensor.to(single.dtype) if _has_fractions(tensor) else tensor)
        for rank, layout in ((4, torch.channels_last), (5, torch.channels_last_3d)):
            if _puts_channels_last(convert, rank):
                self._original()(lambda t, rank=rank, to=layout: t.to(memory_format=to) if t.dim() == rank else t)
        weights.place([(module, device_map)], {key for block in blocks for key in block.streamed})
        for block in blocks:
            block.parked = False
        streaming.pin(blocks, state.options.pin)
        return module


def _has_fractions(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _puts_channels_last(convert: Convert, rank: int) -> bool:
    try:
        return convert(torch.empty(0, *[2] * (rank - 1), dtype=torch.float32, device="cpu")).stride(1) == 1
    except RuntimeError:  # the layout is that of the other rank
        return False
