"""Scripts with the habits of real trainers, under the launcher's patches."""

import contextlib
import copy
import io

import pytest
import torch
from accelerate import cpu_offload_with_hook
from torch import nn

import autoplace
from autoplace._torch import dispatch_api
from autoplace.auto import sharing
from autoplace.launch.session import launched
from tests.auto.support import WIDTH, Net, SideAdapter, batch, devices_of, mostly_frozen, places, size, train, twins
from tests.rig import same


def moves_its_model(device):
    model = mostly_frozen(Net(reentrant=False)).to(device)
    results = train(model, device)
    return results, torch.stack([x.grad.norm() for x in model.parameters() if x.requires_grad]).norm()


def loads_weights_one_by_one(device):
    weights = {name: value.to(device) for name, value in Net().state_dict().items()}
    with torch.device("meta"):
        model = Net()
    model.load_state_dict(weights, assign=True)
    del weights
    return train(mostly_frozen(model), device)


def unpickles_to_the_device(device):
    torch.save(Net(), file := io.BytesIO())
    file.seek(0)
    return train(mostly_frozen(torch.load(file, torch.device(device), weights_only=False)).train(), device)


def builds_on_the_device(device):
    values = Net().state_dict()
    with torch.device(device):
        model = Net()
    model.load_state_dict(values)
    return train(mostly_frozen(model), device)


def quantises_block_by_block(device):
    model = Net()
    for block in model.blocks:
        block.to(device).up.weight.data.mul_(0.5)
        block.to("cpu")
    return train(mostly_frozen(model).to(device), device)


def keeps_a_separate_network(device):
    model = Net().requires_grad_(False).to(device)
    network = nn.ModuleList(SideAdapter(block.up) for block in model.blocks).to(device)

    def step(x):
        for part in (network, *network):
            part.to(device)
        return model(x)

    return train(step, device, trained=network)


def encodes_trains_and_validates(device):
    encoder, model = Net().requires_grad_(False).to(device), mostly_frozen(Net()).to(device)
    first = train(nn.Sequential(encoder, model), device, trained=model)
    cpu_offload_with_hook(model, torch.device(device))
    with torch.no_grad():
        sample = model(batch(2, device))
    model.to("cpu")
    del encoder
    return first, sample, train(model, device)


HABITS = [
    moves_its_model,
    loads_weights_one_by_one,
    unpickles_to_the_device,
    builds_on_the_device,
    quantises_block_by_block,
    keeps_a_separate_network,
    encodes_trains_and_validates,
]


@pytest.mark.parametrize("shares", [(0.8, 0.8), (0.8,)], ids=["two", "one"])
@pytest.mark.parametrize("script", HABITS)
def test_a_script_for_one_large_device(script, shares):
    def run(device):
        torch.manual_seed(0)
        return script(device)

    want = run("cpu")
    devices_of(*shares)
    with launched({}):
        same(torch.utils._pytree.tree_map(torch.Tensor.cpu, run(0)), want, atol=1e-4)
    with pytest.raises(torch.OutOfMemoryError):
        run(0)
    assert dispatch_api.mode_count() == 0 and torch.accelerator.current_device_index() == 0


@pytest.mark.parametrize(("shares", "whole_graph"), [((3,), True), ((0.8,), False)])
def test_a_compiled_model_stays_compiled_if_it_fits(shares, whole_graph):
    devices_of(*shares)
    (model, reference), graphs = twins(), []
    with launched({}):
        compiled = torch.compile(model.to(0), fullgraph=whole_graph, backend=lambda x, _: graphs.append(x) or x)
        same(train(compiled), train(reference, "cpu"))
    assert len(graphs) == whole_graph


def test_a_script_that_fits_makes_the_same_copies_and_gets_no_mode(capsys):
    sim, seen = devices_of(3, 3), []
    for context in (contextlib.nullcontext(), launched({})):
        torch.manual_seed(0)
        sim.reset()
        with context:
            results = moves_its_model(0)
            assert dispatch_api.mode_count() == 0
        uploads = [copy.nbytes for copy in sim.copies if copy.nbytes and copy.target.type != "cpu"]
        seen.append((results, sorted(uploads)))  # the planner reads a small batch, once
    torch.testing.assert_close(seen[0], seen[1], rtol=0, atol=0)
    assert "copied most" not in capsys.readouterr().err


def test_limits_are_kept_and_copies_are_reported(capsys):
    sim, (model, _) = devices_of(9, 9, 9), twins()
    limit = int(0.45 * size(model))
    with launched({0: limit, 1: limit}):
        train(model.to(0))
    first, second, third = sim.peak_bytes.values()
    assert 0 < first <= limit and 0 < second <= limit and third == 0
    said = capsys.readouterr().err
    assert "Net is split" in said and "streamed weights" in said.partition("copied most")[2].splitlines()[1]


def test_what_cannot_fit_gets_remedies():
    devices_of(0.6)
    with pytest.raises(autoplace.DoesNotFitError, match="would fit with"), launched({}):
        train(Net().to(0))
    with pytest.raises(autoplace.DoesNotFitError, match="Give --memory"), launched({}):
        torch.empty(100 * WIDTH * WIDTH, device=0)


def test_small_modules_and_attached_models_are_left_alone():
    sim = devices_of(2, 2)
    with launched({}):
        small = nn.Linear(4, 4).to(1)
        assert len(sim.copies) == 2
        mapped = autoplace.attach(Net(), {"": 1})
        nn.Sequential(mapped).to(1).train()
        assert places(small) == places(mapped) == {"sim:1"} and not sharing.others(None)


def test_a_cast_in_the_move_is_counted():
    devices_of(0.8)
    reference = mostly_frozen(Net())
    with launched({}):
        model = copy.deepcopy(reference).to(0, torch.bfloat16)
        assert places(model) == {"sim:0"} and model.head.weight.dtype == torch.bfloat16
        model.float()
        same(model(batch()), reference.bfloat16().float()(batch(device="cpu")))


def test_the_patches_end_with_the_script():
    def patched():
        return nn.Module._apply, nn.Module.train, torch.Tensor.to, "to" in vars(torch.Tensor), torch.cuda.device_count

    before = patched()
    with launched({}):
        assert patched() != before
    assert patched() == before
