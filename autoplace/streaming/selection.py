"""Reads the `stream` option: which modules stream, to where, and which of their weights."""

import collections
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import nn

from autoplace._torch import storage_api, tensor_api
from autoplace.diagnostics import frames
from autoplace.errors import PlacementError
from autoplace.hardware.devices import is_accelerator
from autoplace.interop.streamable import modules_of, streamable_weights
from autoplace.structure.blocks import find_blocks, is_callable
from autoplace.structure.components import ancestors, join
from autoplace.structure.device_map import DeviceMap, destinations, no_such_name
from autoplace.text.lists import listed


class Streamed(NamedTuple):
    """A module that is to stream, the device on which it computes, and the weights that wait on the host."""

    component: str
    path: str
    module: nn.Module
    device: torch.device
    weights: list[nn.Parameter]


def select(
    components: Mapping[str, nn.Module], maps: Mapping[str, DeviceMap], stream: bool | list[str], planned: bool = False
) -> list[Streamed]:
    """The modules that `stream` asks for, checked against the maps.

    `planned` modules stream even if nothing in them is frozen yet, since peft freezes a model after it is loaded.
    """
    if stream is False:
        return []
    names = None if stream is True else stream
    modules = modules_of(components)
    for name in names or ():
        if name not in modules:
            hint = no_such_name(name, modules)
            raise PlacementError(f"stream names {name!r}, but the model has no such module. {hint}")
    if names is None:
        blocks = set[nn.Module]().union(*map(find_blocks, components.values()))
        chosen = {path for path, (_, module) in modules.items() if module in blocks}
    else:
        chosen = {path for name in names for path in _callable_parts(name, modules[name][1])}
    devices = {id(weight): device for name, model in components.items() for weight, device in _sent(model, maps[name])}
    tops = [path for path in modules if path in chosen and not chosen & set(list(ancestors(path))[1:])]
    streamable = streamable_weights(components, tops, will_be_frozen=planned)
    own = collections.Counter(tensor_api.memory_of(x) for model in components.values() for x in model.parameters())
    found = []
    for path in tops:
        (component, module), frozen = modules[path], path in streamable
        places = {devices[id(weight)] for weight in module.parameters()}
        if names is None and not (frozen and any(map(is_accelerator, places))):
            continue
        if not frozen:
            raise PlacementError(
                f"stream names {path!r}, which has no frozen weights. Only those can stream: freeze it with "
                "requires_grad_(False), or leave it out."
            )
        if len(places) > 1 or not all(map(is_accelerator, places)):
            raise PlacementError(
                f"{path or 'The model'} is to stream, but would compute on {listed(sorted(map(str, places)))}. "
                "Give it one accelerator in the device map, as in attach(model, 0, stream=...)."
            )
        found.append(
            Streamed(
                component, path, module, device := places.pop(), _without_aliased(path, streamable[path], device, own)
            )
        )
    if names is None and not found:
        raise PlacementError(
            "stream=True found no block with frozen weights that computes on an accelerator. Freeze the model with "
            "requires_grad_(False) and give a device, as in attach(model, 0, stream=True), or name the modules."
        )
    return found


def _without_aliased(
    path: str, weights: list[nn.Parameter], device: torch.device, own: Mapping[object, int]
) -> list[nn.Parameter]:
    """A weight stays on its device if another tensor shows its memory, since writes to that would no longer reach it.

    `own` counts the model's parameters in each memory.
    """

    def is_aliased(weight: nn.Parameter) -> bool:
        is_plain = weight.device == device and type(weight) is nn.Parameter and tensor_api.has_memory(weight)
        return is_plain and storage_api.tensors_on(weight.untyped_storage()) > own[tensor_api.memory_of(weight)]

    free = [weight for weight in weights if not is_aliased(weight)]
    if len(free) < len(weights):
        frames.warn(
            f"Weights of {path or 'the model'} stay on {device}, because other tensors share their memory. To stream "
            "them, first delete what holds them, such as an earlier state_dict() or a result with its graph."
        )
    return free


def _callable_parts(path: str, module: nn.Module) -> Iterator[str]:
    """The paths that a name stands for: its own, or those of its members if it is a list of blocks."""
    if is_callable(module) or next(module.children(), None) is None:
        yield path
    else:
        for name, child in module.named_children():
            if next(child.parameters(), None) is not None:
                yield from _callable_parts(join(path, name), child)


def _sent(model: nn.Module, device_map: DeviceMap) -> list[tuple[torch.Tensor, torch.device]]:
    """Each parameter, with the device that the map gives it."""
    devices = destinations(model, device_map)
    return [(weight, devices[name]) for name, weight in model.named_parameters()]
