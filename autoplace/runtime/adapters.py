"""Adapters that live in a network of their own and take over a layer's `forward`. Each stays beside its layer."""

import types
from typing import Any, NamedTuple

import torch
from torch import nn

from autoplace._torch import module_api
from autoplace.hardware.devices import is_accelerator
from autoplace.runtime import conversion, optimizer_state, weights
from autoplace.runtime.modules.state import attached_models, state_of
from autoplace.runtime.overrides.method import Method
from autoplace.structure.components import own_modules
from autoplace.structure.device_map import destinations

_DEVICE = "_autoplace_beside"


class Adapter(NamedTuple):
    layer: nn.Module
    modules: list[nn.Module]  # the adapter and its parts, without the model's own


class StaysBeside(Method):
    """Trainers move the network and each of its children, some at every step."""

    def __call__(self, /, convert: conversion.Convert, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        if _DEVICE not in vars(module) or not is_accelerator((asked := conversion.read(convert)).device):
            return self._original()(convert, *args, **kwargs)
        device = vars(module)[_DEVICE]
        return self._original()(lambda tensor: asked.without_moving(tensor).to(device), *args, **kwargs)


def find(model: nn.Module) -> list[Adapter]:
    layers = own_modules(model)
    inside, found = set(map(id, layers)), []
    for layer in layers:
        pending = [vars(layer).get("forward")]
        while pending:
            method = pending.pop()
            owner = method.__self__ if isinstance(method, types.MethodType) else None
            if isinstance(owner, nn.Module) and id(owner) not in inside:
                modules = [each for each in own_modules(owner) if id(each) not in inside]
                inside.update(map(id, modules))
                found.append(Adapter(layer, modules))
                pending += vars(owner).values()  # it may have taken over from another adapter
    return found


def tensors(adapters: list[Adapter]) -> list[torch.Tensor]:
    modules = [module for adapter in adapters for module in adapter.modules]
    return [weight for module in modules for weight in module_api.own_weights(module) if weight is not None]


def keep_beside(model: nn.Module, adapters: list[Adapter]) -> None:
    state = state_of(model)
    device_map = state and state.options.device_map
    places = destinations(model, device_map or {}) if adapters else {}
    homes = {id(weight): places[name] for name, weight in model.named_parameters()} if adapters else {}
    moves = []
    for layer, modules in adapters:
        if (first := next(layer.parameters(), None)) is not None and (device := homes.get(id(first))) is not None:
            vars(modules[0])[_DEVICE] = device
            if not isinstance(vars(modules[0]).get(module_api.APPLY), StaysBeside):
                StaysBeside.install(modules[0], module_api.APPLY)
            optimizer_state.FOLLOWS_WEIGHTS.add_user(modules[0])  # its optimizer may have stepped before it moved
            moves.append((_without_the_model(modules), {"": device}))
    weights.place(moves)


def place_network(module: nn.Module) -> bool:
    """If it holds adapters of an attached model, keep them beside their layers. False if it holds none."""
    members, found = set(map(id, own_modules(module))), False
    for model in attached_models():
        if id(model) not in members and (own := [each for each in find(model) if id(each.modules[0]) in members]):
            keep_beside(model, own)
            found = True
    return found


def arrange(module: nn.Module, has_map: bool) -> None:
    """`module` has just been attached. It may be a model, a network of adapters, or both, and either may come first.

    A network that has a map of its own stays where that says.
    """
    if has_map:
        for part in own_modules(module):
            _unmark(part)
    else:
        place_network(module)
    keep_beside(module, [each for each in find(module) if _is_attached_without_a_map(each.modules[0])])


def _is_attached_without_a_map(module: nn.Module) -> bool:
    state = state_of(module)
    return is_kept(module) or (state is not None and state.options.device_map is None)


def is_kept(module: nn.Module) -> bool:
    return _DEVICE in vars(module)


def let_go(model: nn.Module) -> None:
    """For a model or for a network."""
    for module in (*own_modules(model), *(adapter.modules[0] for adapter in find(model))):
        if _unmark(module):
            Method.uninstall_all(module)


def _unmark(module: nn.Module) -> bool:
    if vars(module).pop(_DEVICE, None) is None:
        return False
    optimizer_state.FOLLOWS_WEIGHTS.remove_user(module)
    return True


def _without_the_model(modules: list[nn.Module]) -> nn.Module:
    """An adapter may hold its layer as a child."""
    if len(own_modules(modules[0])) == len(modules):
        return modules[0]
    return nn.ModuleList(child for child in modules[0].children() if any(child is each for each in modules))
