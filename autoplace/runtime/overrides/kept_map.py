"""Lets a device map survive the `.to(device)` of a trainer."""

from typing import Any

from autoplace import streaming
from autoplace.hardware.devices import is_accelerator
from autoplace.interop.quantised import bring_scales
from autoplace.runtime import conversion, weights
from autoplace.runtime.diagnostics import messages
from autoplace.runtime.modules.state import state_of
from autoplace.runtime.overrides.before_call import WakesFirst
from autoplace.runtime.overrides.method import Method
from autoplace.runtime.overrides.streamed import blocks_of


class KeepsMap(Method):
    """Stands in for the method that every `.to()` and `.cuda()` ends in, a parent's too."""

    def __call__(self, /, convert: conversion.Convert, *args: Any, **kwargs: Any) -> Any:
        module, state = self._module, state_of(self._module)
        device_map = state and state.options.device_map
        asked, blocks = conversion.read(convert), blocks_of(module)
        for block in blocks:
            block.bring_residents_in_line()
        if state is None or not device_map or not is_accelerator(asked.device):
            accelerator = next(filter(is_accelerator, (device_map or {}).values()), None)
            if accelerator and conversion.goes_to_host(convert, accelerator):
                WakesFirst.install_on(module)
                for block in blocks:
                    block.parked = True
            self._original()(convert, *args, **kwargs)
            for each in module.modules():
                bring_scales(each)
            if state and blocks:
                streaming.pin(blocks, state.options.pin)  # a new type means new memory
            return module
        if set(device_map.values()) != {asked.device}:
            messages.warn_of_kept_map(state, asked.device)
        if weights.unloaded(module):  # as for `to_empty`, which gives them memory
            self._original()(convert, *args, **kwargs)
        if not asked.only_moves:
            self._original()(asked.without_moving)
        weights.place([(module, device_map)], {key for block in blocks for key in block.streamed})
        for block in blocks:
            block.parked = False
        WakesFirst.uninstall_from(module)
        streaming.pin(blocks, state.options.pin)
        return module
