"""GPU-only kernels, put in by the library that transformers uses for it."""

import copy

import pytest
from torch import nn

import autoplace
from tests.bodies import Pair, rows
from tests.rig import gradients, same

kernels = pytest.importorskip("kernels")
launched = []


def launch(tensor):
    if tensor.is_cpu:
        raise ValueError("Pointer argument (at 0) cannot be accessed from Triton (cpu tensor?)")
    launched.append(tensor.device)
    return tensor


@kernels.use_kernel_forward_from_hub("rotate")
def rotate(x):
    return x.flip(-1)


@kernels.use_kernel_forward_from_hub("Squash")
class Squash(nn.Module):
    def forward(self, x):
        return x.tanh()


@kernels.use_kernelized_func(rotate)
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.squash = nn.Linear(4, 4), Squash()

    def forward(self, x):
        return rotate(self.squash(self.linear(x)))


class FastSquash(nn.Module):
    def forward(self, x):
        return launch(x).tanh()


class FastRotate(nn.Module):
    def forward(self, x):
        return launch(x).flip(-1)


class Repository:
    def __init__(self, layer):
        self.load = lambda: layer


def kernelize(model):
    """As `from_pretrained`, `train` and `eval` do: one choice for the whole model."""
    mapping = {"Squash": {"xpu": Repository(FastSquash)}, "rotate": {"xpu": Repository(FastRotate)}}
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        return kernels.kernelize(model, mode=kernels.Mode.TRAINING, device="xpu")


@pytest.mark.parametrize("again", [False, True])
def test_the_host_part_runs_plain_code_and_the_rest_its_kernels(rig, again):
    (gpu,), plain, x = rig.accelerators(1), Pair(a=Block(), b=Block()), rows()
    model = kernelize(copy.deepcopy(plain))
    with pytest.raises(ValueError, match="cpu tensor"):
        model(x)
    autoplace.attach(model, {"a": gpu, "b": "cpu"})
    if again:
        model(x)
        kernelize(model)
    launched.clear()
    got, want = model(x), plain(x)
    assert launched == [gpu, gpu]
    same(got, want)
    got.sum().backward()
    want.sum().backward()
    same(gradients(model), gradients(plain))
    with pytest.raises(ValueError, match="cpu tensor"):
        autoplace.detach(model).b(x)


def test_a_model_with_kernels_is_planned_and_keeps_them(rig):
    (gpu,), plain = rig.accelerators(1), Pair(a=Block(), b=Block())
    model = kernelize(copy.deepcopy(plain)).to(gpu)
    got, want = (autoplace.plan(each, {0: "1GiB"}, example=(rows(),), train=True) for each in (model, plain))
    assert got.peak_bytes == want.peak_bytes
    launched.clear()
    model(rows().to(gpu))
    assert len(launched) == 4


def test_another_gpu_only_layer_is_named_as_the_cause(rig):
    model = autoplace.attach(Pair(lambda m, x: launch(m.a(x))), "cpu")
    with pytest.raises(ValueError, match="cpu tensor") as caught:
        model(rows())
    assert "runs only on a GPU" in caught.value.__notes__[0]
    with pytest.raises(autoplace.PlacementError, match="runs only on a GPU"):
        autoplace.plan(model, {0: "1GiB"}, example=(rows(),))
