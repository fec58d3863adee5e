"""Fake tensors, and watching a step that runs on them."""

import contextlib
import functools
import logging
import threading
from collections.abc import Iterator
from typing import Any

import torch

from autoplace._torch.support import find

_FAKES = "torch._subclasses.fake_tensor"

TorchDispatchMode: Any = find("torch.utils._python_dispatch:TorchDispatchMode", object)
FakeTensor = find(f"{_FAKES}:FakeTensor")
NEEDS_VALUES = (
    find(f"{_FAKES}:DataDependentOutputException", NotImplementedError),
    find(f"{_FAKES}:DynamicOutputShapeException", NotImplementedError),
)
HOST_ATTENTION = find("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu")
HOST_ATTENTION_BACKWARD = find("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu_backward")
UNCHECKED_VIEW = find("torch:ops.aten._unsafe_view")
GROUPED_PRODUCT = find("torch:ops.aten._grouped_mm.default")
MATH_ATTENTION = find("torch:ops.aten._scaled_dot_product_attention_math")
READ_NUMBER = find("torch:ops.aten._local_scalar_dense.default")
without_function_modes = find("torch._C:DisableTorchFunction")
without_dispatch_modes = find("torch.utils._python_dispatch:_disable_current_modes")
tree_map_only = find("torch.utils._pytree:tree_map_only")


def has_cuda_kernels() -> bool:
    """Whether this is a build for CUDA, told by a fused kernel that only those have."""
    name = "aten::_fused_rms_norm"
    has_kernel = find("torch._C:_dispatch_has_kernel_for_dispatch_key")
    return find("torch:ops.aten._fused_rms_norm", None) is not None and bool(has_kernel(name, "CUDA"))


def fake_on_host(mode: Any, meta: torch.Tensor) -> torch.Tensor:
    return FakeTensor(mode, meta, torch.device("cpu"))  # type: ignore[no-any-return]


def is_fake_of(mode: Any, value: Any) -> bool:
    return issubclass(type(value), FakeTensor) and value.fake_mode is mode


def set_device_object(tensor: Any, device: torch.device) -> None:
    """Make a fake tensor's `.device` give this very object."""
    if isinstance(tensor, FakeTensor):
        tensor.fake_device = device


def new_fake_mode() -> Any:
    """Its fakes refuse `data_ptr()`. By default they give 0, and Triton would launch a kernel on that."""
    keep_cuda_stand_in()
    mode = find(f"{_FAKES}:FakeTensorMode")(allow_non_fake_inputs=True)
    mode._allow_unsafe_data_ptr_access = False
    return mode


@functools.cache
def keep_cuda_stand_in() -> None:
    """Make the stand-in that fake mode needs on a CUDA build without a GPU, on a thread that never ends.

    torch 2.11 gives it to the first thread that asks, frees it with that thread, and then goes on using it.
    """
    if not torch.backends.cuda.is_built() or torch.cuda.is_available():
        return
    make, is_made = find("torch._C:_ensureCUDADeviceGuardSet"), threading.Event()
    if threading.current_thread() is threading.main_thread():
        make()
        return

    def make_and_stay() -> None:
        try:
            make()
        finally:
            is_made.set()
        threading.Event().wait()

    threading.Thread(target=make_and_stay, name="autoplace fake CUDA", daemon=True).start()
    is_made.wait()


@contextlib.contextmanager
def quiet_fake_errors() -> Iterator[None]:
    """A fake operator logs a traceback before it raises."""
    log = logging.getLogger(_FAKES)
    before = log.level
    log.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        log.setLevel(before)


@contextlib.contextmanager
def outside_autocast() -> Iterator[None]:
    """Autocast frees its copies of the weights only when its outermost block ends, so leave the caller's blocks."""
    with torch.autocast("cpu", enabled=False):
        depth = 1
        while torch.autocast_decrement_nesting():
            depth += 1
        try:
            yield
        finally:
            for _ in range(depth):
                torch.autocast_increment_nesting()


def newest_node_number() -> int:
    """The number of the autograd node that this thread made last."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def running_node_number() -> int | None:
    """The number of the autograd node whose backward is running, if one is."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def run_backward(loss: torch.Tensor) -> None:
    """`loss.backward()`, except that function modes stay on while checkpointed blocks are recomputed."""
    torch.autograd.graph._engine_run_backward(
        (loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


@functools.cache
def writes_first_argument(op: Any) -> bool:
    arguments = op._schema.arguments
    return bool(arguments) and arguments[0].alias_info is not None and arguments[0].alias_info.is_write


@functools.cache
def writes_any_argument(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def asks_for_address(error: Exception) -> bool:
    """Whether a fake tensor raised it, when a raw kernel asked where its data is."""
    return "Cannot access data pointer" in str(error)
