"""`plan()`."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from autoplace.hardware.devices import DeviceLike
from autoplace.planning.budgets import lack_of_margin
from autoplace.planning.result.plan import Plan
from autoplace.planning.result.wording import about_the_disk
from autoplace.planning.settings import checked_settings


def plan(
    model: object,
    max_memory: Mapping[Any, int | float | str] | int | str | None = None,
    *,
    example: object = None,
    train: bool = False,
    lora_rank: int | None = None,
    optimizer: str | float = "adamw",
    assume_dtype: torch.dtype | str | None = None,
    no_split: Iterable[str | type] | None = None,
    fixed: Mapping[str, DeviceLike] | None = None,
    stream: bool = False,
    speeds: Mapping[str, float] | None = None,
    accumulation: bool = False,
    ddp: bool = False,
    alternate: bool = True,
) -> Plan:
    """Choose a device map: the cuts that leave the fullest device emptiest, or blocks that alternate if that is faster.

    The model is left as it was, and may be on the meta device. Raises `DoesNotFitError` if no cut fits.

    Args:
        model: A module, a dict of modules or a diffusers pipeline.
        max_memory: Each device's budget, such as `{0: "32GiB", 1: "90%", "cpu": "64GB"}`, or one amount for each of
            this process's accelerators. By default, their free memory less a reserve.
        example: One call's inputs, as a tuple or a dict of keywords; for several components, a dict of those by
            name. Without it, activations are not counted.
        train: Count gradients, optimizer state and what backward keeps, for the parameters that require gradients.
        lora_rank: Plan for a frozen model with adapters of this rank yet to be added to its linear layers.
        optimizer: A name such as "adamw", "adamw_fused", "adamw8bit", "amsgrad" or "sgd", or the bytes of state for
            each trainable parameter.
        assume_dtype: Plan for frozen weights stored in this type, or in "nf4", "fp4" or "int4".
        no_split: The classes, or class names, whose modules stay on one device.
        fixed: Devices for some components or modules, such as `{"text_encoder": "cpu"}`.
        stream: Let as few frozen blocks as will do wait on the host. A `"cpu"` budget then limits those, except
            for weights that are mapped from files. If RAM cannot cache these, a warning gives the disk's time.
        speeds: For alternating and for the estimates of time, as in `{"link": 24e9, "flops": 150e12}`. By default they
            are measured, if the devices are here. `"disk"` may be given too, or alone, and is otherwise taken as 2e9.
        accumulation: Gradients are kept from one call to the next.
        ddp: Count DistributedDataParallel's buckets, which are a second copy of the gradients.
        alternate: Let checkpointed blocks take turns on the cards. With `False`, each card gets one stretch.
    """
    # The solver would double the time of `import autoplace`.
    from autoplace.planning.solve.problem import Problem
    from autoplace.planning.solve.solver import best_plan

    settings = checked_settings(train, lora_rank, optimizer, assume_dtype, stream, speeds, accumulation, ddp, alternate)
    problem = Problem(model, max_memory, example, no_split, fixed)
    found = best_plan(problem, settings)
    if warning := lack_of_margin(problem.budgets):
        warnings.warn(warning, stacklevel=2)
    streaming = found._details.streaming if found._details else None
    if streaming and streaming.mapped and streaming.mapped.outgrows_ram:
        warnings.warn(about_the_disk(streaming.mapped), stacklevel=2)
    return found
