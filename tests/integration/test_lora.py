"""Adapters before or after `attach`, from peft, from diffusers and in a network of their own."""

import copy

import pytest
import torch
from diffusers import Flux2Pipeline
from peft import PeftModel, get_peft_model, get_peft_model_state_dict
from torch import nn

import autoplace
from autoplace.paging.pager import Pager
from tests import tiny
from tests.integration.support import (
    devices_of,
    fails_when_placed_by_hand,
    flux2_step,
    flux2_with_lora,
    lora,
    text_batch,
    twins,
)
from tests.rig import CPU, MISMATCH, gradients, on, same, scatter

ADAPTERS = {
    "lora": lambda: lora("q_proj", "down_proj"),
    "dora": lambda: lora("q_proj", use_dora=True),
    "embedding_and_a_trained_head": lambda: lora("embed_tokens", "q_proj", modules_to_save=["lm_head"]),
}


def llama_step(model, batch):
    loss = model(**batch).loss
    loss.backward()
    return loss, gradients(model)


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("order", ["attach_first", "peft_first", "attach_twice"])
def test_peft_in_any_order(rig, order, adapter):
    (model, whole), batch, device_map = twins(tiny.llama), text_batch(), rig.split(tiny.LLAMA_SPLIT)
    fails_when_placed_by_hand(model, device_map, batch)
    whole = get_peft_model(whole, ADAPTERS[adapter]())
    if order != "peft_first":
        autoplace.attach(model, device_map)
    model = get_peft_model(model, ADAPTERS[adapter]())
    model.load_state_dict(whole.state_dict())
    if order == "peft_first":
        autoplace.attach(model, {f"base_model.model.{key}" if key else "": value for key, value in device_map.items()})
    elif order == "attach_twice":
        autoplace.attach(model)
    assert set(devices_of(model).values()) == {rig.a, rig.b}
    got = llama_step(model, on(rig.a, batch))
    same(got, llama_step(whole, batch))
    assert got[0].device == rig.a
    options = {"max_new_tokens": 3, "do_sample": False}
    same(model.generate(batch["input_ids"].to(rig.a), **options), whole.generate(batch["input_ids"], **options))


def test_a_plan_for_the_bare_model_serves_the_peft_model(rig):
    first, second = rig.accelerators(2)
    model, batch = tiny.llama(), text_batch()
    plan = autoplace.plan(model, {first: "1GiB", second: "1GiB"}, example=batch, train=True, lora_rank=4)
    model, whole = twins(lambda: get_peft_model(model, lora("q_proj")))
    autoplace.attach(model, plan)
    assert set(devices_of(model).values()) == {first, second}
    same(llama_step(model, on(first, batch)), llama_step(whole, batch))


@pytest.mark.parametrize("with_the_cpu", [False, True])
def test_peft_loads_merges_and_unloads(rig, tmp_path, with_the_cpu):
    (model, bare), batch = twins(tiny.llama), text_batch()
    adapted = get_peft_model(copy.deepcopy(bare), lora("q_proj", "down_proj"))
    adapted.save_pretrained(tmp_path)
    want = adapted(**batch).logits
    device_map = rig.split(tiny.LLAMA_SPLIT) | ({"model.layers.1": CPU} if with_the_cpu else {})
    wanted = devices_of(autoplace.attach(model, device_map))
    placed = on(rig.a, batch)

    model = PeftModel.from_pretrained(model, tmp_path, is_trainable=True, torch_device="cpu")
    same(llama_step(model, placed), llama_step(adapted, batch))
    model = model.unload()
    assert devices_of(model) == wanted
    same(model(**placed).logits, bare(**batch).logits)

    model = PeftModel.from_pretrained(model, tmp_path, torch_device="cpu").merge_and_unload()
    assert devices_of(model) == wanted
    same(model(**placed).logits, want)


@pytest.mark.parametrize("with_the_cpu", [False, True])
def test_transformers_loads_an_adapter(rig, tmp_path, with_the_cpu):
    (model, whole), batch = twins(tiny.llama), text_batch()
    whole = get_peft_model(whole, lora("q_proj"))
    whole.save_pretrained(tmp_path)
    autoplace.attach(model, rig.split(tiny.LLAMA_SPLIT) | ({"model.layers.1": CPU} if with_the_cpu else {}))
    model.load_adapter(str(tmp_path))
    for layer in model.model.layers:
        assert len(set(devices_of(layer).values())) == 1
    same(model(**on(rig.a, batch)).logits, whole(**batch).logits)


@pytest.mark.parametrize("attach_first", [False, True])
def test_diffusers_adds_an_adapter(rig, attach_first):
    whole, inputs, device_map = flux2_with_lora(), tiny.flux2_inputs(), rig.split(tiny.FLUX2_SPLIT)
    fails_when_placed_by_hand(whole, device_map, inputs)
    model = tiny.flux2().requires_grad_(False)
    if attach_first:
        autoplace.attach(model, device_map)
    model.add_adapter(whole.peft_config["default"])
    model.load_state_dict(whole.state_dict())
    if not attach_first:
        autoplace.attach(model, device_map)
    model.enable_gradient_checkpointing()
    same(flux2_step(model, on(rig.a, inputs)), flux2_step(whole, inputs))
    same(gradients(model), gradients(whole))


def test_a_pipeline_loads_fuses_and_unloads(rig, tmp_path):
    Flux2Pipeline.save_lora_weights(tmp_path, get_peft_model_state_dict(flux2_with_lora()))
    device_map = {
        "text_encoder": "cpu",
        "vae": rig.a,
        "transformer": rig.a,
        "transformer.single_transformer_blocks": rig.b,
    }

    def images(pipe):
        yield tiny.render(pipe)
        pipe.load_lora_weights(tmp_path, weight_name="pytorch_lora_weights.safetensors")
        yield tiny.render(pipe)
        pipe.fuse_lora()
        pipe.unload_lora_weights()
        yield tiny.render(pipe)

    pipe = autoplace.attach(tiny.flux2_pipeline(), device_map)
    wanted = devices_of(pipe.transformer)
    bare, adapted, fused = got = list(images(pipe))
    same(got, list(images(tiny.flux2_pipeline())), atol=1e-4)
    assert (adapted - bare).abs().max() > 1e-3 > (adapted - fused).abs().max()
    assert devices_of(pipe.transformer) == wanted


class SideLora(nn.Module):
    """An adapter as kohya's trainers and ai-toolkit make it: outside the model, in place of a layer's `forward`."""

    def __init__(self, layer):
        super().__init__()
        self.down, self.up = nn.Linear(layer.in_features, 2, bias=False), nn.Linear(2, layer.out_features, bias=False)
        self.base_forward, layer.forward = layer.forward, self.forward

    def forward(self, x):
        return self.base_forward(x) + self.up(self.down(x))


def side_layers(model):
    return [layer for name, layer in model.named_modules() if name.endswith(("to_q", "to_qkv_mlp_proj"))]


def side_network(model):
    torch.manual_seed(1)
    return nn.ModuleList(SideLora(layer) for layer in side_layers(model))


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("order", ["network_first", "model_first", "together"])
def test_adapters_in_a_separate_network(rig, order, checkpointed):
    (model, whole), inputs = twins(lambda: tiny.flux2().requires_grad_(False)), tiny.flux2_inputs()
    device_map, placed = rig.split(tiny.FLUX2_SPLIT), on(rig.a, inputs)
    half_attached = autoplace.attach(copy.deepcopy(model), device_map, repair="never")
    side_network(half_attached).to(rig.a)
    with pytest.raises(RuntimeError, match=MISMATCH):
        half_attached(**placed)

    if checkpointed:
        model.enable_gradient_checkpointing()
    if order == "network_first":
        network = autoplace.attach(side_network(model).to(rig.a))
        autoplace.attach(model, device_map)
    elif order == "model_first":
        autoplace.attach(model, device_map)
        with torch.no_grad():
            model(**placed)
        network = autoplace.attach(side_network(model).to(rig.a))
    else:
        model = scatter(model, device_map)
        network = side_network(model).to(rig.a)
        autoplace.attach({"model": model, "network": network})
    whole_network = side_network(whole)
    for _ in range(2):
        same(flux2_step(model, placed), flux2_step(whole, inputs))
        same(gradients(network), gradients(whole_network))
    if order != "together":
        assert Pager.current is None
        network.to(rig.a)  # as trainers do at every step
        beside = [layer.weight.device for layer in side_layers(model)]
        assert [next(adapter.parameters()).device for adapter in network] == beside and len(set(beside)) == 2
