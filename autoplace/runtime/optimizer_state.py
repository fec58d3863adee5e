"""Makes optimizer state follow its weight. Repair cannot: torch's `foreach` path compares devices beforehand."""

import torch

from autoplace import transfer
from autoplace._torch import mode_stack
from autoplace.runtime.step_hooks import StepHook


def _bring_to_weights(optimizer: torch.optim.Optimizer) -> None:
    if torch.compiler.is_compiling():
        return
    with mode_stack.without_modes():
        away = [
            (state, key, weight)
            for weight, state in optimizer.state.items()
            if isinstance(weight, torch.Tensor) and isinstance(state, dict)
            for key, value in state.items()
            if isinstance(value, torch.Tensor) and value.device != weight.device and not _belongs_on_host(value)
        ]
    if away:
        with transfer.outside_the_model():
            for state, key, weight in away:
                state[key] = transfer.send(state[key], weight.device)


def _belongs_on_host(value: torch.Tensor) -> bool:
    """A step count, or the state of an optimizer that pages or offloads it."""
    return value.is_cpu and (value.dim() == 0 or getattr(value, "is_paged", False) or value.is_pinned())


FOLLOWS_WEIGHTS = StepHook(_bring_to_weights)
