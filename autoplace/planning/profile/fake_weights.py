"""Gives a model fake weights for one run. `undo.py` puts everything back afterwards.

The modules are changed in place because a deep copy is not separate: closures in its hooks still reach the original.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from autoplace._torch import module_api
from autoplace.interop import hub_kernels
from autoplace.interop.quantised import is_packed, own_tensors
from autoplace.planning.inventory import Form, Inventory
from autoplace.planning.profile.memory_recorder import Recorder
from autoplace.planning.profile.places import Parent
from autoplace.planning.profile.timeline import HOST
from autoplace.planning.units import Unit
from autoplace.structure.blocks import is_callable
from autoplace.structure.placement_rule import may_travel


def install(modules: list[nn.Module], units: list[Unit], inventory: Inventory, recorder: Recorder) -> None:
    parents = _parents(modules, units)
    fakes: dict[int, Tensor] = {}
    for index, unit in enumerate(units):
        for tensor in unit.tensors:
            if id(tensor) not in fakes:
                weight = inventory.weights[id(tensor)]
                if isinstance(tensor, nn.Parameter):
                    fake: Tensor = nn.Parameter(recorder.shapes.empty(weight.shape, weight.dtype), weight.trainable)
                else:
                    fake = recorder.shapes.like(tensor)
                fakes[id(tensor)] = _hold(fake, index, weight.nbytes, inventory, recorder)

    for module in modules:
        hub_kernels.remove(module)
        tensors = dict(own_tensors(module))
        for name, tensor in tensors.items():
            _replace(module, name, fakes[id(tensor)])
        for name, value in vars(module).items():
            if isinstance(value, Tensor):
                vars(module)[name] = (
                    fakes[id(value)] if id(value) in fakes else recorder.hold(recorder.shapes.like(value), HOST)
                )
        forms = {name: inventory.weights[id(tensor)].form for name, tensor in tensors.items()}
        _imitate_storage(module, forms, packed=any(map(is_packed, tensors.values())))
        vars(module)[module_api.APPLY] = functools.partial(_convert, module, recorder)
        if "_hf_hook" in vars(module):  # accelerate would send the fakes to real devices
            vars(module)["_hf_hook"] = sys.modules["accelerate.hooks"].ModelHook()

    done: set[nn.Module] = set()
    for index, unit in enumerate(units):
        for layer in unit.module.modules() if unit.module is not None else ():
            if layer not in done:
                done.add(layer)
                _add_adapter(layer, index, inventory, recorder)
                # A layer without weights may be shared between units, and runs wherever it is called.
                if layer is unit.module or next(own_tensors(layer), None):
                    _report_calls(layer, index, recorder)
    for module, parent in parents:
        _report_parent(module, parent, recorder)


def _hold(fake: Tensor, unit: int, nbytes: int, inventory: Inventory, recorder: Recorder) -> Tensor:
    if fake.requires_grad:
        fake.register_post_accumulate_grad_hook(functools.partial(recorder.receive_gradient, unit))
        if inventory.settings.accumulation:
            fake.grad = recorder.hold(recorder.shapes.empty(fake.shape, fake.dtype), unit)
    return recorder.hold(fake, unit, nbytes)


def _convert(model: nn.Module, recorder: Recorder, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
    """`Module.to` inside `forward`. torch cannot swap the data of fake parameters, so they are replaced."""
    for module in model.modules() if recurse else [model]:
        for name, old in list(own_tensors(module)):
            with torch.no_grad():
                dtype = convert(recorder.shapes.empty((0,), old.dtype)).dtype
            if dtype != old.dtype:
                new = recorder.shapes.empty(old.shape, dtype)
                new = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
                _replace(module, name, recorder.hold(new, recorder.place_of(old)))
    return model


def _parents(modules: list[nn.Module], units: list[Unit]) -> list[tuple[nn.Module, Parent]]:
    whole = {layer: None for unit in units if unit.module is not None for layer in unit.module.modules()}
    unit_of = {id(tensor): index for index, unit in reversed(list(enumerate(units))) for tensor in unit.tensors}
    parents = []
    for module in modules:
        if module not in whole and is_callable(module) and (tensors := [*module.parameters(), *module.buffers()]):
            own = [tensor for _, tensor in own_tensors(module)]
            own_values, values = (sum(tensor.numel() for tensor in each) for each in (own, tensors))
            members, own_units = (tuple(dict.fromkeys(unit_of[id(x)] for x in each)) for each in (tensors, own))
            parents.append((module, Parent(members, own_units, may_travel(own_values, values - own_values))))
    return parents


def _report_parent(module: nn.Module, parent: Parent, recorder: Recorder) -> None:
    number = len(recorder.places.parents)
    recorder.places.parents.append(parent)

    def leave(*_: object) -> None:
        recorder.parents.pop()

    nn.Module.register_forward_pre_hook(
        module, lambda _, *inputs: recorder.enter_parent(number, inputs), with_kwargs=True, prepend=True
    )
    nn.Module.register_forward_hook(module, leave, always_call=True)


def _replace(module: nn.Module, name: str, tensor: Tensor) -> None:
    if name in module_api.stores(module)[0]:
        module_api.stores(module)[0][name] = tensor
    else:
        setattr(module, name, tensor)


def _report_calls(module: nn.Module, unit: int, recorder: Recorder) -> None:
    def enter(_: nn.Module, args: Any, kwargs: Any) -> None:
        recorder.enter_unit(unit, (args, kwargs))

    def leave(_: nn.Module, args: Any, result: Any) -> None:
        recorder.leave_unit(result)

    # TorchScript refuses these methods, though a call from Python runs the hooks.
    nn.Module.register_forward_pre_hook(module, enter, with_kwargs=True, prepend=True)
    nn.Module.register_forward_hook(module, leave, always_call=True)


def _add_adapter(layer: nn.Module, unit: int, inventory: Inventory, recorder: Recorder) -> None:
    """The arithmetic of peft's LoRA layer."""
    if not (weights := inventory.adapter_weights(layer)):
        return
    down, up = (
        _hold(recorder.shapes.empty(x.shape, x.dtype).requires_grad_(x.trainable), unit, x.nbytes, inventory, recorder)
        for x in weights
    )

    def add(_: nn.Module, args: Any, kwargs: Any, result: Tensor) -> Tensor:
        inputs = (*args, *kwargs.values())[0].to(down.dtype)
        return (result + functional.linear(functional.linear(inputs, down), up) * 2.0).to(result.dtype)

    layer.register_forward_hook(add, with_kwargs=True)


def _imitate_storage(module: nn.Module, forms: dict[str, Form], packed: bool) -> None:
    """A narrow weight's fake has the wide type, and is copied for each call as the real one is widened."""
    narrow = {name: getattr(module, name) for name, form in forms.items() if form is not Form.PLAIN}
    if not narrow:
        return
    if isinstance(module, nn.Linear) and (form := forms.get("weight", Form.PLAIN)) not in (Form.PLAIN, Form.CAST):
        vars(module)["forward"] = lambda input: _PackedLinear.apply(input, module.weight, module.bias, form)
        return
    plain = next(kind for kind in type(module).__mro__ if kind.__module__.startswith("torch.nn."))
    if packed and plain is not nn.Module:  # the library's own forward would not know the fake
        vars(module)["forward"] = functools.partial(plain.forward, module)  # type: ignore[attr-defined]
    vars(module)["to"] = lambda *args, **kwargs: module  # diffusers' own casting

    def widen(*_: object) -> None:
        for name, weight in narrow.items():
            _replace(module, name, weight.clone())

    def put_back(*_: object) -> None:
        for name, weight in narrow.items():
            _replace(module, name, weight)

    module.register_forward_pre_hook(widen)
    module.register_forward_hook(put_back, always_call=True)


class _PackedLinear(torch.autograd.Function):
    """Unpacks its weight in each direction and keeps no copy in between."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, form: Form) -> Tensor:
        ctx.save_for_backward(weight, bias, inputs if form is Form.PACKED_WITH_INPUT else None)
        ctx.held = inputs if form is Form.PACKED_HOLDING_INPUT else None
        return functional.linear(inputs, weight.to(inputs.dtype, copy=True))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, bias, _ = ctx.saved_tensors
        learnt = (torch.empty_like(x) if x is not None and x.requires_grad else None for x in (weight, bias))
        return gradient @ weight.to(gradient.dtype, copy=True), *learnt, None
