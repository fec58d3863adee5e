"""`autoplace check`: what a bug report needs to say about a machine, and whether autoplace works on it."""

import functools
import importlib.metadata
import itertools
import platform
import shutil
import subprocess
from collections.abc import Callable, Iterator
from typing import Any

import torch

from autoplace._torch import proofs
from autoplace.cli import check_lending, check_paging, check_training
from autoplace.errors import PlacementError
from autoplace.hardware import links
from autoplace.hardware.amounts import free_and_total
from autoplace.hardware.devices import CPU, accelerators
from autoplace.text.sizes import format_size
from autoplace.transfer import speeds

_LIBRARIES = ("accelerate", "transformers", "diffusers", "peft", "kernels", "bitsandbytes", "torchao", "optimum-quanto")

Check = tuple[str, Callable[[], str | None]]  # it raises on a fault, and may return what it measured


def run() -> bool:
    """Print the report line by line, so that a crash shows how far it came. True if there is no fault."""
    toolkit = f"CUDA {torch.version.cuda}" if torch.version.cuda else torch.version.hip and f"ROCm {torch.version.hip}"
    print(f"autoplace {version('autoplace') or '(not installed)'}, torch {torch.__version__} ({toolkit or 'no CUDA'})")
    print(f"Python {platform.python_version()} on {platform.platform()}")
    print(", ".join(f"{name} {found}" for name in _LIBRARIES if (found := version(name))))
    for line in _cards_of_the_driver():
        print(line)
    print(flush=True)
    faults = sum(not _passes(*check) for check in _checks(accelerators()))
    if faults:
        print(f"\nFaults: {faults}. Include all of this output in a bug report.")
    else:
        print("\nNo faults." if accelerators() else "\nNo faults, but with no accelerator no copy or step was checked.")
    return not faults


def version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _checks(devices: list[torch.device]) -> Iterator[Check]:
    for device in (*devices, CPU):
        yield str(device), functools.partial(_describe, device)
    if not devices and _cards_of_the_driver():
        yield "GPU", _refuse_unusable_gpu
    for feature in proofs.FEATURES:
        yield f"torch supports: {feature.name}", feature.require
    for source, target in itertools.permutations([CPU, *devices], 2):
        yield f"copy from {source} to {target}", functools.partial(_copy, source, target)
    if len(devices) > 1:
        yield "torchrun, for one replica on each device", _try_process_group
    if devices:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # it would round to 10 bits
            yield from check_training.checks(devices)
            yield from check_paging.checks(devices)
            yield from check_lending.checks(devices)


def _passes(name: str, check: Callable[[], str | None]) -> bool:
    try:
        measured = check()
    except Exception as error:
        cause = str(error) if isinstance(error, PlacementError) else f"{type(error).__name__}: {error}"
        print(f"FAULT  {name}: {cause}", flush=True)
        return False
    print(f"ok     {name}" + (f": {measured}" if measured else ""), flush=True)
    return True


def _describe(device: torch.device) -> str:
    name = getattr(torch.get_device_module(device.type), "get_device_name", lambda _: device.type)
    label = f"{platform.machine()}, {torch.get_num_threads()} threads" if device == CPU else name(device.index)
    try:
        free, total = free_and_total(device)
    except PlacementError:
        return f"{label}, whose memory cannot be read"
    return f"{label}, {format_size(free)} free of {format_size(total)}"


def _copy(source: torch.device, target: torch.device) -> str:
    if not all(links.delivers(source, target, count) for count in (16, 1 << 20)):
        raise PlacementError(f"it arrived with other values. {links.REMEDY}")
    return f"{speeds.bytes_per_second(source, target) / 1e9:.1f} GB/s"


def _try_process_group() -> str:
    """Some builds of torch for Windows cannot form one. That is no fault, since one process can use every device."""
    distributed: Any = torch.distributed
    try:
        store = distributed.TCPStore("127.0.0.1", 0, world_size=1, is_master=True)
        distributed.ProcessGroupGloo(store, 0, 1)
    except (AttributeError, RuntimeError, ValueError) as error:
        return f"not with this torch, so use one process. It says: {str(error).splitlines()[0]}"
    return "a process group starts"


def _refuse_unusable_gpu() -> None:
    if not torch.backends.cuda.is_built():
        raise PlacementError("this build of torch has no CUDA. Install one that has, as pytorch.org describes.")
    raise PlacementError(
        f"torch cannot use it. Check CUDA_VISIBLE_DEVICES, and that the driver supports CUDA {torch.version.cuda}."
    )


def _cards_of_the_driver() -> list[str]:
    """NVIDIA's driver knows of cards that torch cannot use."""
    if (program := shutil.which("nvidia-smi")) is None:
        return []
    command = [program, "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.replace(", ", ", driver ") for line in listing.splitlines() if line.strip()]
