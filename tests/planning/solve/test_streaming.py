"""Plans that stream."""

import copy
import gc
import itertools
import json

import pytest
import torch
from peft import LoraConfig, get_peft_model

import autoplace
from tests import tiny
from tests.planning.support import document
from tests.rig import same
from tests.streaming.support import BLOCK_BYTES, Stack, step

EXAMPLE = (torch.ones(2, 4),)
SPEEDS = {"link": 1e6, "flops": 4e6}


def planned(model, budgets, **options):
    return autoplace.plan(model, budgets, example=EXAMPLE, train=True, optimizer="sgd", **{"stream": True} | options)


def test_nothing_streams_if_the_model_fits():
    assert planned(Stack(), {0: "1GiB"}) == planned(Stack(), {0: "1GiB"}, stream=False)


# Each count of streamed blocks, with the forms of checkpointing in turn.
@pytest.mark.parametrize(("blocks", "reentrant"), [(4.5 + x * 0.64, (None, False, True)[x % 3]) for x in range(12)])
def test_the_fewest_blocks_stream_evenly_and_the_run_keeps_to_the_plan(sim, blocks, reentrant):
    model, budget, (gpu, *_) = Stack(12, reentrant), int(blocks * BLOCK_BYTES), sim.devices
    plan = planned(model, {0: budget}, speeds=SPEEDS)
    assert budget - BLOCK_BYTES < plan.peak_bytes[gpu] <= budget
    positions = [-1, *(int(name.rpartition(".")[2]) for name in plan.streamed)]
    gaps = [later - earlier for earlier, later in itertools.pairwise(positions)]
    assert max(gaps) - min(gaps) <= 1
    gc.collect()
    before = sim.used_bytes[gpu]
    x = EXAMPLE[0].to(gpu)
    autoplace.attach(model, plan)
    sim.reset()
    with sim.timeline(**SPEEDS) as line:
        model(x).square().mean().backward()
    assert sim.peak_bytes[gpu] - before <= 1.02 * plan.peak_bytes[gpu]
    streaming = plan._details.streaming
    assert line.uploaded[gpu] == streaming.uploaded_bytes
    assert streaming.slowdown == pytest.approx(line.seconds / line.busy[gpu], rel=0.05)


def test_the_printed_plan_and_its_file(tmp_path):
    plan = planned(Stack(12), {0: 5 * BLOCK_BYTES, 1: 5 * BLOCK_BYTES}, speeds=SPEEDS)
    text = " ".join(str(plan).split())
    assert all(words in text for words in ("of host memory", "a step uploads", "times as long, at given speeds"))
    assert set(plan.streamed.values()) == {0, 1}
    plan.save(tmp_path / "plan.json")
    assert json.loads((tmp_path / "plan.json").read_text())["version"] == 2
    assert autoplace.Plan.load(tmp_path / "plan.json") == plan


def test_speeds_are_measured_if_the_device_is_here(rig):
    assert "measured speeds" in " ".join(str(planned(Stack(), {0: 6 * BLOCK_BYTES})).split())
    assert "times as long" not in " ".join(str(planned(Stack(), {99: 6 * BLOCK_BYTES})).split())


def test_streaming_is_a_remedy_and_the_host_is_a_limit():
    with pytest.raises(autoplace.DoesNotFitError, match="Add stream=True"):
        planned(Stack(), {0: 6 * BLOCK_BYTES}, stream=False)
    with pytest.raises(autoplace.DoesNotFitError, match="on cpu"):
        planned(Stack(), {0: 6 * BLOCK_BYTES, "cpu": 2 * BLOCK_BYTES})


def test_this_host_is_the_limit_without_a_budget(rig, monkeypatch):
    monkeypatch.setattr("autoplace.hardware.host_memory.total_bytes", lambda: BLOCK_BYTES)
    with pytest.raises(autoplace.DoesNotFitError, match="on cpu"):
        planned(Stack(), {0: 6 * BLOCK_BYTES})


def test_a_frozen_component_streams_before_the_trained_one():
    parts = {"encoder": Stack().requires_grad_(False), "decoder": Stack()}
    plan = autoplace.plan(parts, {0: 13 * BLOCK_BYTES}, train=True, stream=True)
    assert plan["encoder"].streamed and not plan["decoder"].streamed


def test_a_plan_gives_the_resident_gradients(rig):
    model, gpu = Stack(), rig.devices[0]
    resident = copy.deepcopy(model).to(gpu)
    same(step(autoplace.attach(model, planned(model, {0: 6 * BLOCK_BYTES})), gpu), step(resident, gpu))


def test_a_loader_takes_the_map_and_attach_takes_over_its_weights(rig, tmp_path):
    whole, ids = tiny.llama(layers=8), torch.tensor([[5, 6, 7]])
    whole.save_pretrained(tmp_path)
    plan = autoplace.plan(whole, {0: "300KiB"}, train=True, lora_rank=1, optimizer="sgd", stream=True)
    with pytest.warns(UserWarning, match="Give attach the plan"):
        device_map = plan.device_map
    assert plan.streamed and all(device_map[name] == "cpu" for name in plan.streamed)
    model = type(whole).from_pretrained(tmp_path, device_map=device_map)
    assert any(weight.is_meta for weight in model.parameters())
    results = []
    for each in (autoplace.attach(model, plan), whole):
        torch.manual_seed(0)
        each = get_peft_model(each, LoraConfig(r=1, target_modules=["q_proj"], init_lora_weights=False))
        each(ids, labels=ids).loss.backward()
        results.append([weight.grad for weight in each.parameters() if weight.requires_grad])
    same(*results)
    assert all(model.get_submodule(name).mlp.up_proj.weight.is_cpu for name in plan.streamed)


@pytest.mark.parametrize("options", [{"stream": ["a"]}, {"speeds": {"link": 1}}, {"speeds": {"link": 0, "flops": 1}}])
def test_bad_options(options):
    with pytest.raises(autoplace.PlacementError, match=next(iter(options))):
        planned(Stack(), {0: "1GiB"}, **options)


@pytest.mark.parametrize("edit", ["the map", "a part in the map", "the streamed device", "both to the host"])
def test_a_file_whose_streamed_modules_disagree_with_its_map_is_refused(tmp_path, edit):
    edited = document(planned(Stack(12), {0: 5 * BLOCK_BYTES, 1: 5 * BLOCK_BYTES}, speeds=SPEEDS))
    name, device = next(iter(edited["streaming"]["modules"].items()))
    other = "cpu" if edit == "both to the host" else 1 - device
    if edit != "the streamed device":
        edited["device_map"][f"{name}.up" if edit == "a part in the map" else name] = other
    if "map" not in edit:
        edited["streaming"]["modules"][name] = other
    (tmp_path / "plan.json").write_text(json.dumps(edited))
    with pytest.raises(autoplace.PlacementError, match=f"it streams '{name}'"):
        autoplace.Plan.load(tmp_path / "plan.json")


def without_a_stem():
    return torch.nn.Sequential(*Stack().blocks)


def with_a_shared_layer():
    model = without_a_stem()
    for block in model:
        block.up = model[0].up
    return model


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("make", [Stack, without_a_stem, with_a_shared_layer])
def test_a_plan_counts_the_very_weights_that_attach_streams(rig, make, train):
    model = make()
    plan = autoplace.plan(model, {0: 3 * BLOCK_BYTES}, train=train, optimizer="sgd", stream=True)
    on_host = [weight for weight in autoplace.attach(model, plan).parameters() if weight.is_cpu]
    assert plan._details.streaming.host_bytes == sum(weight.nbytes for weight in on_host)
