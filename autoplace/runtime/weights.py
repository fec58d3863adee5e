"""Puts weights where a map says: all of them, or none."""

import contextlib
from collections.abc import Collection, Mapping

import torch
from torch import nn

from autoplace import transfer
from autoplace._torch import module_api
from autoplace.errors import DoesNotFitError, PlacementError
from autoplace.hardware.devices import CPU, has_windows_driver
from autoplace.interop.hooks import offloaded_weights
from autoplace.interop.quantised import bring_scales
from autoplace.structure.components import join
from autoplace.structure.device_map import DeviceMap, destinations, named_weights
from autoplace.text.lists import abridge

# One module's weights, each by its key, and a device for it.
_Step = tuple[nn.Module, dict[str, torch.device]]


def unloaded(model: nn.Module, prefix: str = "") -> list[str]:
    empty = {name: weight for name, weight in named_weights(model, prefix) if weight.is_meta}
    offloaded = offloaded_weights(model) if empty else set()
    return [name for name, weight in empty.items() if id(weight) not in offloaded]


def check_loaded(components: Mapping[str, nn.Module]) -> None:
    for component, model in components.items():
        if names := unloaded(model, component):
            raise PlacementError(
                f"These weights are on the meta device and hold no values: {abridge(names)}. Load them first, "
                "for a large model with from_pretrained(path, device_map=...), and then call attach."
            )


def place(models: list[tuple[nn.Module, DeviceMap]], streamed: Collection[int] = ()) -> None:
    """The weights whose ids are in `streamed` go to the host, whatever the map says."""
    steps = [step for model, device_map in models for step in _steps(model, device_map, streamed)]
    steps.sort(key=lambda step: set(step[1].values()) != {CPU})  # make room first
    ties = _ties([module for model, _ in models for module in model.modules()]) if steps else []
    way_back: list[_Step] = []
    if steps:
        _return_cached_memory()
    try:
        for module, targets in steps:
            own = _own_weights(module)
            way_back.append((module, {key: own[key].device for key in targets}))
            del own
            _move(module, targets)
    except BaseException as error:
        for step in reversed(way_back):
            _move(*step)
        if not isinstance(error, torch.OutOfMemoryError):
            raise
        devices = " or ".join(sorted({str(device) for device in targets.values()}))
        raise DoesNotFitError(
            f"{devices} ran out of memory while the weights were moving, and they are back where they were. "
            "Send fewer modules there, or let autoplace.plan choose the map."
        ) from error
    finally:
        for (first_store, first_key), *others in ties:  # torch replaces buffers, which unties them
            for store, key in others:
                store[key] = first_store[first_key]
    if steps:
        _return_cached_memory()


def _return_cached_memory() -> None:
    """Under Windows' driver, give back what torch has cached on the devices, since a plan counts that as free.

    Elsewhere torch does so when an allocation fails. There none fails: it lands in the host's RAM, and slows each step.
    """
    if has_windows_driver() and torch.accelerator.is_available():
        torch.accelerator.empty_cache()


def _steps(model: nn.Module, device_map: DeviceMap, streamed: Collection[int]) -> list[_Step]:
    wanted, offloaded = destinations(model, device_map), offloaded_weights(model)
    wanted |= {name: CPU for name, weight in named_weights(model) if id(weight) in streamed} if streamed else {}
    steps = []
    for path, module in model.named_modules():
        own = {key: weight for key, weight in _own_weights(module).items() if id(weight) not in offloaded}
        if targets := {key: wanted[join(path, key)] for key in own if own[key].device != wanted[join(path, key)]}:
            steps.append((module, targets))
    return steps


def _own_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    return {key: weight for store in module_api.stores(module) for key, weight in store.items() if weight is not None}


def _ties(modules: list[nn.Module]) -> list[list[tuple[module_api.Store, str]]]:
    holders: dict[int, list[tuple[module_api.Store, str]]] = {}
    for module in modules:
        for store in module_api.stores(module):
            for key, weight in store.items():
                if weight is not None:
                    holders.setdefault(id(weight), []).append((store, key))
    return [group for group in holders.values() if len(group) > 1]


def _move(module: nn.Module, targets: dict[str, torch.device]) -> None:
    own = _own_weights(module)
    gradients = [(own[key].grad, device) for key, device in targets.items() if isinstance(own[key], nn.Parameter)]
    devices = {id(own[key]): device for key, device in targets.items()}
    devices |= {id(gradient): device for gradient, device in gradients if gradient is not None}
    with transfer.outside_the_model():  # a weight that moved in inference mode could never be trained again
        module_api.apply_to_own(module, lambda x: _sent(x, devices[id(x)]) if id(x) in devices else x)
        bring_scales(module)


def _sent(weight: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A weight that was made in inference mode has no version counter, and cannot take data that expects one."""
    is_inference = not nn.parameter.is_lazy(weight) and weight.is_inference()
    with torch.inference_mode() if is_inference else contextlib.nullcontext():
        return transfer.send(weight, device)
