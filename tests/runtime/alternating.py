"""The fuzzer's second kind of program: a chain of checkpointed blocks that take turns on the cards.

Each runs with early recomputation and without. Outputs, gradients, random states and the order of all recomputations
must be the same to the bit, with no race. Without dropout, they must also be those of one device.
"""

import contextlib
import copy
import random

import torch
import torch.nn.functional as F
from torch import nn

import autoplace
from autoplace.runtime.modules.state import state_of
from tests.runtime.programs import CHECKPOINTS, Node

WRAPPERS = {
    **CHECKPOINTS,
    "plain": lambda block, x, y: block(x, y),
    "nested": lambda block, x, y: CHECKPOINTS["checkpoint"](CHECKPOINTS["checkpoint"], block, x, y),
    "with a residual": lambda block, x, y: CHECKPOINTS["checkpoint"](lambda x, y: block(x, y).sin() + x, x, y),
}
# What becomes of a block's result, its input and the tensor that all blocks share.
JOINS = {
    "next": lambda new, old, shared: (new, shared),
    "scaled": lambda new, old, shared: (new * 0.5, shared),
    "residual": lambda new, old, shared: (new + old, shared),
    "kept for later": lambda new, old, shared: (new, new),
    "dropped": lambda new, old, shared: (old, shared),
    "detached": lambda new, old, shared: (new.detach(), shared),
}
PASSES = ("backward", "accumulated", "retained", "grad of weights", "grad of the middle")


class Block(nn.Module):
    def __init__(self, rng, number, dropout):
        super().__init__()
        self.inner, self.number, self.dropout = Node(rng, 0, pure=True), number, dropout
        self.linear = nn.Linear(4, 4)

    def forward(self, x, y, log):
        log.append(self.number)
        return self.linear(F.dropout(self.inner(x, y), self.dropout)).tanh()


class Chain(nn.Module):
    def __init__(self, rng):
        super().__init__()
        count, self.dropout = rng.randint(3, 10), rng.choice([0, 0.3])
        self.blocks = nn.ModuleList(Block(rng, number, self.dropout) for number in range(count))
        self.blocks[: rng.choice([0, 0, 2])].requires_grad_(False)
        self.wrappers = [rng.choice(["checkpoint"] * 12 + list(WRAPPERS)) for _ in self.blocks]
        self.joins = [rng.choice(["next"] * 12 + list(JOINS)) for _ in self.blocks]

    def forward(self, x, y, log):
        middle = x
        for block, wrapper, join in zip(self.blocks, self.wrappers, self.joins, strict=True):
            new = WRAPPERS[wrapper](lambda x, y, block=block: block(x, y, log=log), x, y)
            x, y = JOINS[join](new, x, y)
            middle = x if block.number == len(self.blocks) // 2 else middle
        return x, lambda: middle


class Log:
    """Not a list, which `attach` would look into."""

    def __init__(self):
        self.entries = []
        self.append = self.entries.append


def observe(model, device, kind):
    torch.manual_seed(1)
    model.zero_grad()
    log, found = Log(), []
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for _ in range(2 if kind == "accumulated" else 1):
        output, middle = model(torch.randn(4, 4).to(device), torch.randn(4, 4).to(device), log)
        loss = output.square().sum()
        if kind.startswith("grad"):
            inputs = weights[len(weights) // 2 :] if kind == "grad of weights" else [middle()]
            found += torch.autograd.grad(loss, inputs, allow_unused=True)
        else:
            loss.backward(retain_graph=kind == "retained")
        if kind == "retained":
            loss.backward()
    values = [output, *found, *(weight.grad for weight in weights)]
    return [torch.zeros(()) if each is None else each.detach().cpu() for each in values], log.entries


def judge(seed, devices, simulation=None):
    """One of: invalid (it fails on one device), equal, raised and different. `simulation` adds the check for races."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model, kind, turn = Chain(rng), rng.choice(PASSES), rng.randint(1, 3)
    device_map = {f"blocks.{index}": devices[index // turn % len(devices)] for index in range(len(model.blocks))}
    try:
        one_device, _ = observe(copy.deepcopy(model).to(devices[0]), devices[0], kind)
    except Exception:
        return "invalid", ""
    autoplace.attach(model, device_map)
    runs = []
    try:
        for ahead in (0, rng.randint(1, 3)):
            state_of(model).options.ahead = ahead
            with simulation.timeline() if simulation else contextlib.nullcontext() as line:
                values, order = observe(model, devices[0], kind)
            runs.append((values, order, [torch.rand(2, device=device).cpu() for device in devices]))
            if line and line.races:
                return "different", line.races[0]
    except Exception as error:
        return "raised", f"{type(error).__name__}: {str(error)[:150]}"
    (late, late_order, late_draws), (early, early_order, early_draws) = runs
    # With a thread for each card, torch itself may take independent branches in either order.
    exact = {"rtol": 0, "atol": 0} if simulation else {}
    if early_order != late_order if simulation else sorted(early_order) != sorted(late_order):
        return "different", f"blocks ran in the order {early_order}, not {late_order}"
    try:
        torch.testing.assert_close([early, early_draws], [late, late_draws], **exact)
        if not model.dropout:
            for got, want in zip(early, one_device, strict=True):
                torch.testing.assert_close(*torch.broadcast_tensors(got, want), rtol=1e-3, atol=1e-3)
    except AssertionError as error:
        return "different", str(error).splitlines()[-1]
    return "equal", ""
