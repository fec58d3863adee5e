"""The kernel behind most operators: check devices as CUDA does, then run the CPU's kernel on the same bytes."""

from __future__ import annotations

import re
from typing import Any

import torch

from autoplace.testing import _torch_private as private
from autoplace.testing._device_rule import DeviceRule
from autoplace.testing._generators import is_on_a_device
from autoplace.testing._machine import HOST, KIND, Card, machine
from autoplace.testing._memory import adopt, follow_resize, host_view

_HOST_IS_FULL = re.compile(r"DefaultCPUAllocator.*?allocate (\d+) bytes")


class HostKernel:
    def __init__(self, op: private.Operator, compute: private.Kernel | None = None) -> None:
        arguments = private.arguments(op)
        self.op, self.compute = op, compute or op
        self.rule = DeviceRule(op)
        self.may_resize = bool(self.rule.outs) or self.rule.name.endswith("_")
        self.generator = next(((i, x.name) for i, x in enumerate(arguments) if "Generator" in x.type), None)
        wants_tensor = [i for i, x in enumerate(arguments) if x.type == "Tensor" and not x.keyword_only]
        self.wants_tensor = [] if private.takes_numbers_as_tensors(op) else wants_tensor

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for position in self.wants_tensor:
            if isinstance(args[position], (int, float, complex)):
                args = _with_number_as_tensor(args, position)
        call = _Call()
        host_args = call.lower(args)
        host_kwargs = dict(zip(kwargs, call.lower(kwargs.values()), strict=True)) if kwargs else {}
        device = kwargs.get("device") or (self.rule.check_mixed(args, kwargs) if call.mixed else call.device)
        assert device is not None, "torch dispatched here for a tensor or a device argument"
        card = None if device.type == "cpu" else machine.card(device)
        if self.generator is not None and card is not None:
            position, name = self.generator
            if position < len(args):
                host_args[position] = _stream(args[position], card)
            else:
                host_kwargs[name] = _stream(kwargs.get(name), card)
        try:
            result = self.compute(*host_args, **host_kwargs)
        except RuntimeError as error:
            if card is not None and (full := _HOST_IS_FULL.search(str(error))):
                raise card.out_of_memory(f"{int(full[1]):,} bytes, more than the host can supply") from None
            raise
        if self.may_resize:
            for view, tensor in call.views:
                follow_resize(tensor, view)
        if card is not None:
            result = call.lift(result, card)
            if machine.timeline:
                machine.timeline.run(self.op, args, kwargs, result, card.device)
            self.rule.count_syncs(args, card.index)
        return result


class _Call:
    """Turns one call's device tensors into host views, and its results into device tensors."""

    __slots__ = ("device", "mixed", "views")

    def __init__(self) -> None:
        self.device: torch.device | None = None
        self.mixed = False
        self.views: list[tuple[torch.Tensor, torch.Tensor]] = []

    def lower(self, values: Any) -> list[Any]:
        lowered = []
        for value in values:
            if isinstance(value, torch.Tensor):
                device = value.device
                if self.device is None:
                    self.device = device
                elif device != self.device:
                    self.mixed = True
                if not value.is_cpu:
                    tensor, value = value, host_view(value)
                    self.views.append((value, tensor))
            elif isinstance(value, list):
                value = self.lower(value)
            elif isinstance(value, torch.device):
                value = HOST
            lowered.append(value)
        return lowered

    def lift(self, result: Any, card: Card) -> Any:
        if isinstance(result, (list, tuple)):
            return type(result)([self.lift(item, card) for item in result])
        if not isinstance(result, torch.Tensor):
            return result
        shared, storage = None, result.untyped_storage() if result.layout == torch.strided else None
        for view, tensor in self.views:
            if view is result:
                return tensor
            if view.untyped_storage() is storage:
                shared = tensor.untyped_storage()
        tensor = adopt(result, card, shared)
        self.views.append((result, tensor))
        return tensor


def _with_number_as_tensor(args: tuple[Any, ...], position: int) -> tuple[Any, ...]:
    """The dispatcher hands a Python kernel `3` where the schema wants a tensor, and most operators refuse it back."""
    other = next(x for x in args if isinstance(x, torch.Tensor))
    number = torch.tensor(args[position], dtype=torch.result_type(other, args[position]), device=HOST)
    return (*args[:position], number, *args[position + 1 :])


def _stream(generator: torch.Generator | None, card: Card) -> torch.Generator:
    if generator is not None and not is_on_a_device(generator):
        raise RuntimeError(f"Expected a '{KIND}' device type for generator but found '{generator.device.type}'")
    return generator or card.generator
