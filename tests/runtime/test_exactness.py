"""Ordinary code that a copy could get wrong without any error."""

import copy
import functools
import gc
import inspect
import operator
import pickle
import sys
import threading
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import autoplace
from autoplace.runtime.checkpointing import turns
from tests.bodies import Layer, OtherCheckpoint, Pair, check, mode_is_on, placed, rows, split
from tests.rig import gradients, same


def with_child(parent, child):
    return Pair(parent, b=Layer(child))


def residual(m, x):
    hidden = m.a(x)
    return m.b(hidden) + hidden.sin()


def writes_to_the_result(m, x):
    hidden = m.a(x)
    m.b(hidden).mul_(3)
    return hidden * 1


def tags(m, x):
    hidden = m.a(x)
    hidden.factor = 3.0
    return m.b(hidden) * hidden.answer


def counts_in_a_callback(m, x):
    log = {"x": m.a(x), "steps": 0}
    return m.b(log, lambda: log.update(steps=2)) * log["steps"] * log["factor"]


def writes_through_data(m, x):
    hidden = m.a(x)
    first = m.b(hidden).detach()
    hidden.data.mul_(2)
    return first + m.b(hidden)


def masks_a_gradient(m, x):
    hidden = m.b(m.a(x))
    hidden.register_hook(lambda gradient: gradient * x)
    return hidden


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(factor)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.saved_tensors[0], gradient


def selectively(m, x):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten._to_copy.default])
    return checkpoint(m.b, m.a(x), use_reentrant=False, context_fn=contexts)


def project(m, h):
    return m.project(h)


PROGRAMS = {
    "private copy of a slice": (
        lambda m, x: (lambda h: m.b(h[:, :2]) + h)(m.a(x)),
        lambda m, h: m.project(h.flatten().relu_().view(3, 2).repeat(1, 2)),
    ),
    "private copy of an expansion": (
        lambda m, x: m.b(x[:1].expand(3, 4)) + m.a(x),
        lambda m, h: m.project(h.contiguous().mul_(2)),
    ),
    "hook on an argument": (residual, lambda m, h: (h.register_hook(torch.neg), m.project(h))[1]),
    "hook after a write": (
        lambda m, x: (lambda h: m.b(h) + h)(m.a(x)),
        lambda m, h: (h.add_(h.detach()).mul_(2).register_hook(torch.ones_like), m.project(h))[1],
    ),
    "gradients turned back on": (
        lambda m, x: (lambda h: torch.no_grad()(m.b)(h))(m.a(x)),
        torch.enable_grad()(project),
    ),
    "returned argument": (writes_to_the_result, lambda m, h: h.add_(m.bias)),
    "returned view": (writes_to_the_result, lambda m, h: h.add_(m.bias)[1:]),
    "attributes": (tags, lambda m, h: (setattr(h, "answer", 2), m.project(h) * h.factor)[1]),
    "callback": (counts_in_a_callback, lambda m, log, tick: (tick(), log.update(factor=3), m.project(log["x"]))[2]),
    "write through data": (writes_through_data, project),
    "child's write through data": (residual, lambda m, h: (h.data.mul_(2), m.project(h))[1]),
    "tensor hook": (masks_a_gradient, project),
    "custom backward": (lambda m, x: Reversed.apply(m.b(x), m.a(x)), project),
    "selective checkpoint": (selectively, lambda m, h: m.project(h) * (h > 0).float()),
    "vmap in a checkpoint": (lambda m, x: checkpoint(torch.vmap(m.b), m.a(x), use_reentrant=False), project),
    "one factor for a list": (lambda m, x: torch._foreach_mul([m.a(x)], m.b(x).sum().detach())[0], project),
}


def saves_and_then_writes(m, x):
    hidden = m.a(x)
    result = m.b(hidden)
    hidden.data.mul_(2)
    return result


def test_backward_reads_what_was_written_through_data(rig):
    check(with_child(saves_and_then_writes, project), split(rig), rows(), device=rig.a)


def test_a_write_through_data_is_refused_once_a_checkpoint_has_the_copy(rig):
    def parent(m, x):
        return checkpoint(saves_and_then_writes, m, x, use_reentrant=False)

    with pytest.raises(autoplace.PlacementError, match=r"through \.data"):
        placed(with_child(parent, project), split(rig))(rows())


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_one_device_result(rig, name):
    check(with_child(*PROGRAMS[name]), split(rig), rows(), device=rig.a)


def test_hooks_and_retained_gradients_of_a_result(rig):
    model, x, seen = Pair(lambda m, x: (lambda h: (h.square().sum(), h))(m.b(m.a(x)))), rows(), []
    for each in (placed(model, split(rig)), model):
        loss, hidden = each(x)
        hidden.retain_grad()
        hidden.register_hook(lambda gradient: gradient * x)
        hidden.register_hook(torch.zeros_like).remove()
        for _ in range(2):
            (loss + hidden.sum()).backward(retain_graph=True)
        seen.append((hidden.grad, gradients(each)))
    same(*seen)


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.functionalize])
def test_a_write_between_two_calls_under_a_transform(rig, transform):
    model, x = Pair(lambda m, x: (lambda h: m.b(h) + m.b(h.add_(1)))(m.a(x))), rows()
    same(transform(placed(model, split(rig)))(x.to(rig.a)), transform(model)(x))


def test_a_write_to_one_of_two_views_is_refused(rig):
    def parent(m, x, second):
        return (lambda h: m.b(h[:, :2], h[:, second : second + 2]))(m.a(x))

    attached = placed(with_child(parent, lambda m, left, right: left.mul_(2) + right), split(rig))
    with warnings.catch_warnings(action="error"):
        attached(rows(), 2)
    with pytest.raises(autoplace.PlacementError, match="may differ from one device"):
        attached(rows(), 1)


ON_HOST = {
    "off": lambda m, h, kind: torch.autocast(kind, enabled=False)(m.project)(h.float()),
    "off by the tensor's device": lambda m, h, _: torch.autocast(h.device.type, enabled=False)(m.project)(h.float()),
    "overflow": lambda m, h, _: (m.project(h) * 300).pow(2).sum(),
    "library layer": lambda m, h, _: m.softmax(m.project(h)),
}


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("name", ON_HOST)
def test_the_host_follows_the_accelerators_autocast(rig, name, checkpointed):
    def parent(m, x):
        hidden = m.a(x).to(m.b.weight.device)
        return checkpoint(m.b, hidden, rig.kind, use_reentrant=False) if checkpointed else m.b(hidden, rig.kind)

    model, x, seen = with_child(parent, ON_HOST[name]), rows().to(rig.b), []
    model.b.softmax = nn.Softmax(-1)
    for each in (placed(model, {"a": rig.b, "b": "cpu"}), model.to(rig.b)):
        with torch.autocast(rig.kind, torch.float16):
            outputs = [each(x) for _ in range(2)]
        (outputs[1].square().sum().log()).backward()
        seen.append((outputs, gradients(each)))
    same(*seen, rtol=1e-2, atol=1e-3)


def test_a_generator_shares_the_callers_objects(rig):
    class Stepper(nn.Linear):
        def generate(self, history):
            for _ in range(2):
                yield history.append(self(history[-1]))

    history = [rows().to(rig.a)]
    for _ in placed(Stepper(4, 4), rig.b).generate(history):
        history.append(torch.zeros(4, device=rig.a))
    assert len(history) == 5 and history[3].shape == (4,)


REPLAYS = {
    "a weight as an argument": lambda m, x, on: (
        functools.partial(checkpoint, use_reentrant=True) if on else operator.call
    )(lambda h, weight: m.b(F.dropout(h * weight)), m.b(x), m.a.weight[:3]),
    "another library's": lambda m, x, on: (OtherCheckpoint.apply if on else operator.call)(
        lambda h: h * m.b(h), m.a(x)
    ),
}


def dropout_gradients(rig, model, *args):
    torch.manual_seed(1)
    model.zero_grad()
    model(rows().to(rig.a), *args).square().sum().backward()
    return gradients(model)


@pytest.mark.parametrize("name", REPLAYS)
def test_dropout_is_replayed(rig, name):
    model = placed(Pair(REPLAYS[name], b=nn.Sequential(nn.Linear(4, 4), nn.Dropout())), split(rig))
    same(dropout_gradients(rig, model, True), dropout_gradients(rig, model, False))


def test_a_composable_checkpoint_replays_dropout(rig):
    model = nn.Sequential(Pair(b=nn.Sequential(nn.Linear(4, 4), nn.Dropout())))
    plain, wrapped = (placed(model, {"": rig.a, "0.b": rig.b}) for _ in range(2))
    composable_checkpoint(wrapped[0])
    same(dropout_gradients(rig, wrapped), dropout_gradients(rig, plain))


@pytest.mark.parametrize("patient", [True, False])
def test_a_forward_pass_waits_for_another_threads_recomputation(rig, monkeypatch, patient):
    monkeypatch.setattr(turns, "PATIENCE", 5.0 if patient else 0.01)
    calls, intruder = [], threading.Thread(target=lambda: other(torch.ones(64, 4, device=rig.b)))

    def child(m, h):
        calls.append(None)
        if len(calls) == 3:
            intruder.start()
            intruder.join(0.3)
        return m.project(F.dropout(h))

    other = placed(nn.Sequential(nn.Linear(4, 4), nn.Dropout()), rig.b)
    model = placed(with_child(lambda m, x, run: run(m.b, m.a(x)), child), split(rig))
    want = dropout_gradients(rig, model, operator.call)
    with warnings.catch_warnings(record=True, action="always") as caught:
        got = dropout_gradients(rig, model, functools.partial(checkpoint, use_reentrant=False))
        intruder.join()
    assert any("One thread runs a model" in str(each.message) for each in caught) != patient
    if patient:
        same(got, want)


def test_a_global_hook_is_watched(rig):
    model, x = nn.Sequential(nn.Linear(4, 4)), rows()
    attached = placed(model, rig.b)
    attached(x)
    with nn.modules.module.register_module_forward_hook(lambda module, args, output: output + x):
        same(attached(x), model(x))


def test_a_trusted_library_module_that_is_told_another_device(rig):
    class Table(nn.Embedding):
        __module__ = "diffusers.toy"
        forward = eval(
            "lambda self, device: self.weight * torch.ones(4, device=device)", {**globals(), "__name__": __module__}
        )

    attached = placed(Table(2, 4), rig.b)
    same(attached(rig.b), attached(rig.a))


@pytest.mark.parametrize("part", ["a child", "the model"])
def test_a_shallow_copy_runs_its_own_weights(rig, part):
    model, x, seen = Pair(), rows(), []
    for each in (placed(model, split(rig)), model):
        twin = copy.copy(each.b if part == "a child" else each)
        twin._parameters = {name: 2 * weight for name, weight in twin._parameters.items()}
        twin._modules = dict(zip(twin._modules, reversed(twin._modules.values()), strict=True))
        seen.append([twin.forward(x) if part != "a child" else None, twin(x), each(x)])
    same(*seen)


class Residual(Pair):
    def forward(self, x):
        return residual(self, x)


def test_a_graph_module_pickles(rig):
    model, x = torch.fx.symbolic_trace(Residual()), rows()
    same(pickle.loads(pickle.dumps(placed(model, split(rig))))(x), model(x))


@pytest.mark.parametrize("stream", [False, ["b"]])
def test_del_frees_a_model_without_the_garbage_collector(rig, stream):
    model = Pair(b=nn.Sequential(nn.Linear(4, 4)).requires_grad_(False))
    placed(model, split(rig), stream=stream)(rows()).sum().backward()  # the proofs run once
    gc.collect()
    gc.disable()
    try:
        autoplace.attach(model, split(rig), stream=stream)(rows()).sum().backward()
        weights = list(map(weakref.ref, model.parameters()))
        del model
        assert [weight() for weight in weights] == [None] * 4
    finally:
        gc.enable()


def test_a_method_outlives_its_model(rig):
    model, x = Pair(residual), rows()
    forward = placed(model, split(rig)).forward
    same([forward(x), forward(x)], [model(x)] * 2)


def test_ctrl_c_in_a_recomputation_or_its_clean_up(sim):
    model = placed(Pair(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=True)), {"a": 0, "b": 1})
    x, count, remaining = rows().to(0), 0, 0

    def interrupt(frame, event, _):
        nonlocal remaining
        names = frame.f_back.f_globals["__name__"], frame.f_globals["__name__"]
        is_plain = not frame.f_code.co_flags & inspect.CO_GENERATOR and frame.f_code.co_name[0] != "<"
        if (
            names[0].startswith(
                ("autoplace.runtime", "autoplace.streaming", "autoplace.diagnostics", "autoplace.transfer")
            )
            and not names[1].startswith("autoplace.testing")
            and is_plain
        ):
            remaining -= 1
            if remaining == 0:
                raise KeyboardInterrupt

    model(x).sum().backward()
    while remaining <= 0:
        remaining = count = count + 1
        sys.settrace(interrupt)
        try:
            model(x).sum().backward()
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        assert (mode_is_on(), torch.sim.current_device(), model.b(x).device) == (False, 0, x.device), count
    assert count > 100
