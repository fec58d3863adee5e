"""`attach` and `detach`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Literal, TypeVar

import torch
from torch import nn

from autoplace._torch import module_api, proofs
from autoplace.components import components_of
from autoplace.device_map import MapSource, named_weights, read_map
from autoplace.devices import DeviceLike
from autoplace.interop import dispatch_hooks, hf_device_map, hub_kernels
from autoplace.links import check_links
from autoplace.runtime import weights
from autoplace.runtime.calls import hooks as module_hooks
from autoplace.runtime.modules.state import Site, site_of
from autoplace.runtime.options import Options, read_names, read_options
from autoplace.runtime.overrides import data_parallel, generation
from autoplace.runtime.overrides.kept_map import KeepsMap
from autoplace.runtime.overrides.methods import Entry, Method, check_methods, entry_names

Model = TypeVar("Model")


def attach(
    model: Model,
    device_map: Mapping[str, DeviceLike] | DeviceLike | MapSource | None = None,
    *,
    outputs: DeviceLike = "caller",
    skip_keys: Iterable[str] = (),
    methods: Iterable[str] = (),
    repair: Literal["auto", "always", "never"] = "auto",
    hooks: Literal["all", "boundaries"] = "all",
) -> Model:
    """Make tensors follow the weights of `model`, and return it. A second call replaces the first.

    Args:
        model: A module, a dict of modules or a diffusers pipeline.
        device_map: Where to put the weights first: a dict in which the longest dotted key wins, one device, or a
            `Plan`. Without it they stay where they are.
        outputs: Where results go: `"caller"` for the device of the inputs, `"stay"`, or a device.
        skip_keys: Names of arguments and keys that are never moved.
        methods: Methods that count as calls of the model, besides `forward`, `generate*`, `encode*` and `decode*`.
        repair: When to repair operators whose tensors are on different devices. `"auto"` stops watching library
            modules on one device once they have run clean.
        hooks: `"boundaries"` hooks only where the device changes now, so it needs a new `attach` after a move.

    Raises:
        PlacementError: The model, the map or an option cannot be used. Nothing has changed.
    """
    components = components_of(model)
    options = read_options(outputs, skip_keys, repair, hooks)
    options.require_support()
    if device_map is not None:
        proofs.MAPS.require()
    extra_methods = read_names("methods", methods)
    check_methods(list(components.values()), extra_methods)
    maps = {} if device_map is None else read_map(components, device_map)
    weights.check_loaded(components)
    devices = {weight.device for module in components.values() for _, weight in named_weights(module)}
    devices.update(device for part in maps.values() for device in part.values())
    check_links(devices | {options.outputs} if isinstance(options.outputs, torch.device) else devices)
    weights.place([(components[name], part) for name, part in maps.items()])
    for name, module in components.items():
        own_options = dataclasses.replace(options, device_map=maps.get(name), warned=set())
        _attach_component(module, name, own_options, extra_methods)
    return model


def detach(model: Model) -> Model:
    """Remove every trace of `attach` and return `model`. The weights stay where they are."""
    for component in components_of(model).values():
        _remove(list(component.modules()))
    return model


def _attach_component(model: nn.Module, name: str, options: Options, extra_methods: list[str]) -> None:
    modules = list(model.modules())
    if options.device_map is None:  # a part that was attached in its own right keeps its map and its options
        parts = [module for module in modules[1:] if (site := site_of(module)) and site.is_root]
        kept = {id(module) for part in parts for module in part.modules()} - {id(model)}
        modules = [module for module in modules if id(module) not in kept]
    _remove(modules)
    root = Site(model, options, name, is_root=True)
    root.dispatch_hooks = {module: removed for module in modules if (removed := dispatch_hooks.set_aside(module))}
    module_hooks.install(root)
    module_hooks.refresh(root)
    root.forward_names = root.parameter_names("forward")[1]
    for method in entry_names(model, extra_methods):
        Entry.install(model, method)
    for module in modules:
        if hasattr(type(module), generation.METHOD):
            generation.CompilesOnlyIfAsked.install(module, generation.METHOD)
    data_parallel.ExplainsRefusal.install(model, data_parallel.METHOD)
    if options.device_map is not None:
        KeepsMap.install(model, module_api.APPLY)
        root.earlier_hf_device_map = vars(model).get(hf_device_map.ATTRIBUTE)
        vars(model)[hf_device_map.ATTRIBUTE] = hf_device_map.describe(model)


def _remove(modules: list[nn.Module]) -> None:
    for module in modules:
        Method.uninstall_all(module)
        hub_kernels.unguard(module)
        site = site_of(module)
        if site is None:
            continue
        module_hooks.uninstall(module)
        if not site.is_root:
            continue
        dispatched = all(dispatch_hooks.still_right(*entry) for entry in site.dispatch_hooks.items())
        if site.options.device_map is not None:
            vars(module).pop(hf_device_map.ATTRIBUTE, None)
            if site.earlier_hf_device_map is not None and dispatched:
                vars(module)[hf_device_map.ATTRIBUTE] = site.earlier_hf_device_map
        if dispatched:
            for hooked, attributes in site.dispatch_hooks.items():
                vars(hooked).update(attributes)
