"""Code that others wrote gives the one-device result, cut between blocks or scattered at random."""

import copy
import random

import pytest
import torch
from torch import nn

import autoplace
from autoplace.runtime.call_state import thread
from autoplace.runtime.repair import mode
from autoplace.runtime.repair.rules import rule_for
from tests.bodies import DEVICE_ERROR, placed
from tests.rig import CPU, gradients, on, same, scatter
from tests.zoo import ZOO, outputs_of

LISTS = (nn.ModuleList, nn.Sequential)


def run(model, inputs):
    model.zero_grad()
    outputs = outputs_of(model(**copy.deepcopy(inputs)))
    sum(output.square().mean() for output in outputs).backward()
    return outputs, gradients(model)


def without_split_ties(model, device_map):
    first = {}
    weights = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {name: first.setdefault(id(weight), device_map(name)) for name, weight in weights}


def block_cut(model, devices):
    """Everything from the middle block of the longest list goes to the second device."""
    lists = [(name, module) for name, module in model.named_modules() if isinstance(module, LISTS)]
    path, blocks = max(lists, key=lambda each: sum(weight.numel() for weight in each[1].parameters()))
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    later = set(names[names.index(f"{path}.{len(blocks) // 2}".lstrip(".")) :])
    return without_split_ties(model, lambda name: devices[name.rpartition(".")[0] in later])


def random_map(model, devices, seed):
    choose = random.Random(seed).choice
    of_module = {name: choose(devices) for name, _ in model.named_modules(remove_duplicate=False)}
    return without_split_ties(model, lambda name: of_module[name.rpartition(".")[0]])


def check(model, inputs, device_map, caller, **options):
    with pytest.raises((RuntimeError, TypeError), match=DEVICE_ERROR):
        run(scatter(model, device_map), on(caller, inputs))
    attached, want = placed(model, device_map, **options), run(model, inputs)
    for _ in range(2):  # watched, then trusted
        got = run(attached, on(caller, inputs))
        same(got, want, atol=1e-4)
        assert {output.device for output in got[0]} == {caller}


@pytest.mark.parametrize("hooks", ["all", "boundaries"])
@pytest.mark.parametrize("name", ZOO)
def test_cut_between_blocks(rig, name, hooks):
    model, inputs = ZOO[name]()
    check(model, inputs, block_cut(model, (rig.a, rig.b)), rig.a, hooks=hooks)


@pytest.mark.parametrize("name", ZOO)
def test_every_submodule_on_a_random_device(rig, name):
    model, inputs = ZOO[name]()
    check(model, inputs, random_map(model, [*rig.devices[:3], CPU], seed=name), rig.devices[0])


@pytest.mark.parametrize("name", ZOO)
def test_on_one_device_nothing_changes_at_all(name):
    model, inputs = ZOO[name]()
    with torch.no_grad(), autoplace.trace() as traced:
        want = outputs_of(model(**inputs))
        same(outputs_of(autoplace.attach(model)(**inputs)), want, rtol=0, atol=0)
    assert traced.copies == []


@pytest.mark.parametrize("name", ZOO)
def test_after_one_call_no_operator_is_watched(name, monkeypatch):
    model, inputs = ZOO[name]()
    autoplace.attach(model)
    watched = set()
    monkeypatch.setattr(mode, "_ordinary", set())
    monkeypatch.setattr(mode, "_MOST_ORDINARY", 0)
    monkeypatch.setattr(mode, "rule_for", lambda op: watched.add(thread.call.scope.state.path) or rule_for(op))
    with torch.no_grad():
        model(**inputs)
        watched.clear()
        model(**inputs)
    assert watched <= ({""} if hasattr(model, "encode") else set())  # entry methods are always watched
