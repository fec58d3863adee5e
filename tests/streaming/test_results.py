"""A streamed model gives the resident one's outputs and gradients."""

import copy
import os
import random

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import autoplace
from autoplace.structure.blocks import find_blocks
from tests import tiny
from tests.rig import MISMATCH, gradients, on, same
from tests.streaming.support import WIDTH, Block, Stack, check, host_names, no_races, step, twins
from tests.zoo import ZOO, outputs_of

QUICK = "AUTOPLACE_THOROUGH" not in os.environ  # each model then takes one form of checkpointing
every_form = pytest.mark.parametrize("reentrant", [None, False, True])


@pytest.fixture
def gpu(rig):
    return rig.devices[-1]


@every_form
@pytest.mark.parametrize("options", [{}, {"pin": 0}, {"repair": "never"}, {"hooks": "boundaries"}], ids=str)
def test_a_step_with_dropout(rig, gpu, reentrant, options):
    streamed, resident = twins(Stack(reentrant=reentrant, dropout=0.3), gpu, **options)
    check(rig, streamed, resident, gpu)
    assert len(host_names(streamed)) == 32
    with pytest.raises(RuntimeError, match=MISMATCH):
        step(autoplace.detach(streamed), gpu)


@every_form
def test_on_a_split(rig, reentrant):
    first, second = rig.accelerators(2)
    model = Stack(reentrant=reentrant, dropout=0.3)
    device_map = {"": first} | {f"blocks.{index}": second for index in range(4, 8)}
    streamed = autoplace.attach(
        copy.deepcopy(model), device_map, stream=["blocks.1", "blocks.3", "blocks.4", "blocks.7"]
    )
    check(rig, streamed, autoplace.attach(model, device_map), first)


def run_zoo(model, inputs):
    numpy.random.seed(1)  # wav2vec2 draws its masks there
    torch.manual_seed(1)
    model.zero_grad()
    outputs = outputs_of(model(**copy.deepcopy(inputs)))
    sum(output.square().mean() for output in outputs).backward()
    return outputs, gradients(model)


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.filterwarnings("ignore")
def test_the_zoo(rig, gpu, name):
    model, inputs = ZOO[name]()
    blocks = find_blocks(model) or set(model.children())
    for weight in (weight for block in blocks for weight in block.parameters()):
        weight.requires_grad_(weight.dim() < 2)
    names = [path for path, x in model.named_modules() if x in blocks and any(w.dim() > 1 for w in x.parameters())]
    streamed, resident = twins(model, gpu, stream=names)
    assert host_names(streamed)
    for reentrant in (None, len(name) % 2 == 0) if QUICK else (None, False, True):
        if reentrant is not None and not enable_checkpointing(streamed, reentrant) & enable_checkpointing(
            resident, reentrant
        ):
            break
        with no_races(rig):
            got = run_zoo(streamed, on(gpu, inputs))
        same(got, run_zoo(autoplace.attach(resident), on(gpu, inputs)))


def enable_checkpointing(model, reentrant):
    if getattr(model, "supports_gradient_checkpointing", False):
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    elif getattr(model, "_supports_gradient_checkpointing", False) and hasattr(model, "_gradient_checkpointing_func"):
        model.enable_gradient_checkpointing(lambda block, *args: checkpoint(block, *args, use_reentrant=reentrant))
    else:
        return False
    return True


@given(
    orders=st.lists(st.lists(st.integers(0, 4), min_size=1, max_size=6), min_size=2, max_size=3),
    seed=st.integers(0, 99),
)
def test_blocks_that_repeat_are_skipped_or_run_out_of_turn(rig, gpu, orders, seed):
    choose = random.Random(seed).choice
    streamed, resident = twins(Stack(5, choose([None, False, True])), gpu, pin=choose([0, 0.4]))
    with no_races(rig):
        for streamed.order in orders:
            resident.order = streamed.order
            same(step(streamed, gpu), step(resident, gpu))


def test_generate(rig, gpu):
    streamed, resident = twins(tiny.llama().requires_grad_(False), gpu)
    prompt = torch.tensor([[5, 6, 7]], device=gpu)
    with no_races(rig):
        got = streamed.generate(prompt, max_new_tokens=5)
    assert got.tolist() == resident.generate(prompt, max_new_tokens=5).tolist()


@every_form
def test_autocast(rig, gpu, reentrant):
    with torch.autocast(rig.kind, torch.bfloat16):
        check(rig, *twins(Stack(3, reentrant), gpu), gpu)


class ChecksItself(Block):
    def forward(self, x):
        return checkpoint(lambda x: super(ChecksItself, self).forward(x) @ self.up.weight, x, use_reentrant=self.form)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("repair", ["auto", "never"])
def test_a_checkpoint_inside_the_block(rig, gpu, reentrant, repair):
    model = Stack(0)
    model.blocks, model.order = nn.ModuleList(ChecksItself(0.3) for _ in range(3)), range(3)
    for block in model.blocks:
        block.form = reentrant
    check(rig, *twins(model, gpu, repair=repair), gpu)


class Reaches(Stack):
    def forward(self, x):
        hidden = self.blocks[0].forward(self.stem(x))
        return self.blocks[2].up(hidden) @ self.blocks[1].up.weight.T


def test_a_parent_that_reaches_into_a_block_computes_on_the_device(rig, gpu):
    streamed, resident = twins(Reaches(3), gpu)
    with autoplace.trace() as traced:
        check(rig, streamed, resident, gpu)
    assert {(copy.kind, copy.target) for copy in traced} == {("upload", gpu), ("operand", gpu)}


def test_a_write_to_a_frozen_weight_is_kept(gpu):
    model = nn.Sequential(nn.Identity(), nn.Embedding(4, 8, max_norm=1.0)).requires_grad_(False)
    model.register_parameter("first", nn.Parameter(torch.ones(1)))
    streamed, resident = twins(model, gpu, stream=["1"])
    same(*(each(torch.arange(4, device=gpu)) for each in (streamed, resident)))
    same(streamed[1].weight, resident[1].weight)
    assert streamed[1].weight.is_cpu


def test_a_write_to_a_saved_activation_still_raises(gpu):
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Tanh()))
    output = autoplace.attach(model, gpu, stream=["1"])(torch.ones(4, device=gpu))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.mul_(2).sum().backward()


def test_weights_that_are_unfrozen_later_train_with_a_warning(gpu):
    streamed, resident = (each.requires_grad_() for each in twins(Stack(2), gpu))
    with pytest.warns(UserWarning, match="require gradients"):
        same(step(streamed, gpu), step(resident, gpu))


def test_transforms_and_inference_mode(gpu):
    (streamed, resident), x = twins(Stack(2), gpu), torch.randn(3, 4).to(gpu)
    for transform in (torch.inference_mode(), torch.vmap, lambda f: torch.func.grad(lambda x: f(x).sum())):
        same(transform(streamed.__call__)(x), transform(resident.__call__)(x))


@pytest.mark.filterwarnings("ignore")
def test_blocks_compile_and_the_whole_model_says_why_not(rig, gpu):
    torch.compiler.reset()
    streamed, resident = twins(Stack(3), gpu)
    with pytest.raises(autoplace.PlacementError, match="each block"):
        torch.compile(streamed, backend="eager")(torch.ones(2, 4, device=gpu))
    for block in streamed.blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    check(rig, streamed, resident, gpu)
    assert streamed.blocks[0](torch.ones(WIDTH, device=gpu)).device == gpu
    torch.compiler.reset()
