"""Placement inside a graph, in code that `torch.compile` can trace. It keeps no state."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from autoplace._torch import module_api
from autoplace.errors import PlacementError
from autoplace.runtime.modules.state import Site

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_DROPOUT_RATES = ("p", "dropout", "attention_dropout", "drop_prob")
_RECOMPUTED_DROPOUT = (
    "A split model with dropout and gradient checkpointing would get wrong gradients from one compiled graph. "
    "Compile each block instead, with block.compile(), or turn one of the two off."
)


def move_inputs(module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    site: Site | None = getattr(module, "_autoplace", None)
    if site is None or site.is_root:  # `run_entry` must see where the caller's inputs are
        return None
    return _at_home(site, module, args, kwargs)


def run_entry(site: Site, module: nn.Module, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    if torch.is_grad_enabled():
        _refuse_recomputed_dropout(module)
    destination: Any = site.options.outputs
    if destination == "caller":
        ordered = [kwargs[name] for name in site.forward_names if name in kwargs]
        devices = _devices([args, ordered, kwargs])
        destination = next((device for device in devices if device.type != "cpu"), devices[0] if devices else "stay")
    args, kwargs = _at_home(site, module, args, kwargs)
    result = function(*args, **kwargs)
    return result if isinstance(destination, str) else _moved(result, destination, site.skip_keys, scalars=True)


def _refuse_recomputed_dropout(model: nn.Module) -> None:
    """In a graph, torch rewinds the current device's generator for a recomputed draw, whichever device draws."""
    training = [module for module in model.modules() if module.training]
    if not any(getattr(module, "gradient_checkpointing", False) is True for module in model.modules()):
        return
    rates = [getattr(module, name, None) for module in training for name in _DROPOUT_RATES]
    devices = [weight.device for weight in model.parameters() if weight.device.type != "cpu"]
    if any(isinstance(rate, float) and rate > 0 for rate in rates) and any(each != devices[0] for each in devices):
        module_api.leave_graph(_RECOMPUTED_DROPOUT)
        raise PlacementError(_RECOMPUTED_DROPOUT)


def _at_home(site: Site, module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    home = _home(module)
    if home is None or home.type == "meta":
        return args, kwargs
    return _moved(args, home, site.skip_keys), _moved(kwargs, home, site.skip_keys)


def _home(module: nn.Module) -> torch.device | None:
    """Read from the weights, so that the graph is guarded on them."""
    for weight in module.parameters(recurse=False):
        return weight.device
    for buffer in module.buffers(recurse=False):
        return buffer.device
    devices = [weight.device for weight in (*module.parameters(), *module.buffers())]
    return devices[0] if devices and all(device == devices[0] for device in devices) else None


def _devices(value: Any) -> list[torch.device]:
    if isinstance(value, torch.Tensor):
        return [value.device]
    if isinstance(value, dict):
        value = list(value.values())
    return [device for item in value for device in _devices(item)] if isinstance(value, (tuple, list)) else []


def _moved(value: Any, device: torch.device, skip_keys: frozenset[str], scalars: bool = False) -> Any:
    if value is None or isinstance(value, (int, float, str)):
        return value
    if isinstance(value, torch.Tensor):
        stays = value.device == device or (not scalars and value.dim() == 0 and value.device.type == "cpu")
        return value if stays else value.to(device)
    if isinstance(value, (tuple, list)):
        items = [_moved(item, device, skip_keys, scalars) for item in value]
        if all(item is original for item, original in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        fields = dict(value.items())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        return value
    moved = {
        key: item if key in skip_keys else _moved(item, device, skip_keys, scalars) for key, item in fields.items()
    }
    if all(moved[key] is item for key, item in fields.items()):
        return value
    return moved if type(value) is dict else type(value)(**moved)
