"""How a module keeps its weights, children and hooks, and how it is called."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_globals

from autoplace._torch.support import find

# torch looks these up on the instance, so an instance attribute takes their place.

CALL = "_call_impl"
COMPILED_CALL = "_compiled_call_impl"
APPLY = "_apply"
LOAD = "_load_from_state_dict"
REPLICATE = "_replicate_for_data_parallel"
_BOOKKEEPING = [name for name, value in vars(nn.Module()).items() if isinstance(value, (dict, set))]

Store = dict[str, Any]


def stores(module: nn.Module) -> tuple[Store, ...]:
    """The dicts that hold a module's own parameters and buffers, parameters first."""
    return module.__dict__.get("_former_parameters") or module._parameters, module._buffers


def bookkeeping(module: nn.Module) -> list[Any]:
    """The dicts and sets in which torch keeps a module's weights, children and hooks."""
    return [vars(module)[name] for name in _BOOKKEEPING if name in vars(module)]


def attributes_in(model: nn.Module) -> list[Any]:
    """Every module's weights and other attributes."""
    return [value for module in model.modules() for value in (*vars(module).values(), *own_weights(module))]


def own_weights(module: nn.Module) -> list[Any]:
    parameters, buffers = stores(module)
    return [*parameters.values(), *buffers.values()]


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Unlike `named_children`, this lists a shared module under each of its names."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def layout(modules: list[Any]) -> tuple[list[Any], ...]:
    """What changes when a weight moves, or a child is replaced or compiled. It runs on every outermost call."""
    devices, children, compiled = list[object](), list[int](), list[int]()
    for module in modules:  # one pass, since its time goes into fetching each module's dicts from memory
        attributes = module.__dict__
        if parameters := attributes["_parameters"]:
            for weight in parameters.values():
                devices.append(None if weight is None else weight.device)
        if buffers := attributes["_buffers"]:
            for weight in buffers.values():
                devices.append(None if weight is None else weight.device)
        if own_children := attributes["_modules"]:
            children.extend(map(id, own_children.values()))
        if COMPILED_CALL in attributes:
            compiled.append(id(attributes[COMPILED_CALL]))
    return devices, children, compiled


def behaviour(module: nn.Module) -> tuple[object, ...]:
    """What changes when other code comes to run in a call of this module."""
    attributes = module.__dict__
    hooks = len(attributes["_forward_pre_hooks"]), len(attributes["_forward_hooks"])
    everyones = len(module_globals._global_forward_pre_hooks), len(module_globals._global_forward_hooks)
    return attributes.get("forward"), module.training, hooks, everyones


def other_forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    own, everyones = (module._forward_pre_hooks, module._forward_hooks), vars(module_globals)
    tables = (*own, everyones["_global_forward_pre_hooks"], everyones["_global_forward_hooks"])
    return [hook for table in tables for key, hook in table.items() if key != _OURS]


# torch numbers hooks from 0 in each process, so a later hook would take the place of an unpickled one.
_OURS = -1


def set_hooks(module: nn.Module, hooks: tuple[Callable[..., Any], Callable[..., Any]] | None) -> None:
    """Register a forward-pre-hook and a forward hook that take keywords, in place of those set before."""
    if hooks is not None:
        module._forward_pre_hooks[_OURS], module._forward_hooks[_OURS] = hooks
        module._forward_pre_hooks_with_kwargs[_OURS] = module._forward_hooks_with_kwargs[_OURS] = True
    elif _OURS in module._forward_pre_hooks:
        del module._forward_pre_hooks[_OURS], module._forward_pre_hooks_with_kwargs[_OURS]
        module._forward_hooks.pop(_OURS, None), module._forward_hooks_with_kwargs.pop(_OURS, None)


jit_trace: Callable[[], object] = find("torch._C:_get_tracing_state")

_KINDS_OF_HOOK = ("forward_pre", "forward", "backward_pre", "backward")
_KNOWN_HOOKS = {f"{scope}_{kind}_hooks" for scope in ("", "_global") for kind in _KINDS_OF_HOOK}
_CALL_READS = find(f"torch.nn:Module.{CALL}.__code__.co_names", ())
# A torch with other kinds of hook gets every call, so that none of them is skipped.
_hooks_are_known = {name for name in _CALL_READS if re.fullmatch(r"_\w+_hooks", name)} == _KNOWN_HOOKS


def has_other_hooks(attributes: dict[str, Any]) -> bool:
    """Takes `vars(module)`, since a module's own attribute lookup is slow."""
    pre_hooks, hooks = attributes["_forward_pre_hooks"], attributes["_forward_hooks"]
    return not not (  # noqa: SIM208, since it is quicker than `bool`
        not _hooks_are_known
        or len(pre_hooks) > (_OURS in pre_hooks)
        or len(hooks) > (_OURS in hooks)
        or attributes["_backward_hooks"]
        or attributes["_backward_pre_hooks"]
        or module_globals._global_forward_pre_hooks
        or module_globals._global_forward_hooks
        or module_globals._global_backward_pre_hooks
        or module_globals._global_backward_hooks
    )


def weight_at(module: nn.Module, store: int, key: str) -> Any:
    found = stores(module)[store]
    return found[key] if key in found else None  # noqa: SIM401, since TorchScript's stores have no `get`


def call_with_hooks(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module)._call_impl(module, *args, **kwargs)


def is_compiled(module: nn.Module) -> bool:
    """By TorchScript, `module.compile()` or `torch.compile(module)`."""
    is_wrapper = "_orig_mod" in module._modules and "dynamo_ctx" in vars(module)
    return is_wrapper or isinstance(module, torch.jit.ScriptModule) or vars(module).get(COMPILED_CALL) is not None


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile`'s wrapper."""
    return dict(children(module)).get("_orig_mod", module)


def apply_to_own(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Convert one module's own weights and gradients as `.to()` would, through its own override if that allows it."""
    apply = type(module)._apply
    if apply is not nn.Module._apply and "recurse" not in inspect.signature(apply).parameters:
        apply = nn.Module._apply
    apply(module, convert, recurse=False)
