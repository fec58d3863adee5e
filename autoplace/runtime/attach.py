"""`attach` and `detach`."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Literal, TypeVar

import torch
from torch import nn

from autoplace._torch import module_api, proofs
from autoplace.hardware.devices import DeviceLike
from autoplace.hardware.links import check_links
from autoplace.interop import hf_device_map, hub_kernels
from autoplace.interop import hooks as library_hooks
from autoplace.runtime import overflow, weights
from autoplace.runtime.calls import hooks as module_hooks
from autoplace.runtime.diagnostics import messages
from autoplace.runtime.modules.state import ModuleState, Root, state_of
from autoplace.runtime.options import Options, read_names, read_options
from autoplace.runtime.overrides import entries
from autoplace.runtime.overrides.before_call import WarnsIfTrained
from autoplace.runtime.overrides.kept_map import KeepsMap
from autoplace.runtime.overrides.method import Method
from autoplace.runtime.repair import everywhere
from autoplace.runtime.streaming import selection
from autoplace.runtime.streaming import setup as streaming
from autoplace.structure.components import components_of
from autoplace.structure.device_map import DeviceMap, MapSource, destinations, named_weights, read_map

Model = TypeVar("Model")


def attach(
    model: Model,
    device_map: Mapping[str, DeviceLike] | DeviceLike | MapSource | None = None,
    *,
    outputs: DeviceLike = "caller",
    skip_keys: Iterable[str] = (),
    methods: Iterable[str] = (),
    repair: Literal["auto", "always", "never", "everywhere"] = "auto",
    hooks: Literal["all", "boundaries"] = "all",
    stream: bool | Iterable[str] = False,
    pin: float = 0.4,
) -> Model:
    """`autoplace.attach`, for anything but `"auto"`."""
    components = components_of(model)
    options, extra_methods = read_options(outputs, skip_keys, repair, hooks, pin), read_names("methods", methods)
    check_options(components, options, extra_methods)
    if device_map is not None:
        proofs.MAPS.require()
    maps = {} if device_map is None else read_map(components, device_map)
    planned = device_map._streamed_for(components) if isinstance(device_map, MapSource) and stream is False else []
    if isinstance(device_map, MapSource) and (ahead := device_map._regions_ahead()) is not None:
        options.ahead, options.alternates = ahead, True
    place_and_hook(components, options, extra_methods, maps, planned or stream, bool(planned))
    return model


def check_options(components: Mapping[str, nn.Module], options: Options, extra_methods: list[str]) -> None:
    options.require_support()
    entries.check_methods(list(components.values()), extra_methods)
    if options.everywhere:
        everywhere.check_can_start()


def place_and_hook(
    components: Mapping[str, nn.Module],
    options: Options,
    extra_methods: list[str],
    maps: Mapping[str, DeviceMap],
    stream: object,
    planned: bool,
) -> None:
    if stream is not False:
        proofs.STREAMING.require()
        maps = maps or {name: destinations(module, {}) for name, module in components.items()}
    streamed = selection.select(components, maps, stream, planned)
    weights.check_loaded(components)
    devices = {weight.device for module in components.values() for _, weight in named_weights(module)}
    devices.update(device for part in maps.values() for device in part.values())
    check_links(devices | {options.outputs} if isinstance(options.outputs, torch.device) else devices)
    if any(weight.is_meta for each in streamed for weight in each.module.parameters()):
        for each in streamed:
            library_hooks.take_over_weights(each.module)
        streamed = selection.select(components, maps, [each.path for each in streamed], planned=True)
    on_host = {id(weight) for each in streamed for weight in each.weights}
    weights.place([(components[name], part) for name, part in maps.items()], on_host)
    for name, module in components.items():
        own_options = dataclasses.replace(options, device_map=maps.get(name), warned=set())
        _attach_component(
            module, name, own_options, extra_methods, [each for each in streamed if each.component == name]
        )
        if options.everywhere:
            everywhere.start(module)
    for name, module in components.items():
        if name not in maps:
            messages.warn_of_weights_on_host(module)


def detach(model: Model) -> Model:
    """Remove every trace of `attach` and return `model`. The weights stay where they are."""
    for component in components_of(model).values():
        _remove(list(component.modules()))
    return model


def _attach_component(
    model: nn.Module, name: str, options: Options, extra_methods: list[str], streamed: list[selection.Streamed]
) -> None:
    modules = list(model.modules())
    if options.device_map is None:  # a part that was attached in its own right keeps its map and its options
        parts = [module for module in modules[1:] if (state := state_of(module)) and state.root]
        kept = {id(module) for part in parts for module in part.modules()} - {id(model)}
        modules = [module for module in modules if id(module) not in kept]
    _remove(modules)
    set_aside = {module: removed for module in modules if (removed := library_hooks.set_aside(module))}
    root = Root(set_aside, vars(model).get(hf_device_map.ATTRIBUTE))
    state = module_hooks.install(ModuleState(model, options, name, root))
    streaming.make_blocks(streamed, options)
    module_hooks.refresh(state)
    entries.install(model, modules, extra_methods)
    if options.device_map is not None:
        KeepsMap.install(model, module_api.APPLY)
        hf_device_map.publish(model, {each.module: each.device for each in streamed})
    if library_hooks.offloaded_trainables(model):
        WarnsIfTrained.install(model, "forward")
    if streamed:
        streaming.pin(streaming.blocks_of(model), options.pin)


def _remove(modules: list[nn.Module]) -> None:
    for module in modules:
        while any(isinstance(value, Method) and value._name == name for name, value in vars(module).items()):
            Method.uninstall_all(module)  # one layer at a time
        hub_kernels.unguard(module)
        state = state_of(module)
        if state is None:
            continue
        module_hooks.uninstall(module)
        if not state.root:
            continue
        overflow.GUARD.remove_user(state.options)
        if state.options.everywhere:
            everywhere.stop(module)
        dispatched = all(library_hooks.still_right(*entry) for entry in state.root.dispatch_hooks.items())
        if state.options.device_map is not None:
            vars(module).pop(hf_device_map.ATTRIBUTE, None)
            if state.root.hf_device_map is not None and dispatched:
                vars(module)[hf_device_map.ATTRIBUTE] = state.root.hf_device_map
        if dispatched:
            for hooked, attributes in state.root.dispatch_hooks.items():
                vars(hooked).update(attributes)
