"""Times one job of `jobs.py`, placed in one way: `python -m benchmarks.one_job flux2 --fp8 --way plan`.

It runs on the cards that it finds, real or null. Its last line is JSON, with the mean of the later half of its steps.
"""

import argparse
import json
import statistics
import time

import torch

from benchmarks import jobs
from tests import nullcuda
from tests.nullcuda import readings

GIB = 2**30
USABLE = 0.9  # of each card's free memory, as the budget for a map


def _budgets():
    return {card: int(USABLE * torch.cuda.mem_get_info(card)[0]) for card in range(torch.cuda.device_count())}


def whole(job):
    job.model.to("cuda")


def launcher(job):
    import autoplace

    autoplace.enable()
    whole(job)


def planned(job, **options):
    import autoplace

    example = job.inputs(job.largest, "cpu")
    plan = autoplace.plan(job.model, _budgets(), example=example, train=job.loss is not None, **options)
    print(plan)
    autoplace.attach(job.model, plan)
    peaks = [nbytes / GIB for device, nbytes in plan.peak_bytes.items() if device.type != "cpu"]
    return {"planned_seconds": plan.step_seconds, "planned_gib": peaks}


def dispatched(job):
    """As `device_map="auto"` would place it. accelerate counts only the weights."""
    from accelerate import dispatch_model, infer_auto_device_map
    from accelerate.utils import get_balanced_memory

    blocks = list(job.model._no_split_modules)
    budgets = get_balanced_memory(job.model, _budgets() | {"cpu": 1 << 40}, no_split_module_classes=blocks)
    dispatch_model(job.model, infer_auto_device_map(job.model, budgets, no_split_module_classes=blocks))


def in_groups(job):
    from diffusers.hooks import apply_group_offloading

    options = {"offload_type": "block_level", "num_blocks_per_group": 1, "use_stream": True}
    apply_group_offloading(job.model, torch.device("cuda"), **options)


WAYS = {
    "whole": whole,
    "launcher": launcher,
    "plan": planned,
    "one-cut": lambda job: planned(job, alternate=False),
    "stream": lambda job: planned(job, stream=True),
    "accelerate": dispatched,
    "groups": in_groups,
}


def totals():
    """Each counts up from the start of the process."""
    cards = range(torch.cuda.device_count())
    for card in cards:
        torch.cuda.synchronize(card)
    found = {"seconds": time.perf_counter(), "python_seconds": time.process_time()}
    found["flushes"] = sum(torch.cuda.memory_stats(card).get("num_alloc_retries", 0) for card in cards)
    if nullcuda.is_on():
        found["up_gb"] = sum(readings.counts(card).uploaded for card in cards) / 1e9
        found["down_gb"] = sum(readings.counts(card).downloaded for card in cards) / 1e9
    return found


def measured(title, work):
    before = totals()
    result = work()
    row = {name: total - before[name] for name, total in totals().items()}
    print(title, *(f"{name} {value:.2f}" for name, value in row.items()), flush=True)
    return row, result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    jobs.add_flags(parser)
    parser.add_argument("--way", choices=WAYS, default="whole")
    parser.add_argument("--steps", type=int, default=8)
    flags = parser.parse_args()

    job = jobs.JOBS[flags.job](flags)
    _, expected = measured("placing", lambda: WAYS[flags.way](job))
    step = jobs.loop_of(job)
    rows = [measured(number, lambda number=number: step(number))[0] for number in range(flags.steps)]
    result = {name: statistics.mean(row[name] for row in rows[len(rows) // 2 :]) for name in rows[0]}
    result["peak_gib"] = [torch.cuda.max_memory_allocated(card) / GIB for card in range(torch.cuda.device_count())]
    if nullcuda.is_on():
        result["host_gib"] = readings.host_bytes() / GIB
    print(json.dumps(result | (expected or {})))


if __name__ == "__main__":
    main()
