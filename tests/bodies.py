"""A two-layer model whose forward a test writes, and the check that every placement test makes."""

import copy

import pytest
import torch
from torch import nn

import autoplace
from tests.rig import MISMATCH, gradients, on, same, scatter

DEVICE_ERROR = MISMATCH + "|1D CPU|on cpu|to numpy"


class Pair(nn.Module):
    def __init__(self, body=None, a=None, b=None):
        super().__init__()
        self.a, self.b, self.body = a or nn.Linear(4, 4), b or nn.Linear(4, 4), body

    def forward(self, x, *rest, **named):
        return self.body(self, x, *rest, **named) if self.body else self.b(self.a(x))


class Layer(nn.Linear):
    """A module with weights of its own, whose forward a test writes."""

    def __init__(self, body):
        super().__init__(4, 4)
        self.body = body

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)

    def project(self, x):
        return super().forward(x)


class OtherCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, block, h):
        ctx.block, ctx.h = block, h.detach()
        return block(h)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            result = ctx.block(ctx.h.requires_grad_())
            assert result.device == gradient.device
            result.backward(gradient)
        return None, ctx.h.grad


def rows():
    return torch.randn(3, 4)


def split(rig):
    return {"a": rig.a, "b": rig.b}


def placed(model, device_map, **options):
    return autoplace.attach(copy.deepcopy(model), device_map, **options)


def fails_without_autoplace(model, device_map, *args, **kwargs):
    with pytest.raises((RuntimeError, TypeError), match=DEVICE_ERROR):
        scatter(model, device_map)(*args, **kwargs)


def check(model, device_map, *inputs, device, **options):
    """It fails without autoplace. With it, outputs and gradients equal the one-device run, twice over."""
    fails_without_autoplace(model, device_map, *on(device, copy.deepcopy(inputs)))
    attached = placed(model, device_map, **options)
    for _ in range(2):  # library modules are watched only the first time
        got, want = attached(*on(device, copy.deepcopy(inputs))), model(*copy.deepcopy(inputs))
        same(got, want)
        got.square().sum().backward()
        want.square().sum().backward()
        same(gradients(attached), gradients(model))
    return attached


def mode_is_on():
    return torch.overrides.has_torch_function((torch.ones(1),))
