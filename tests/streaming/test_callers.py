"""Streaming keeps its results and its memory under threads, second derivatives and the caller's own hooks."""

import contextlib
import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks

from autoplace._torch import autograd_api, checkpoint_api
from autoplace.streaming import callers
from tests.rig import same
from tests.streaming.support import BLOCK_BYTES, Stack, step, twins


@contextlib.contextmanager
def within_three_blocks(sim):
    gc.collect()
    before = sim.used_bytes[sim.devices[0]]
    sim.reset()
    yield
    assert sim.peak_bytes[sim.devices[0]] - before < 3 * BLOCK_BYTES


@pytest.fixture
def pool():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as pool:
        yield pool
    sys.setswitchinterval(interval)


def test_threads_take_turns(sim, pool):
    streamed, resident = twins(Stack(6).requires_grad_(False), sim.devices[0])
    requests = list(torch.randn(12, 4).to(0))
    with within_three_blocks(sim):
        got = list(pool.map(streamed, requests))
    same(got, list(map(resident, requests)))


def test_threads_that_do_not_wait_share_the_blocks(rig, pool, monkeypatch):
    monkeypatch.setattr(callers.Callers, "await_turn", lambda self: None)
    requests = list(torch.randn(24, 4).to(rig.devices[0]).requires_grad_())
    streamed, resident = twins(Stack(2), rig.devices[0])
    got = pool.map(lambda x: torch.autograd.grad(streamed(x).sum(), x), requests)
    same(list(got), [torch.autograd.grad(resident(x).sum(), x) for x in requests])


def test_a_forward_that_waits_for_its_own_threads(rig, pool, monkeypatch):
    class Branches(Stack):
        def forward(self, x):
            hidden = self.stem(x)
            return sum(pool.map(lambda block: block(hidden), self.blocks, timeout=20))

    monkeypatch.setattr(callers, "PATIENCE", 0.05)
    same(*(step(model, rig.devices[0]) for model in twins(Branches(3), rig.devices[0])))


def penalty(model):
    x = torch.ones(1, 4, device=0, requires_grad=True)
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    slope.square().sum().backward()
    return model.stem.weight.grad


def test_a_graph_that_backward_builds_holds_no_block(sim):
    model = Stack()
    model.blocks.requires_grad_(False)
    for block in model.blocks:
        block.norm = torch.nn.Identity()  # its second derivative alone would take a block's room
    streamed, resident = twins(model, sim.devices[0])
    with within_three_blocks(sim):
        got = penalty(streamed)
    same(got, penalty(resident))


def test_hooks_that_a_backward_node_adds_end_with_it():
    x, seen = torch.ones(2, requires_grad=True), []
    hidden = x.sin()
    result = hidden.sum()
    result.grad_fn.register_prehook(lambda _: autograd_api.hook_rest_of_node(torch.clone, torch.clone))
    for node in (result.grad_fn, hidden.grad_fn):
        node.register_hook(lambda *_: seen.append(checkpoint_api.saved_tensor_hooks(True) is not None))
    result.backward()
    assert seen == [True, False] and checkpoint_api.saved_tensor_hooks(True) is None


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("hooks", [save_on_cpu, lambda: saved_tensors_hooks(torch.Tensor.detach, lambda x: x)])
def test_a_callers_hooks_get_no_weight(sim, hooks, reentrant):
    streamed, resident = twins(Stack(reentrant=reentrant), sim.devices[0])
    step(streamed, 0)
    with within_three_blocks(sim), sim.timeline() as line, hooks():
        got = step(streamed, 0)
    assert line.downloaded.get(sim.devices[0], 0) < BLOCK_BYTES
    same(got, step(resident, 0))


def test_a_callers_hooks_get_the_activations(rig):
    shapes = []
    for model in twins(Stack(2), rig.devices[0]):
        shapes.append([])
        with saved_tensors_hooks(lambda x: shapes[-1].append(x.shape) or x.detach(), lambda x: x):
            model(torch.ones(2, 4, device=rig.devices[0]))
    assert shapes[0] == [shape for shape in shapes[1] if shape != (64, 64)]


def by_count(function, x):
    """A checkpoint as other libraries write it: it finds each saved tensor again by its number."""
    count, again = iter(range(99)), []

    def unpack(number):
        if not again:
            with torch.enable_grad(), saved_tensors_hooks(lambda saved: again.append(saved.detach()), print):
                function(x.detach().requires_grad_())
        return again[number]

    with saved_tensors_hooks(lambda _: next(count), unpack):
        return function(x)


@pytest.mark.parametrize("part", ["", "up"])
def test_another_librarys_checkpoint_counts_the_same_twice(rig, part):
    class Counted(Stack):
        def forward(self, x):
            return by_count(self.blocks[0].get_submodule(part), self.stem(x))

    models = twins(Counted(2), rig.devices[0])
    same(*(step(model, rig.devices[0]) for model in models))
