"""Naming and choosing devices, by one path for every vendor."""

import functools
import operator
import os
import platform
import re
import sys
from typing import Any, TypeAlias

import torch

from autoplace.errors import PlacementError

DeviceLike: TypeAlias = torch.device | str | int

CPU = torch.device("cpu")
_GPU_ONLY = re.compile(r"cpu tensor\?|'CPU' backend|is_cuda|\b(must|should|expected|only)\b.{0,40}\b(CUDA|GPU)\b", re.I)


def accelerator_type() -> str | None:
    """The kind of accelerator that this process can use, such as "cuda"."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator.type if accelerator is not None and device_count(accelerator.type) else None


def device_count(kind: str) -> int:
    try:
        backend = torch.get_device_module(kind)
    except RuntimeError:
        return 0
    return int(backend.device_count()) if backend.is_available() else 0


def is_accelerator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


@functools.cache
def has_own_memory(kind: str, index: int) -> bool:
    """False for an integrated GPU, which shares the host's RAM. Some cannot even say how much is free."""
    properties = getattr(torch.get_device_module(kind), "get_device_properties", lambda _: None)(index)
    try:
        torch.accelerator.get_memory_info(index)
    except RuntimeError as error:
        if "out of memory" not in str(error):
            return False
    return not getattr(properties, "is_integrated", False)


def current_index(kind: str) -> int:
    """This thread's current device. A backend with one device, such as MPS, keeps none."""
    getter = getattr(torch.get_device_module(kind), "current_device", None)
    return 0 if getter is None else int(getter())


class DeviceSwitch:
    """Makes accelerators this thread's current device, and goes back.

    It goes back through the backend's guard, because `set_device(0)` would create a context on an unused GPU 0.
    """

    device: torch.device | None = None
    _guard: Any = None

    def to(self, device: torch.device | None) -> None:
        if self.device is not None:
            self.back()
        if device is not None and device.type not in ("cpu", "meta"):
            self.device = device
            backend = torch.get_device_module(device.type)
            if hasattr(backend, "current_device") and backend.current_device() != device.index:
                guard = backend.device(device.index)
                guard.__enter__()
                self._guard = guard

    def back(self) -> None:
        if self._guard is not None:
            self._guard.__exit__(None, None, None)
        self.device = self._guard = None


def parse_device(name: object) -> torch.device:
    """Read a device as people write it. It need not exist: plans are made on machines without one."""
    given = name
    try:
        if isinstance(name, str):
            name = name.strip().lower()
            name = int(name) if name.isdecimal() else torch.device(name)
        if isinstance(name, torch.device):
            device = name
        elif isinstance(name, bool):
            raise TypeError
        else:
            name = operator.index(name)  # type: ignore[arg-type]
            device = torch.device(accelerator_type() or "cuda", name)
        # torch keeps an index in one byte, so that 256 would be device 0.
        written = str(given).strip().rpartition(":")[2]
        if written.isdecimal() and int(written) != device.index:
            raise ValueError
    except (RuntimeError, TypeError, ValueError):
        raise PlacementError(
            f"{given!r} is not a device. Write an index such as 0, a name such as 'cuda:0', or 'cpu'."
        ) from None
    return CPU if device.type == "cpu" else device


def existing_device(name: object) -> torch.device:
    """Read a device that must be usable now. The result has an index, as a tensor's device does."""
    device = parse_device(name)
    if device.type == "cpu":
        return device
    if device.type == "meta":
        raise PlacementError(f"The meta device holds no values. Choose one of: {_present()}.")
    count = device_count(device.type)
    if (device.index or 0) >= count:
        raise PlacementError(
            f"There is no device {device} here. Choose one of: {_present()}. "
            "To rehearse without the hardware, call autoplace.testing.simulate() first."
        )
    return torch.device(device.type, current_index(device.type)) if device.index is None else device


def accelerators() -> list[torch.device]:
    kind = accelerator_type()
    return [] if kind is None else [torch.device(kind, index) for index in range(device_count(kind))]


def _present() -> str:
    return ", ".join(map(str, [*accelerators(), CPU]))


def local_device() -> torch.device:
    """The device for this process: `AUTOPLACE_DEVICE`, else the accelerator at `LOCAL_RANK`, else the CPU."""
    if chosen := os.environ.get("AUTOPLACE_DEVICE", "").strip():
        try:
            return existing_device(chosen)
        except PlacementError as error:
            raise PlacementError(f"AUTOPLACE_DEVICE={chosen}: {error}") from None
    kind = accelerator_type()
    if kind is None:
        return CPU
    rank, count = rank_variable("LOCAL_RANK", default=0), device_count(kind)
    if rank >= count:
        raise PlacementError(
            f"LOCAL_RANK is {rank}, but the last device is {kind}:{count - 1}. "
            f"Start at most {count} processes on this node, or set AUTOPLACE_DEVICE for this one."
        )
    return torch.device(kind, rank)


def rank_variable(name: str, default: int) -> int:
    """A number that a launcher sets. Launchers write -1 for a process that is not distributed."""
    text = os.environ.get(name, "").strip()
    if text in ("", "-1"):
        return default
    if not text.isdecimal():
        raise PlacementError(f"{name} is {text!r}. Set it to a whole number such as 0, or unset it.")
    return int(text)


def refuses_the_host(error: BaseException) -> bool:
    """Whether it reads like the complaint of a GPU-only kernel about a tensor on the CPU."""
    return _GPU_ONLY.search(str(error)) is not None


def random_state(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device.type).get_rng_state(device)  # type: ignore[no-any-return]


def set_random_state(device: torch.device, state: torch.Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device.type).set_rng_state(state, device)


def has_windows_driver() -> bool:
    """Whether GPUs go through Windows' driver, as they also do under WSL. It spills a full card into RAM, slowly."""
    return sys.platform == "win32" or "microsoft" in platform.release().lower()
