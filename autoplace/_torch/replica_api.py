"""The weights that DistributedDataParallel leaves alone."""

from torch import nn

_IGNORED = "_ddp_params_and_buffers_to_ignore"


def ignore(module: nn.Module, names: list[str]) -> None:
    vars(module)[_IGNORED] = [*getattr(module, _IGNORED, ()), *names]
