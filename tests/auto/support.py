"""A small network whose weights dwarf its activations, and devices measured in multiples of them."""

import copy

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from autoplace.testing import simulate

WIDTH = 128


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.scale = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return self.down(self.up(x).tanh()) * self.scale


class Net(nn.Module):
    def __init__(self, depth=12, reentrant=None):
        super().__init__()
        self.reentrant = reentrant
        self.stem, self.head = nn.Linear(8, WIDTH), nn.Linear(WIDTH, 8)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + (block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant))
        return self.head(x)


class SideAdapter(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.down, self.up = nn.Linear(WIDTH, 1, bias=False), nn.Linear(1, WIDTH, bias=False)
        self.base, layer.forward = layer.forward, self.forward

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def mostly_frozen(model):
    for name, weight in model.named_parameters():
        weight.requires_grad_(name.endswith("scale") or name.startswith("stem"))
    return model


def size(model):
    return sum(weight.nbytes for weight in model.parameters())


def devices_of(*shares):
    """Each holds this share of a `Net`."""
    with torch.device("meta"):
        whole = size(Net())
    return simulate(len(shares), [int(share * whole) for share in shares])


def places(model):
    return {str(weight.device) for weight in model.parameters()}


def twins(**options):
    model = mostly_frozen(Net(**options))
    return model, copy.deepcopy(model)


def batch(rows=4, device=0):
    return torch.linspace(-1, 1, rows * 8).view(rows, 8).to(device)


def train(model, device=0, rows=(4, 4), trained=None):
    weights = [weight for weight in (trained or model).parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam(weights, lr=0.01, foreach=True)
    for count in rows:
        optimizer.zero_grad()
        model(batch(count, device)).square().mean().backward()
        optimizer.step()
    return [weight.detach().cpu().clone() for weight in weights]
