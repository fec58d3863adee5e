"""Gives a model fake weights for one run, and puts everything back afterwards.

The modules are changed in place because a deep copy is not separate: closures in its hooks still reach the original.
"""

import collections
import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from autoplace._torch import module_api
from autoplace.interop import hub_kernels
from autoplace.interop.quantised import is_packed, own_tensors
from autoplace.planning.inventory import Form, Inventory
from autoplace.planning.profile.memory_recorder import Recorder
from autoplace.planning.units import Unit

_CONTAINERS = (dict, list, set, collections.OrderedDict, collections.defaultdict, collections.deque)


@contextlib.contextmanager
def restored_afterwards(models: Iterable[nn.Module]) -> Iterator[list[nn.Module]]:
    """Inside, any attribute, weight or hook of any module may be replaced. Yields the modules."""
    saved = {module: dict(vars(module)) for model in models for module in model.modules()}
    try:
        for module, fields in saved.items():
            vars(module).update({name: _copied(value) for name, value in fields.items()})
        yield list(saved)
    finally:
        for module, fields in saved.items():
            vars(module).clear()
            vars(module).update(fields)


def _copied(value: Any, depth: int = 3) -> Any:
    """New containers with the same contents."""
    if type(value) not in _CONTAINERS or not depth:
        return value
    copy = value.copy()
    if isinstance(copy, (dict, list)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            copy[key] = _copied(item, depth - 1)
    return copy


def install(modules: list[nn.Module], units: list[Unit], inventory: Inventory, recorder: Recorder) -> None:
    fakes: dict[int, Tensor] = {}
    for index, unit in enumerate(units):
        for tensor in unit.tensors:
            if id(tensor) not in fakes:
                weight = inventory.weights[id(tensor)]
                if isinstance(tensor, nn.Parameter):
                    fake: Tensor = nn.Parameter(recorder.shapes.empty(weight.shape, weight.dtype), weight.trainable)
                else:
                    fake = recorder.shapes.like(tensor)
                fakes[id(tensor)] = recorder.hold(fake, index, weight.nbytes)

    for module in modules:
        hub_kernels.remove(module)
        tensors = dict(own_tensors(module))
        for name, tensor in tensors.items():
            _replace(module, name, fakes[id(tensor)])
        for name, value in vars(module).items():
            if isinstance(value, Tensor):
                vars(module)[name] = fakes[id(value)] if id(value) in fakes else recorder.shapes.like(value)
        forms = {name: inventory.weights[id(tensor)].form for name, tensor in tensors.items()}
        _imitate_storage(module, forms, packed=any(map(is_packed, tensors.values())))
        if "_hf_hook" in vars(module):  # accelerate would send the fakes to real devices
            vars(module)["_hf_hook"] = sys.modules["accelerate.hooks"].ModelHook()

    done: set[nn.Module] = set()
    for index, unit in enumerate(units):
        for layer in unit.module.modules() if unit.module is not None else ():
            if layer not in done:
                done.add(layer)
                _add_adapter(layer, index, inventory, recorder)
                _report_calls(layer, index, recorder)


def _replace(module: nn.Module, name: str, tensor: Tensor) -> None:
    if name in module_api.stores(module)[0]:
        module_api.stores(module)[0][name] = tensor
    else:
        setattr(module, name, tensor)


def _report_calls(module: nn.Module, unit: int, recorder: Recorder) -> None:
    def enter(_: nn.Module, args: Any, kwargs: Any) -> None:
        if recorder.stack[-1:] != [unit]:
            recorder.receive(unit, (args, kwargs))
        recorder.stack.append(unit)

    def leave(*_: object) -> None:
        recorder.stack.pop()

    module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True)
    module.register_forward_hook(leave, always_call=True)


def _add_adapter(layer: nn.Module, unit: int, inventory: Inventory, recorder: Recorder) -> None:
    """The arithmetic of peft's LoRA layer."""
    if not (weights := inventory.adapter_weights(layer)):
        return
    down, up = (
        recorder.hold(recorder.shapes.empty(x.shape, x.dtype).requires_grad_(x.trainable), unit, x.nbytes)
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
