"""`repair="everywhere"`."""

import os

import pytest
import torch
from torch import nn
from torch.nn import functional

import autoplace
from autoplace._torch import dispatch_api
from tests.rig import MISMATCH, gradients, same


def two_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


@pytest.fixture
def split(rig):
    made = []

    def split(model=None, repair="everywhere"):
        made.append(autoplace.attach(model or two_layers(), {"0": rig.a, "1": rig.b}, repair=repair))
        return made[-1]

    yield split
    for model in made:
        autoplace.detach(model)
    assert dispatch_api.mode_count() == 0


def step(model, inputs_on, labels_on):
    labels = torch.tensor([0, 3], device=labels_on)
    functional.cross_entropy(model(torch.ones(2, 4, device=inputs_on)), labels).backward()
    return torch.stack([weight.grad.norm() for weight in model.parameters()]).norm(), gradients(model)


def test_losses_and_sums_over_all_weights(rig, split):
    with pytest.raises(RuntimeError, match=MISMATCH):
        step(split(repair="auto"), rig.a, rig.b)
    same(step(split(), rig.a, rig.b), step(two_layers(), "cpu", "cpu"))


def test_optimizer_state_follows_its_weight(rig, split):
    def resumed(place, device):
        model = two_layers().to(device)
        optimizer = torch.optim.Adam(model.parameters(), foreach=True)
        for prepare in (lambda model: model, place):
            prepare(model)(torch.ones(4, device=device)).sum().backward()
            optimizer.step()
        return list(model.parameters())

    with pytest.raises(RuntimeError, match="same device"):
        resumed(lambda model: split(model, "auto"), rig.b)
    same(resumed(split, rig.b), resumed(lambda model: model, "cpu"))


def test_it_lasts_until_the_last_model_is_detached(rig, split):
    first, second = split(), split()
    autoplace.detach(first)
    split(second)
    assert (torch.ones(2, device=rig.a) + torch.ones(2, device=rig.b)).sum() == 4
    split(second, repair="auto")
    with pytest.raises(RuntimeError, match=MISMATCH):
        torch.ones(2, device=rig.a) + torch.ones(2, device=rig.b)


def test_blocks_that_are_open_end_as_they_should(rig, split):
    with torch.device(rig.b):
        model = split()
    assert torch.ones(1).is_cpu and (torch.ones(2, device=rig.a) + torch.ones(2, device=rig.b)).sum() == 4
    with torch.device(rig.b):
        autoplace.detach(model)
        assert torch.ones(1).device == rig.b


def test_a_default_device_can_be_unset(rig, split):
    torch.set_default_device(rig.b)
    try:
        split()
    finally:
        torch.set_default_device(None)
    assert torch.ones(1).is_cpu and dispatch_api.mode_count() == 1


def test_it_cannot_begin_inside_a_repair_block(split):
    model = two_layers()
    with autoplace.repair(), pytest.raises(autoplace.PlacementError, match="outside of it"):
        split(model)
    assert model[1].weight.is_cpu


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_workers_drop_it(split):
    split()
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=lambda _: dispatch_api.mode_count(), multiprocessing_context="fork"
    )
    assert list(loader) == [0] and dispatch_api.mode_count() == 1
