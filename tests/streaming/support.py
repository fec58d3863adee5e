"""A stack of frozen blocks with small trainable parts, and the comparison with its resident twin."""

import contextlib
import copy

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import autoplace
from tests.rig import gradients, same

WIDTH = 64
BLOCK_BYTES = 2 * 4 * WIDTH * (WIDTH + 1)


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.up, self.down = (nn.Linear(WIDTH, WIDTH).requires_grad_(False) for _ in range(2))
        self.norm, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(dropout)

    def forward(self, x):
        return x + self.down(self.dropout(self.up(self.norm(x)).tanh()))


class Stack(nn.Module):
    def __init__(self, depth=8, reentrant=None, dropout=0.0):
        super().__init__()
        self.stem, self.blocks = nn.Linear(4, WIDTH), nn.ModuleList(Block(dropout) for _ in range(depth))
        self.reentrant, self.order = reentrant, range(depth)

    def forward(self, x):
        x = self.stem(x)
        for index in self.order:
            block = self.blocks[index]
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def twins(model, device, **options):
    return autoplace.attach(copy.deepcopy(model), device, **{"stream": True} | options), copy.deepcopy(model).to(device)


def step(model, device):
    torch.manual_seed(1)
    model.zero_grad()
    output = model(torch.randn(2, 4).to(device))
    output.square().mean().backward()
    return output.detach(), gradients(model)


@contextlib.contextmanager
def no_races(rig):
    """Only simulated devices can tell."""
    if rig.kind != "sim":
        yield
        return
    with rig.simulation.timeline() as line:
        yield
    assert line.races == [], line.races


def check(rig, streamed, resident, device):
    for _ in range(2):  # the second step knows the order
        with no_races(rig):
            got = step(streamed, device)
        same(got, step(resident, device))


def host_names(model):
    return {name for name, weight in model.named_parameters() if weight.is_cpu}
