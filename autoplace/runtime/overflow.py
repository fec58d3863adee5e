"""Makes a fused optimizer skip a step whose gradients overflowed on several devices.

`GradScaler` adds up one flag for each device, and hands the sum to the optimizer as `found_inf`. The fused kernels skip
only if it is exactly 1. At 2 they would write the infinite gradients into every weight.
"""

import torch

from autoplace.runtime.step_hooks import StepHook


def _make_flag_one(optimizer: torch.optim.Optimizer) -> None:
    flag = getattr(optimizer, "found_inf", None)
    if isinstance(flag, torch.Tensor):
        optimizer.found_inf = flag.clamp(max=1)  # type: ignore[attr-defined]


GUARD = StepHook(_make_flag_one)
