"""Keeping a dispatch mode at the bottom of every thread's stack, outside any `with` block."""

import contextlib
import ctypes
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from autoplace._torch.support import find

THREAD_START = "_bootstrap_inner"  # the method of `Thread` that runs first on the new thread

_C: Any = torch._C
push: Callable[[TorchDispatchMode], object] = find("torch._C:_push_on_torch_dispatch_stack")
_pop = find("torch._C:_pop_torch_dispatch_stack")
_count = find("torch._C:_len_torch_dispatch_stack")
_at = find("torch._C:_get_dispatch_stack_at")
# With it, `torch.tensor(..., device=...)` builds on the host, and then moves by an operator that a mode sees.
_build_on_host = find("torch._C:_set_only_lift_cpu_tensors")


def pop() -> None:
    _pop(None)


def is_empty() -> bool:
    return not _count()


def is_on_stack(mode: TorchDispatchMode) -> bool:
    return any(_at(index) is mode for index in range(_count()))


def insert_beneath(mode: TorchDispatchMode) -> None:
    """Put the mode under this thread's others, since an open `with` block pops whatever is on top when it ends.

    `__enter__` is left out, because it sets flags for the whole process that turn `torch.compile` off.
    """
    _rearrange(lambda modes: [mode, *(each for each in modes if each is not mode)])
    _build_on_host(True)


def remove(mode: TorchDispatchMode) -> None:
    _rearrange(lambda modes: [each for each in modes if each is not mode])
    _build_on_host(False)


@contextlib.contextmanager
def without(mode: TorchDispatchMode) -> Iterator[None]:
    was_there = is_on_stack(mode)
    try:
        if was_there:
            remove(mode)
        yield
    finally:
        if was_there:
            insert_beneath(mode)


@contextlib.contextmanager
def within(mode: TorchDispatchMode) -> Iterator[None]:
    was_there = is_on_stack(mode)
    try:
        insert_beneath(mode)
        yield
    finally:
        if not was_there:
            remove(mode)


def _rearrange(change: Callable[[list[Any]], list[Any]]) -> None:
    modes = [_pop(None) for _ in range(_count())][::-1]
    for mode in change(modes):
        push(mode)


def never_compile(function: Callable[..., Any], with_callees: bool = False) -> None:
    """Keep `torch.compile` from compiling a function's frame. Its decorator would cost a microsecond a call."""
    frames = _C._dynamo.eval_frame
    callees = frames._FrameAction.SKIP if with_callees else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, callees))


# Threads that are running already. Python lets one thread run code on another only as its profiler.

_Profiler = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
_profilers: list[Any] = []  # a sleeping thread may call one at any later time


def run_on_other_threads(function: Callable[[], None]) -> None:
    """Each other thread calls `function` once, before its next call. It takes the place of that thread's profiler."""

    def once(*_: object) -> int:
        sys.setprofile(None)
        function()
        return 0

    api = ctypes.pythonapi
    if len(sys._current_frames()) == 1:
        return
    if sys.version_info >= (3, 12):
        own, for_new_threads = sys.getprofile(), threading.getprofile()
        if own is None:
            threading.setprofile_all_threads(once)
            threading.setprofile(for_new_threads)
        return

    def call(name: str, *addresses: Any) -> int | None:
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * len(addresses))
        result: int | None = signature((name, api))(*addresses)
        return result

    _profilers.append(_Profiler(once))
    own = call("PyThreadState_Get")
    state = call("PyInterpreterState_ThreadHead", call("PyInterpreterState_Get"))
    while state:
        if state != own:
            call("_PyEval_SetProfile", state, _profilers[-1], None)
        state = call("PyThreadState_Next", state)
