"""The paged work that `autoplace check` compares with plain torch."""

import contextlib
import functools
import gc
import importlib.util
import io
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from autoplace.auto.session import Session, enable
from autoplace.cli.check_training import compare
from autoplace.errors import PlacementError
from autoplace.paging import mirror
from autoplace.text.sizes import format_size

# A GPU's allocator works in blocks of 20 MiB, and cuBLAS keeps a workspace. A simulated device needs neither.
_CHANNELS, _SIMULATED_CHANNELS = 512, 32
_DEPTH = 16
_SHARE = 0.5  # of the peak, as the limit

Work = Callable[[torch.device], list[Tensor]]


def checks(devices: list[torch.device]) -> Iterator[tuple[str, Callable[[], str]]]:
    for device in devices:
        if not hasattr(torch.get_device_module(device.type), "Stream"):
            continue
        yield f"pages of {device} that are out", functools.partial(_describe_mirror, device)
        yield f"paged convolutions on {device}, trained and saved", functools.partial(_equals_plain, _train, device)
        if device.type in ("cuda", "xpu") and importlib.util.find_spec("triton"):
            yield f"a Triton kernel on paged weights of {device}", functools.partial(_equals_plain, _launch, device)


def _describe_mirror(device: torch.device) -> str:
    return "stay readable in pinned memory" if mirror.works(device) else "are empty, and only the guards protect them"


def _model(device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    width = _SIMULATED_CHANNELS if device.type == "sim" else _CHANNELS
    layers = (nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(1, width)) for _ in range(_DEPTH))
    return nn.Sequential(nn.Conv2d(3, width, 1), *layers).to(device)


def _train(device: torch.device) -> list[Tensor]:
    """The momentum is compared, since it holds every gradient. The weights barely move."""
    model = _model(device)
    optimizer, images = torch.optim.SGD(model.parameters(), 1e-6, momentum=0.9), torch.randn(2, 3, 4, 4).to(device)
    for _ in range(3):
        optimizer.zero_grad()
        model(images).sin().sum().backward()
        optimizer.step()
    file = io.BytesIO()
    torch.save([*model.state_dict().values(), *(state["momentum_buffer"] for state in optimizer.state.values())], file)
    saved: list[Tensor] = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    return saved


def _launch(device: torch.device) -> list[Tensor]:
    from autoplace.cli.check_triton import add_one

    weights = list(_model(device).requires_grad_(False).parameters())
    with torch.accelerator.device_index(device.index):
        for weight in 2 * weights:
            weight.sum()
            add_one(weight)
    return [weight.cpu() for weight in weights]


def _equals_plain(work: Work, device: torch.device) -> str:
    torch.accelerator.reset_peak_memory_stats(device.index)
    want = work(device)
    gc.collect()
    torch.accelerator.empty_cache()
    peak = torch.accelerator.max_memory_allocated(device.index) - torch.accelerator.memory_allocated(device.index)
    limits = {device: torch.accelerator.memory_reserved(device.index) + int(_SHARE * peak)}
    with contextlib.redirect_stderr(io.StringIO()), enable(limits) as session:
        got, moved = work(device), _downloaded(session)
        gc.collect()
    if not moved:
        raise PlacementError("nothing was paged, so nothing was checked.")
    return f"{compare(got, want)}, after paging {format_size(moved)}"


def _downloaded(session: Session) -> int:
    return sum(card.downloaded for card in session._pager.readings().values())
