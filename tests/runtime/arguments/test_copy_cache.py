"""A tensor crosses once per call, and what a module writes into it reaches the caller."""

import contextlib
import dataclasses
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests import tiny
from tests.bodies import Layer, Pair, check, fails_without_autoplace, placed, rows, split
from tests.rig import on, same

MODES = {"grad": contextlib.nullcontext, "no_grad": torch.no_grad, "inference": torch.inference_mode}
in_each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def flux2_map(rig):
    return rig.split(tiny.FLUX2_SPLIT)


@in_each_mode
def test_a_flux2_forward_makes_at_most_six_copies(rig, mode):
    model, batch = tiny.flux2(), tiny.flux2_inputs()
    fails_without_autoplace(model, flux2_map(rig), **on(rig.a, batch))
    attached, inputs = placed(model, flux2_map(rig)), on(rig.a, batch)
    for _ in range(2):
        with mode(), rig.watch() as seen:
            got = attached(**inputs).sample
        assert len(seen.copies) <= 6
        assert seen.syncs == seen.async_to_host == 0
        same(got, model(**batch).sample)


WRITES = {
    "method": lambda h: h.add_(1),
    "operator": lambda h: h.__imul__(2),
    "item": lambda h: h.__setitem__(0, 5.0),
    "view": lambda h: h.view(-1)[2:].zero_(),
    "out": lambda h: torch.neg(h, out=h),
    "copy": lambda h: h.copy_(torch.ones(3, 4)),
    "flag": lambda h: F.relu(h, inplace=True),
    "foreach": lambda h: torch._foreach_add_([h], 1.0),
}


@in_each_mode
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_to_the_source_makes_the_copy_stale(rig, mode, write):
    def body(m, x):
        h = m.a(x).detach()
        first = m.b(h)
        write(h)
        return first, m.b(h)

    model, x = Pair(body), rows()
    attached = placed(model, split(rig))
    with mode():
        same(attached(x.to(rig.a)), model(x))


@in_each_mode
@pytest.mark.parametrize("repair", ["auto", "never"])
def test_a_write_by_an_unwatched_module_makes_the_copy_stale(rig, mode, repair):
    def body(m, x):
        h = x - 0.1
        first = m.b(h)
        m.a(h)
        return first, m.b(h)

    model, x = Pair(body, a=nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4))), rows()
    attached = placed(model, split(rig), repair=repair)
    with mode():
        for _ in range(2):
            same(attached(x.to(rig.a)), model(x))


@in_each_mode
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_to_the_copy_reaches_the_caller(rig, mode, write):
    attached, x = placed(Layer(lambda m, h: write(h)), rig.b), rows()
    with mode():
        given = x.to(rig.a, copy=True)
        attached(given)
    write(x)
    same(given, x)


@pytest.mark.parametrize("write", [lambda h: h.unsqueeze_(0), lambda h: h.t_(), lambda h: h.resize_(2)])
def test_a_change_of_shape_reaches_the_caller(rig, write):
    x = rows()
    given = x.to(rig.a, copy=True)
    placed(Layer(lambda m, h: write(h)), rig.b)(given)
    same(given, write(x))


def test_gradients_flow_through_a_write(rig):
    def body(m, x):
        h = m.a(x)
        m.b(h)
        return h

    check(Pair(body, b=Layer(lambda m, h: h.add_(m.bias))), split(rig), rows(), device=rig.a)


def test_a_leaf_that_is_written_without_gradients(rig):
    def clamp(m, weight):
        with torch.no_grad():
            weight.clamp_(-0.1, 0.1)

    attached = placed(Pair(lambda m, x: m.b(m.a.weight), b=Layer(clamp)), split(rig))
    attached(rows())
    assert attached.a.weight.is_leaf and attached.a.weight.abs().max() <= 0.1


@dataclasses.dataclass
class State:
    total: torch.Tensor
    steps: int = 0


@in_each_mode
def test_changes_to_containers_reach_the_caller(rig, mode):
    def change(m, table, queue, state):
        table["sum"] = table["sum"] + 1
        table["inner"].append("added")
        del table["old"]
        queue.reverse()
        state.total, state.steps = state.total + 2, 1

    kept, first, second = (torch.zeros(2, device=rig.a) for _ in range(3))
    inner = [kept]
    table, queue, state = {"sum": first, "old": 1, "kept": kept, "inner": inner}, [first, second], State(first)
    with mode():
        placed(Layer(change), rig.b)(table, queue, state)
    assert list(table) == ["sum", "kept", "inner"]
    assert table["kept"] is kept and table["inner"] is inner and inner[0] is kept and inner[1] == "added"
    assert queue[0] is second and queue[1] is first
    same((table["sum"], state.total, state.steps), (torch.ones(2), torch.full((2,), 2.0), 1))
    assert table["sum"].device == state.total.device == rig.a


@pytest.mark.parametrize("through_a_module", [False, True])
def test_batch_norm_statistics_reach_their_owner(rig, through_a_module):
    def normalise(m, h, mean, variance):
        return F.batch_norm(h, mean, variance, m.bias, m.bias, training=True)

    def body(m, x):
        step = m.b if through_a_module else lambda *args: normalise(m.b, *args)
        return step(m.a(x), m.a.mean, m.a.variance) + step(x, m.a.mean, m.a.variance)

    model = Pair(body, b=Layer(normalise))
    model.a.register_buffer("mean", torch.zeros(4))
    model.a.register_buffer("variance", torch.ones(4))
    attached = check(model, split(rig), rows(), device=rig.a)
    same(dict(attached.named_buffers()), dict(model.named_buffers()))
    assert model.a.mean.abs().sum() > 0


def test_a_copy_made_without_gradients_is_not_used_with_them(rig):
    def body(m, x):
        h = m.a(x)
        with torch.no_grad():
            m.b(h)
        return m.b(h)

    check(Pair(body), split(rig), rows(), device=rig.a)


def test_a_source_that_comes_to_need_gradients(rig):
    def body(m, x):
        h = m.a(x).detach()
        m.b(h)
        return torch.autograd.grad(m.b(h.requires_grad_()).square().sum(), h, create_graph=True)[0]

    check(Pair(body), split(rig), rows(), device=rig.a)


def test_a_copy_outlives_neither_its_source_nor_the_call(rig):
    copies = []

    def body(m, x):
        m.b(x + 1)
        m.b(x)
        return [copy() is not None for copy in copies]

    attached = placed(Pair(body, b=Layer(lambda m, h: copies.append(weakref.ref(h)))), split(rig))
    x = rows().to(rig.a)
    assert attached(x) == [False, True]
    assert copies[1]() is None
