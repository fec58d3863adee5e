"""Attaching a model for a script that never asked for it, and keeping that out of the files that it saves."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from autoplace.interop import hf_device_map
from autoplace.paging.pager import Patches
from autoplace.runtime import adapters
from autoplace.runtime import attach as runtime
from autoplace.runtime.modules.state import state_of
from autoplace.runtime.options import read_options
from autoplace.runtime.overrides.entries import Entry
from autoplace.runtime.repair import everywhere
from autoplace.structure.device_map import DeviceMap

_CHILDREN = "_modules"


def attach(model: nn.Module, device_map: DeviceMap | None) -> None:
    """With `repair="everywhere"`. A model that the script has attached keeps its options."""
    state = state_of(model)
    if state is not None and state.root:
        options = state.options
    else:
        options = dataclasses.replace(read_options("caller", (), "auto", "all", 0), is_implicit=True)
    options = dataclasses.replace(options, everywhere=everywhere.can_start())
    methods = [name for name, value in vars(model).items() if isinstance(value, Entry)]
    had_map = hf_device_map.ATTRIBUTE in vars(model)
    runtime.place_and_hook({"": model}, options, methods, {} if device_map is None else {"": device_map}, False, False)
    if not had_map:  # libraries would refuse to give the model a device
        vars(model).pop(hf_device_map.ATTRIBUTE, None)
    state = state_of(model)
    assert state is not None
    state.options.first_time("kept map")  # the script's own `.to(device)` is no mistake


def keep_out_of_files(patches: Patches, homes: Mapping[torch.device, torch.device]) -> None:
    """Saved files are then as one device would have written them. `homes` says which device each card stands for."""

    def tag(_: object, original: Callable[[Any], str], storage: Any) -> str:
        name = original(storage)
        return next((str(home) for card, home in homes.items() if str(card) == name), name)

    patches.guard(torch.serialization, "location_tag", tag)
    patches.guard(nn.Module, "__reduce_ex__", _reduce)


def _reduce(_: object, original: Callable[..., Any], module: nn.Module, protocol: int) -> Any:
    reduced, state = original(module, protocol), state_of(module)
    is_ours = adapters.is_kept(module) or (state is not None and state.options.is_implicit)
    is_for_a_copy = sys._getframe(2).f_globals is vars(copy)
    if not is_ours or is_for_a_copy or len(reduced) < 3 or not isinstance(reduced[2], dict):
        return reduced
    # Detach a stand-in that has the same attributes, and no children.
    attributes, stand_in = reduced[2], nn.Module()
    vars(stand_in).update({name: copy.copy(x) if "hooks" in name else x for name, x in attributes.items()})
    vars(stand_in)[_CHILDREN] = {}
    adapters.let_go(stand_in)
    runtime.detach(stand_in)
    plain = {name: value for name, value in vars(stand_in).items() if name in attributes}
    return (*reduced[:2], plain | {_CHILDREN: attributes[_CHILDREN]}, *reduced[3:])
