"""`torch.Generator("sim:1")`. torch asks the backend for one in C++, where a Python backend cannot answer."""

from __future__ import annotations

import weakref
from typing import Any, Self

import torch

from autoplace.testing import _torch_private as private
from autoplace.testing._machine import HOST, KIND, machine, seed_device_stream

_HostGenerator = torch.Generator
_on_devices: weakref.WeakValueDictionary[int, DeviceGenerator] = weakref.WeakValueDictionary()


class DeviceGenerator(_HostGenerator):
    """The host's engine under a device's name."""

    device: torch.device = HOST  # hides the base class's read-only attribute

    def __new__(cls, device: torch.device) -> Self:
        return super().__new__(cls, HOST)  # type: ignore[call-arg]

    def __init__(self, device: torch.device) -> None:
        self.device = device
        _on_devices[private.generator_address(self)] = self
        self.manual_seed(self.initial_seed())

    def manual_seed(self, seed: int) -> Self:
        seed_device_stream(self, seed)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceGenerator, (self.device,), super().__reduce__()[2]


class _StandsIn(type(_HostGenerator)):  # type: ignore[misc]
    """Makes the replacement for `torch.Generator` build and recognise the same objects as the original."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not Generator:
            return super().__call__(*args, **kwargs)
        device = args[0] if args else kwargs.get("device")
        if device is not None and torch.device(device).type == KIND:
            return DeviceGenerator(machine.card(device).device)
        return _HostGenerator(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _HostGenerator) if cls is Generator else super().__instancecheck__(instance)


class Generator(_HostGenerator, metaclass=_StandsIn):
    pass


def is_on_a_device(generator: torch.Generator) -> bool:
    return private.generator_address(generator) in _on_devices


def support_generators() -> None:
    vars(torch)["Generator"] = Generator
