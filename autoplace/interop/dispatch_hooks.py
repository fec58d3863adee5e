"""Sets aside the hooks with which accelerate moves inputs, so that no tensor is sent twice."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn

from autoplace.devices import parse_device
from autoplace.interop.offloading import accelerate_hooks

_ATTRIBUTES = ("_hf_hook", "_old_forward", "forward")


def set_aside(module: nn.Module) -> dict[str, Any]:
    """Take accelerate's hook off, if all it does is move inputs. Returns the attributes that put it back."""
    attributes = vars(module)
    if "_hf_hook" not in attributes or not _only_moves_inputs(module):
        return {}
    forward = attributes.get("forward")
    if not isinstance(forward, functools.partial) or forward.func.__module__ != "accelerate.hooks":
        return {}  # another library has wrapped the hook and still calls it
    removed = {name: attributes.pop(name) for name in _ATTRIBUTES}
    original = removed["_old_forward"]
    if getattr(original, "__func__", None) is not type(module).forward:
        attributes["forward"] = original
    for name, value in list(attributes.items()):
        if getattr(value, "_accelerate_added_attribute", False) is True:  # `to` and `cuda`, which warn against moving
            removed[name] = attributes.pop(name)
    return removed


def still_right(module: nn.Module, removed: dict[str, Any]) -> bool:
    """Whether a hook that was set aside would send inputs to where the weights are now."""
    hook = removed.get("_hf_hook")
    target = getattr(hook, "execution_device", None)
    if target is None:
        return True
    weights = module.parameters(recurse=bool(getattr(hook, "place_submodules", False)))
    return all(weight.is_meta or weight.device == parse_device(target) for weight in weights)


def _only_moves_inputs(module: nn.Module) -> bool:
    return all(type(hook).__name__ == "AlignDevicesHook" and not hook.offload for hook in accelerate_hooks(module))
