"""What torch runs at the end of its import, in every process that has null cards."""

import ctypes
import os
import time
from pathlib import Path

import psutil
import torch

from tests.nullcuda import readings

# These only make views or manage memory, or read a value through a real copy.
UNWRAPPED = {
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to", "set_"),
    *("resize_", "empty", "empty_strided", "record_stream", "is_pinned", "_local_scalar_dense", "_fused_sdp_choice"),
}
SHAPES_ONLY = {"convolution", "convolution_backward"}  # they need cuDNN
COMPOSITES = {"copy_"}
COMPUTED_BY_HAND = {  # in src/values.h
    *("_fused_rms_norm", "_fused_rms_norm_backward"),
    *("_thnn_fused_lstm_cell", "_thnn_fused_lstm_cell_backward_impl"),
    *("_thnn_fused_gru_cell", "_thnn_fused_gru_cell_backward"),
    *("_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_backward"),
    *("_scaled_dot_product_efficient_attention", "_scaled_dot_product_efficient_attention_backward"),
}
TAKEN_BY_THE_SYSTEM = 2 << 30


def install():
    _wrap_kernels()
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    clock = ctypes.PyDLL(None).nullcuda_now
    clock.restype = ctypes.c_double
    time.perf_counter = lambda: clock()
    if "NULLCUDA_RAM" in os.environ:
        _pretend_ram(int(float(os.environ["NULLCUDA_RAM"]) * 2**30))


def _wrap_kernels():
    library = ctypes.CDLL(str(Path(os.environ["NULLCUDA_BUILD"], "operators.so")))
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        if not full_name.startswith("aten::") or name in UNWRAPPED:
            continue
        on_host = has_kernel(full_name, "CPU") or has_kernel(full_name, "CompositeExplicitAutograd")
        has_values = has_kernel(full_name, "CUDA") and (on_host or name in COMPUTED_BY_HAND)
        is_special = name in SHAPES_ONLY | COMPOSITES and not overload
        if has_values or is_special:
            library.nullcuda_wrap(f"aten::{name}".encode(), overload.encode(), is_special and name in SHAPES_ONLY)


def _pretend_ram(total):
    real = psutil.virtual_memory()

    def virtual_memory():
        return real._replace(total=total, available=max(total - TAKEN_BY_THE_SYSTEM - readings.host_bytes(), 0))

    psutil.virtual_memory = virtual_memory
