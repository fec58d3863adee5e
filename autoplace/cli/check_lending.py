"""Two cards as one device, which `autoplace check` compares with one card that holds everything."""

import contextlib
import functools
import gc
import io
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from autoplace.auto.session import enable
from autoplace.cli.check_training import compare
from autoplace.hardware.amounts import free_and_total
from autoplace.text.sizes import format_size

Result = TypeVar("Result")


class _Size(NamedTuple):
    width: int
    hidden: int
    rows: int
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return 2 * _DEPTH * self.width * self.hidden * self.dtype.itemsize


_DEPTH = 12
_SIMULATED = _Size(64, 256, 4, torch.float32)
_SMALL = _Size(1024, 2048, 8, torch.float32)  # a GPU's allocator works in blocks of 20 MiB
_LARGE = _Size(4096, 16384, 4096, torch.float16)  # so that the cards set the pace, and not Python
_SHARE = 0.95  # of the weights, as each card's limit
_WARM_UP, _TIMED = 2, 2  # steps


def checks(devices: list[torch.device]) -> Iterator[tuple[str, Callable[[], str]]]:
    for other in devices[1:] if hasattr(torch.get_device_module(devices[0].type), "Stream") else ():
        name = f"{devices[0]} and {other} as one device"
        yield f"{name} equal one card", functools.partial(_unless_not_borrowed, _equal_one_card, devices[0], other)
        yield f"speed of {name}", functools.partial(_unless_not_borrowed, _speed, devices[0], other)


def _equal_one_card(home: torch.device, other: torch.device) -> str:
    name_of = torch.get_device_module(home.type).get_device_name
    draw_alike = home.type == "sim" or name_of(home.index) == name_of(other.index)
    size = _SIMULATED if home.type == "sim" else _SMALL

    def train() -> list[Tensor]:
        torch.manual_seed(0)
        model = _Stack(size, nn.Dropout(0.2 * draw_alike)).to(home)
        hidden = torch.randn(size.rows, size.width).to(home).requires_grad_()
        results = []
        for _ in range(2):
            results.append(model(hidden))
            results[-1].square().mean().backward()
        return [tensor.detach().cpu() for tensor in (*results, hidden.grad) if tensor is not None]

    verdict = compare(_on_both(train, size, home, other), train())
    return f"{verdict}, with dropout" if draw_alike else f"{verdict}. Their models differ, so their random numbers may"


def _speed(home: torch.device, other: torch.device) -> str:
    size = _SIMULATED if home.type == "sim" else _LARGE
    if min(free_and_total(device)[0] for device in (home, other)) < 2 * size.nbytes:
        return f"not measured, since it needs {format_size(2 * size.nbytes)} free on each"

    def seconds() -> float:
        with torch.device("meta"):
            model = _Stack(size, nn.Identity())
        model.to_empty(device=home)
        hidden = torch.empty(size.rows, size.width, dtype=size.dtype, device=home, requires_grad=True)
        ends = []
        for _ in range(_WARM_UP + _TIMED):
            torch.autograd.grad(model(hidden), hidden, hidden)
            torch.accelerator.synchronize(home.index)
            ends.append(time.perf_counter())
        return (ends[-1] - ends[_WARM_UP - 1]) / _TIMED

    both, alone = _on_both(seconds, size, home, other), seconds()
    return f"a checkpointed step takes {both:.3g} s, which is {both / alone:.2f} of one card's"


def _on_both(work: Callable[[], Result], size: _Size, *devices: torch.device) -> Result:
    gc.collect()
    torch.accelerator.empty_cache()
    limits = {device: torch.accelerator.memory_reserved(device.index) + int(_SHARE * size.nbytes) for device in devices}
    with contextlib.redirect_stderr(said := io.StringIO()), enable(limits) as session:
        result, has_borrowed = work(), session._pager.is_lending
        gc.collect()
    if not has_borrowed:
        reasons = [line.partition(": ")[2] for line in said.getvalue().splitlines() if str(devices[1]) in line]
        raise _NotBorrowed(" ".join(reasons) or f"{devices[1]} was not used.")
    return result


class _NotBorrowed(Exception):
    """That is no fault. A card may be too slow to help."""


def _unless_not_borrowed(check: Callable[..., str], *devices: torch.device) -> str:
    try:
        return check(*devices)
    except _NotBorrowed as reason:
        return f"not checked. {reason}"


class _Stack(nn.Module):
    def __init__(self, size: _Size, middle: nn.Module) -> None:
        super().__init__()
        layer = functools.partial(nn.Linear, bias=False, dtype=size.dtype)
        self.blocks = nn.ModuleList(
            nn.Sequential(layer(size.width, size.hidden), middle, layer(size.hidden, size.width)) for _ in range(_DEPTH)
        )
        self.requires_grad_(False)

    def forward(self, hidden: Tensor) -> Tensor:
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False)
        return hidden
