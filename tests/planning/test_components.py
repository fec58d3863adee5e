import re

import pytest
import torch

import autoplace
from tests import tiny
from tests.planning.support import ROOMY, document, mlp, nbytes, place, slabs, total
from tests.rig import CPU


def test_the_cpu_is_used_only_when_needed_and_then_as_little_as_will_do():
    parts = {"encoder": slabs(30, 30), "vae": slabs(10), "transformer": slabs(25, 25, 25, 25)}

    def on_cpu(budget):
        device_map = autoplace.plan(parts, {0: budget, 1: budget, "cpu": 1000}).device_map
        return [key for key, device in device_map.items() if device == "cpu"]

    assert [on_cpu(budget) for budget in (95, 85, 60, 50)] == [[], ["vae"], ["encoder"], ["encoder", "vae"]]


@pytest.mark.parametrize("host", [64, 24, 8])
def test_one_frozen_model_fills_the_accelerator_before_the_host(host):
    plan = autoplace.plan(slabs(*[1] * 30), {0: 22, "cpu": host})
    assert list(plan.device_map.values()) == [0] * 22 + ["cpu"] * 8


def test_the_cpus_budget_is_kept():
    with pytest.raises(autoplace.DoesNotFitError):
        autoplace.plan({"a": slabs(50), "b": slabs(50)}, {0: 50, "cpu": 49})
    with pytest.raises(autoplace.DoesNotFitError, match="cpu"):
        autoplace.plan({"a": slabs(50), "b": slabs(50)}, {0: 500, "cpu": 49}, fixed={"a": "cpu"})


def test_trainable_parameters_reach_the_cpu_only_through_fixed():
    parts, budgets = {"a": mlp(), "b": mlp()}, {0: 4 * nbytes(mlp()), "cpu": "1GiB"}
    with pytest.raises(autoplace.DoesNotFitError):
        autoplace.plan(parts, budgets, train=True)
    plan = autoplace.plan(parts, budgets, train=True, fixed={"a": "cpu"})
    with pytest.warns(UserWarning, match="attach trains them there, but accelerate"):
        assert plan.device_map == {"a": "cpu", "b": 0}


def test_the_rest_is_balanced_around_what_is_fixed():
    plan = autoplace.plan(slabs(10, 10, 10, 10, 20), {0: 100, 1: 100}, fixed={"4": 0})
    assert plan.device_map == {"0": 0, "1": 1, "2": 1, "3": 1, "4": 0}


def test_tied_weights_cannot_be_fixed_apart():
    model = mlp()
    model[3].weight = model[0].weight
    assert place(autoplace.plan(model, ROOMY, fixed={"3": 1}), "0") == 1
    with pytest.raises(autoplace.PlacementError, match="share a weight"):
        autoplace.plan(model, ROOMY, fixed={"0": 0, "3": 1})


def test_components_take_turns_so_their_activations_do_not_add_up():
    inputs = (torch.ones(500, 32),)
    one = autoplace.plan(mlp(), {0: "1GiB"}, example=inputs)
    two = autoplace.plan({"a": mlp(), "b": mlp()}, {0: "1GiB"}, example={"a": inputs, "b": inputs})
    assert total(two, "activations") == total(one, "activations") == 3 * inputs[0].nbytes


def test_a_pipeline_adapts_and_runs_its_transformer():
    pipe, options = tiny.flux2_pipeline(), {"train": True, "lora_rank": 4, "example": tiny.flux2_inputs()}
    plan = autoplace.plan(pipe, ROOMY, fixed={"text_encoder": "cpu"}, **options)
    assert document(plan)["trainable"] == document(autoplace.plan(pipe.transformer, ROOMY, **options))["trainable"]
    assert plan["text_encoder"].device_map == {"": "cpu"}
    assert set(plan["transformer"].device_map.values()) == {0, 1}
    assert re.search("not counted for (text_encoder and vae|vae and text_encoder)", str(plan))
    with pytest.raises(KeyError, match="plan\\['transformer'\\]"):
        plan["unet"]


def test_a_component_on_the_cpu_gets_an_estimate_from_its_flops():
    plan = autoplace.plan({"a": mlp(), "b": mlp()}, ROOMY, example={"a": torch.ones(10, 32)}, fixed={"a": "cpu"})
    estimate = document(plan)["cpu_estimates"]["a"]
    assert estimate["flops"] == 4 * 2 * 10 * 32 * 32
    assert estimate["seconds"] > 0
    assert "a on the CPU: about" in str(plan)
    assert "estimate" in str(plan)
    assert plan.peak_bytes[CPU] > nbytes(mlp())
