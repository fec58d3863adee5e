"""A LoRA on a pretrained model, with checkpointing and a plan whose blocks alternate."""

import copy
import itertools

import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer

import autoplace
from tests.rig import MISMATCH, same, scatter

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["The second card recomputes a block while the first runs backward.", "Two cards share one loop and one batch."]


def adapter_after_training(model, batches, device):
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    for ids in batches:
        model(input_ids=ids.to(device), labels=ids.to(device)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return get_peft_model_state_dict(model)


def test_the_adapter_is_that_of_one_card(rig):
    first, second = rig.accelerators(2)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    batches = [tokenizer(text, return_tensors="pt").input_ids for text in 2 * TEXTS]
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, use_cache=False)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"])).train()

    # So few tokens leave a real card waiting for Python, so the plan is told of slower cards.
    options = {"train": True, "speeds": {"link": 24e9, "flops": 1e11}}
    example = {"input_ids": batches[0], "labels": batches[0]}
    plan = autoplace.plan(model, {first: "2GiB", second: "2GiB"}, example=example, **options)
    with pytest.raises(RuntimeError, match=MISMATCH):
        adapter_after_training(scatter(model, plan.device_map), batches, first)

    want = adapter_after_training(copy.deepcopy(model).to(first), batches, first)
    got = adapter_after_training(autoplace.attach(model, plan), batches, first)
    cards = [next(layer.parameters()).device for layer in model.get_base_model().model.layers]
    assert len(list(itertools.groupby(cards))) > 10
    assert all(weight.any() for weight in got.values())
    same(got, want, rtol=0, atol=0)
