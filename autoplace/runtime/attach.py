"""Puts weights where a map says, hooks the modules, and takes all that off again."""

import dataclasses
from collections.abc import Mapping

import torch
from torch import nn

from autoplace import streaming
from autoplace._torch import module_api, proofs
from autoplace.hardware.links import check_links
from autoplace.interop import hf_device_map, hub_kernels
from autoplace.interop import hooks as library_hooks
from autoplace.runtime import adapters, overflow, weights
from autoplace.runtime.calls import hooks as module_hooks
from autoplace.runtime.diagnostics import messages
from autoplace.runtime.modules.scan import ModuleScan
from autoplace.runtime.modules.state import ModuleState, Root, state_of
from autoplace.runtime.options import Options, read_names
from autoplace.runtime.overrides import entries
from autoplace.runtime.overrides.before_call import WarnsIfTrained
from autoplace.runtime.overrides.kept_map import KeepsMap
from autoplace.runtime.overrides.method import Method
from autoplace.runtime.overrides.streamed import blocks_of
from autoplace.runtime.repair import everywhere
from autoplace.structure.device_map import DeviceMap, MapSource, destinations, named_weights, read_map


def attach_components(
    components: Mapping[str, nn.Module], device_map: object, options: Options, extra_methods: list[str], stream: object
) -> None:
    """Read the map and the `stream` option as the user gave them, and attach."""
    if device_map is not None:
        proofs.MAPS.require()
    maps = {} if device_map is None else read_map(components, device_map)
    planned: list[str] = []
    if isinstance(device_map, MapSource):
        planned = device_map._streamed_for(components) if stream is False else []
        if (ahead := device_map._regions_ahead()) is not None:
            options = dataclasses.replace(options, ahead=ahead, alternates=True)
    chosen = planned or (stream if isinstance(stream, bool) else read_names("stream", stream))
    _place_and_hook(components, options, extra_methods, maps, chosen, bool(planned))
    for name, module in components.items():
        adapters.arrange(module, has_map=name in maps)
        if name not in maps:
            messages.warn_of_weights_on_host(module)


def check_options(components: Mapping[str, nn.Module], options: Options, extra_methods: list[str]) -> None:
    options.require_support()
    entries.check_methods(list(components.values()), extra_methods)
    if options.everywhere:
        everywhere.check_can_start()


def _place_and_hook(
    components: Mapping[str, nn.Module],
    options: Options,
    extra_methods: list[str],
    maps: Mapping[str, DeviceMap],
    stream: bool | list[str],
    planned: bool,
) -> None:
    if stream is not False:
        proofs.STREAMING.require()
        maps = maps or {name: destinations(module, {}) for name, module in components.items()}
    streamed = streaming.select(components, maps, stream, planned)
    weights.check_loaded(components)
    devices = {weight.device for module in components.values() for _, weight in named_weights(module)}
    devices.update(device for part in maps.values() for device in part.values())
    check_links(devices | {options.outputs} if isinstance(options.outputs, torch.device) else devices)
    if any(weight.is_meta for each in streamed for weight in each.module.parameters()):
        for each in streamed:
            library_hooks.take_over_weights(each.module)
        streamed = streaming.select(components, maps, [each.path for each in streamed], planned=True)
    on_host = {id(weight) for each in streamed for weight in each.weights}
    weights.place([(components[name], part) for name, part in maps.items()], on_host)
    for name, module in components.items():
        own_options = dataclasses.replace(options, device_map=maps.get(name), warned=set())
        _attach_component(
            module, name, own_options, extra_methods, [each for each in streamed if each.component == name]
        )
        if options.everywhere:
            everywhere.start(module)


def detach(model: nn.Module) -> None:
    """Remove every trace of attaching. The weights stay where they are."""
    _remove(list(model.modules()))


def _attach_component(
    model: nn.Module, name: str, options: Options, extra_methods: list[str], streamed: list[streaming.Streamed]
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
    for each, block in zip(streamed, streaming.make_blocks(streamed), strict=True):
        own_state = state_of(each.module) or module_hooks.install(ModuleState(each.module, options, each.path))
        own_state.adopt(ModuleScan(block=block), options, each.path)
    module_hooks.refresh(state)
    entries.install(model, modules, extra_methods)
    if options.device_map is not None:
        KeepsMap.install(model, module_api.APPLY)
        hf_device_map.publish(model, {each.module: each.device for each in streamed})
    if library_hooks.offloaded_trainables(model):
        WarnsIfTrained.install(model, "forward")
    if streamed:
        streaming.pin(blocks_of(model), options.pin)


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
