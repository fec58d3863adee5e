"""A plain `attach` keeps a separate network of adapters beside the layers that they have taken over."""

import copy
import io

import pytest
import torch
from torch import nn

import autoplace
from autoplace.testing import simulate
from tests.auto.support import Net, SideAdapter, batch, places

FORWARDS = {"stem": 0, "blocks.0": 0, "blocks.1": 1, "head": 1}
BACKWARDS = {name: 1 - index for name, index in FORWARDS.items()}


@pytest.fixture(autouse=True)
def two_devices():
    with simulate(2):
        yield


def network_for(model):
    return nn.ModuleList(SideAdapter(block.up) for block in model.blocks)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_it_finds_the_layers_of_a_copied_model(duplicate):
    model = duplicate(autoplace.attach(Net(depth=2), FORWARDS))
    network = autoplace.attach(network_for(model)).to(0)
    assert list(map(places, network)) == [{"sim:0"}, {"sim:1"}]


def test_its_own_map_wins_over_a_new_map_for_the_model():
    model = autoplace.attach(Net(depth=2), FORWARDS)
    network = autoplace.attach(autoplace.attach(network_for(model)), 1)
    autoplace.attach(model, BACKWARDS)
    assert places(network) == {"sim:1"}


def test_its_optimizer_may_have_stepped_before_it_moved():
    def trained(device_map):
        torch.manual_seed(0)
        model = autoplace.attach(Net(depth=2).requires_grad_(False), device_map)
        network = network_for(model).to(0)
        optimizer = torch.optim.Adam(network.parameters(), lr=0.01, foreach=True)
        for _ in range(2):
            model(batch()).square().mean().backward()
            optimizer.step()
            autoplace.attach(network)
        return network

    spread, whole = trained(FORWARDS), trained(0)
    assert places(spread) == {"sim:0", "sim:1"}
    assert all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(spread.parameters(), whole.parameters(), strict=True))
