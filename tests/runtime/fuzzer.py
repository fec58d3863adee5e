"""Random programs, run on one device and scattered: `python -m tests.runtime.fuzzer COUNT [FIRST_SEED]`.

It runs COUNT programs on random maps, and as many on alternating maps of two and three devices.
"""

import collections
import copy
import random
import sys
import warnings

import torch

import autoplace
from tests.runtime import alternating
from tests.runtime.programs import Node


def observe(model, device, mode):
    torch.manual_seed(1)
    model.zero_grad()
    leaves = [torch.randn(4, 4).to(device).requires_grad_() for _ in range(2)]
    with {"train": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}[mode]():
        inputs = [leaf * 1 for leaf in leaves]
        output = model(*inputs)
    if output.requires_grad:
        output.square().sum().backward()
    gradients = [each.grad for each in (*leaves, *model.parameters())]
    # Autograd gives zeros or nothing for an unused tensor, depending on the nodes in between.
    return [output, *inputs, *(torch.zeros(4, 4) if each is None else each for each in gradients), *model.buffers()]


def program(seed, devices):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model = Node(rng, 2)
    paths = [path for path, module in model.named_modules() if isinstance(module, Node)]
    device_map = {path: rng.choice([*devices, *devices, "cpu"]) for path in paths}
    inner = [path for path in paths if path and device_map[path] != "cpu" and not len(model.get_submodule(path).parts)]
    stream = [path for path in inner if rng.random() < 0.5] or False
    return model, device_map, stream, rng.choice(["train"] * 4 + ["no_grad", "inference"])


@torch.inference_mode()
def differentiates_in_inference_mode():
    """Before torch 2.12, `torch.func` gives zeros there, so one device has no right answer to compare with."""
    return torch.func.grad(torch.sum)(torch.ones(1)).item() == 1


def judge(seed, devices):
    """One of: invalid (it fails on one device), equal, refused, raised and different."""
    model, device_map, stream, mode = program(seed, devices)
    steps = {name for node in model.modules() if isinstance(node, Node) for name, *_ in node.steps}
    if mode == "inference" and steps & {"grad", "jvp"} and not differentiates_in_inference_mode():
        return "invalid", ""
    with warnings.catch_warnings(action="ignore"):
        try:
            want = observe(copy.deepcopy(model).to(devices[0]), devices[0], mode)
        except Exception:
            return "invalid", ""
        autoplace.attach(model, device_map, stream=stream)
        try:
            runs = [observe(model, devices[0], mode) for _ in range(2)]
        except Exception as error:
            # CUDA's autograd engine cannot hand a gradient of `torch.func.grad` to another card, even after a `.to()`.
            if "grad" in steps and devices[0].type == "cuda" and "storage of TensorWrapper" in str(error):
                return "invalid", ""
            if isinstance(error, autoplace.PlacementError) and "may differ from one device" in str(error):
                return "refused", ""
            return "raised", f"{type(error).__name__}: {str(error)[:150]}"
    try:
        torch.testing.assert_close(runs, [want, want], check_device=False, rtol=1e-3, atol=1e-3, equal_nan=True)
    except AssertionError as error:
        return "different", str(error).splitlines()[-1]
    return "equal", ""


def tally_of(judge_one, count, seed):
    tally = collections.Counter()
    while tally.total() - tally["invalid"] < count:
        verdict, detail = judge_one(seed)
        tally[verdict] += 1
        if verdict in ("different", "raised"):
            print(seed, verdict, detail, flush=True)
        seed += 1
    return tally


def main(count, first=0):
    from autoplace.testing import simulate

    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
    simulation = simulate(3)
    devices = simulation.devices
    judges = {
        "random maps": lambda seed: judge(seed, devices[:2]),
        "alternating maps": lambda seed: alternating.judge(seed, devices[: 2 + seed % 2], simulation),
    }
    tallies = {name: tally_of(judge_one, count, first) for name, judge_one in judges.items()}
    for name, tally in tallies.items():
        print(f"{name}: {dict(tally)}")
    return any(tally["different"] for tally in tallies.values())


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
