"""One plan serves attach, accelerate and both libraries' from_pretrained."""

import copy

import accelerate
import peft
import pytest
import torch
from torch import nn

import autoplace
from tests import tiny
from tests.planning.support import ROOMY, labelled_tokens, mlp, nbytes
from tests.rig import gradients, on, same
from tests.zoo import ZOO, outputs_of

MODELS = {
    "llama-12": lambda: (tiny.llama(12), {"input_ids": torch.randint(64, (2, 8))}),  # layers.1 beside layers.10
    **{name: ZOO[name] for name in ("gpt2", "t5", "vit", "flux2")},
}


def adapted(model, rank=4):
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False))


def by_attach(model, plan, folder):
    return autoplace.attach(model, plan)


def by_dispatch_model(model, plan, folder):
    return accelerate.dispatch_model(model, plan.device_map)


def by_load_checkpoint(model, plan, folder):
    torch.save(model.state_dict(), folder / "weights.bin")
    for weight in model.parameters():
        weight.data.zero_()
    return accelerate.load_checkpoint_and_dispatch(model, str(folder / "weights.bin"), device_map=plan.device_map)


def by_from_pretrained(model, plan, folder):
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder, device_map=plan.device_map)


@pytest.mark.parametrize("apply", [by_attach, by_dispatch_model, by_load_checkpoint, by_from_pretrained])
@pytest.mark.parametrize("name", MODELS)
def test_the_map_gives_the_one_device_result(rig, tmp_path, name, apply):
    first, _ = rig.accelerators(2)
    model, inputs = MODELS[name]()
    want = outputs_of(model.eval()(**inputs))
    plan = autoplace.plan(model, ROOMY, example=inputs)
    placed = apply(model, plan, tmp_path)
    assert {weight.device.index for weight in placed.parameters()} == {0, 1}
    for path, weight in placed.named_parameters():
        assert [weight.device.index] == [x for key, x in plan.device_map.items() if f"{path}.".startswith(f"{key}.")]
    same(outputs_of(placed(**on(first, inputs))), want)


@pytest.mark.parametrize("planned_with_adapters", [False, True])
def test_pefts_prefixes_are_accepted(rig, planned_with_adapters):
    first, _ = rig.accelerators(2)
    base, inputs = tiny.llama(), labelled_tokens()
    model = adapted(copy.deepcopy(base))
    whole = copy.deepcopy(model)
    plan = autoplace.plan(model if planned_with_adapters else base, ROOMY)
    autoplace.attach(model, plan)(**on(first, inputs)).loss.backward()
    whole(**inputs).loss.backward()
    same(gradients(model), gradients(whole))
    autoplace.attach(base, plan)
    assert (base.model.embed_tokens.weight.device.index, base.lm_head.weight.device.index) == (0, 1)


def test_a_learnt_prompt_goes_where_the_model_starts(sim):
    model = tiny.llama()
    plan = autoplace.plan(model, ROOMY)
    model = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    assert next(autoplace.attach(model, plan).prompt_encoder.parameters()).device == sim.devices[0]


def test_a_bare_map_takes_pefts_prefixes_too(sim, tmp_path):
    (tmp_path / "map.yaml").write_text("model: 0\nlm_head: 1\n")
    model = autoplace.attach(adapted(tiny.llama()), autoplace.Plan.load(tmp_path / "map.yaml"))
    assert model.lm_head.weight.device == sim.devices[1]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: tiny.llama(layers=3), "another model.*has no model.layers.3"),
        (lambda: tiny.llama(layers=5), "another model.*no place for model.layers.4"),
        (lambda: tiny.llama(width=16), "another model.*1,024 parameters here and 2,048 in the plan"),
        (tiny.flux2, r"another model \(LlamaForCausalLM\)"),
        (lambda: tiny.llama().double(), "more than the .* planned"),
        (lambda: nn.ModuleDict({"llm": tiny.llama()}), "another model"),
    ],
)
def test_another_model_or_larger_weights_are_refused_before_anything_moves(make, cause):
    model = make()
    with pytest.raises(autoplace.PlacementError, match=cause):
        autoplace.attach(model, autoplace.plan(tiny.llama(), ROOMY))
    assert all(weight.is_cpu for weight in model.parameters())


def test_an_assumed_type_must_come_true(sim):
    model = tiny.flux2()
    plan = autoplace.plan(model, ROOMY, assume_dtype=torch.float8_e4m3fn)
    with pytest.raises(autoplace.PlacementError, match="frozen weights in float8_e4m3fn"):
        autoplace.attach(model, plan)
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    assert autoplace.attach(model, plan).proj_out.weight.device == sim.devices[1]


def test_adapters_must_fit_in_what_is_free():
    plan = autoplace.plan(tiny.llama(), {0: nbytes(tiny.llama()) + 1000})
    with pytest.raises(autoplace.PlacementError, match="The adapters for sim:0"):
        autoplace.attach(adapted(tiny.llama()), plan)


def test_components_are_matched_by_name(sim):
    parts = {"a": mlp(), "b": mlp()}
    plan = autoplace.plan(parts, ROOMY)
    with pytest.raises(autoplace.PlacementError, match=r"plan\['a'\]"):
        autoplace.attach(parts["a"], plan)
    with pytest.raises(autoplace.PlacementError, match="says nothing of c"):
        autoplace.attach(parts | {"c": mlp()}, plan)
    assert autoplace.attach(parts["b"], plan["b"])[0].weight.device == sim.devices[1]
    assert autoplace.attach({"a": parts["a"]}, plan)["a"][0].weight.device == sim.devices[0]


def test_split_spec_names_the_first_module_of_each_later_stage():
    from torch.distributed.pipelining import SplitPoint

    plan = autoplace.plan({"net": mlp(6)}, dict.fromkeys(range(3), "1MiB"))
    assert plan["net"].split_spec == {"2": SplitPoint.BEGINNING, "4": SplitPoint.BEGINNING}
    with pytest.raises(autoplace.PlacementError, match="one component"):
        _ = plan.split_spec
