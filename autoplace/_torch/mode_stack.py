"""Keeping a function mode on a thread outside any `with` block."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from autoplace._torch.support import find

without_modes: Callable[[], Any] = find("torch._C:DisableTorchFunction", contextlib.nullcontext)
_count = find("torch._C:_len_torch_function_stack")
_push = find("torch._C:_push_on_torch_function_stack")
_pop = find("torch._C:_pop_torch_function_stack")
_defaults = find("torch:_GLOBAL_DEVICE_CONTEXT")


def insert_beneath(mode: TorchFunctionMode) -> None:
    """Open blocks pop whatever is on top when they end, and `set_default_device` expects its mode at the bottom."""
    modes = _take_all()
    modes.insert(bool(modes) and modes[0] is getattr(_defaults, "device_context", None), mode)
    _put_back(modes)


def remove_lowest(mode: TorchFunctionMode) -> None:
    modes = _take_all()
    if (index := next((index for index, each in enumerate(modes) if each is mode), None)) is not None:
        del modes[index]
    _put_back(modes)


def _take_all() -> list[Any]:
    return [_pop() for _ in range(_count())][::-1]


def _put_back(modes: list[Any]) -> None:
    for mode in modes:
        _push(mode)
