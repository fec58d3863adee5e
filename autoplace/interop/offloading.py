"""Hooks of other libraries that fetch a module's weights as it runs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from autoplace.devices import existing_device


def execution_device(module: nn.Module) -> tuple[torch.device, bool] | None:
    """Where an offloaded module computes, and whether its descendants are fetched with it."""
    attributes = vars(module)
    if "_hf_hook" in attributes:
        for hook in accelerate_hooks(module):
            if getattr(hook, "offload", False) is True and hook.execution_device is not None:
                return existing_device(hook.execution_device), bool(hook.place_submodules)
            if type(hook).__name__ == "CpuOffload":
                return existing_device(hook.execution_device), True
    if "_diffusers_hook" in attributes:
        hook = attributes["_diffusers_hook"].get_hook("group_offloading")
        if hook is not None:
            return existing_device(hook.group.onload_device), True
    return None


def accelerate_hooks(module: nn.Module) -> Iterator[Any]:
    pending = [vars(module)["_hf_hook"]] if "_hf_hook" in vars(module) else []
    while pending:
        hook = pending.pop()
        if hasattr(hook, "hooks"):
            pending.extend(hook.hooks)
        else:
            yield hook


def offloaded_weights(model: nn.Module) -> set[int]:
    """The ids of the weights whose place is an offloading hook's business."""
    found: set[int] = set()
    for module in model.modules():
        if offloaded := execution_device(module):
            found.update(map(id, module.parameters(recurse=offloaded[1])))
            found.update(map(id, module.buffers(recurse=offloaded[1])))
    return found
