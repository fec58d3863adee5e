"""The attribute from which `Trainer` and `Accelerator.prepare` learn not to move or replicate a model."""

import torch
from torch import nn

from autoplace.components import join

ATTRIBUTE = "hf_device_map"


def describe(model: nn.Module) -> dict[str, int | torch.device]:
    """The coarsest map without overlaps that says where the weights are.

    The host is written as a `torch.device`. To peft and transformers the string "cpu" means offloaded: they would
    dispatch the model again, and look for its weights in hooks.
    """
    entries = _entries(model, "", set())
    return {name: device if device.index is None else device.index for name, device in entries.items()}


def _entries(module: nn.Module, path: str, ancestors: set[int]) -> dict[str, torch.device]:
    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    entries = {join(path, name): weight.device for name, weight in own}
    ancestors = ancestors | {id(module)}
    for name, child in module.named_children():
        if id(child) not in ancestors:
            entries |= _entries(child, join(path, name), ancestors)
    devices = set(entries.values())
    return {path: devices.pop()} if len(devices) == 1 else entries
