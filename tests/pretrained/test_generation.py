"""A pretrained model, which this downloads, generates the same tokens when it is split."""

import copy

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import autoplace
from tests.bodies import DEVICE_ERROR
from tests.rig import on, scatter


@pytest.fixture(scope="module")
def distilgpt2():
    name = "distilbert/distilgpt2"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    return model, dict(tokenizer("The two graphics cards", return_tensors="pt"))


GENERATION = {"greedy": {}, "beams": {"num_beams": 3}, "static cache": {"cache_implementation": "static"}}


@pytest.mark.parametrize("name", GENERATION)
def test_a_pretrained_model_generates_the_same_tokens(rig, distilgpt2, name):
    (model, prompt), options = distilgpt2, GENERATION[name] | {"max_new_tokens": 8, "disable_compile": True}
    device_map = {"": rig.a, "transformer.ln_f": rig.b} | {f"transformer.h.{index}": rig.b for index in (3, 4, 5)}
    split = scatter(model, device_map)
    with pytest.raises(RuntimeError, match=DEVICE_ERROR):
        copy.deepcopy(split).generate(**on(rig.a, prompt), **options)
    got = autoplace.attach(split).generate(**on(rig.a, prompt), **options)
    assert got.tolist() == model.generate(**prompt, **options).tolist()
    assert got.device == rig.a
