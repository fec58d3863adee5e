"""Real architectures, whole on one device, give the CPU's numbers."""

import pytest
import torch

from tests.rig import gradients, on, same, scatter
from tests.zoo import ZOO, outputs_of


def run(model, inputs):
    outputs = outputs_of(model(**inputs))
    assert outputs
    sum(output.square().mean() for output in outputs).backward()
    return outputs, gradients(model)


@pytest.mark.parametrize("name", ZOO)
def test_outputs_and_gradients_equal_the_cpus(rig, name):
    model, inputs = ZOO[name]()
    placed = scatter(model, {"": rig.b})
    got = run(placed, on(rig.b, inputs))
    same(got, run(model, inputs), atol=1e-4)
    assert {output.device for output in got[0]} == {rig.b}


def test_outputs_of_includes_a_latent_distribution():
    vae, inputs = ZOO["vae"]()
    encoded = vae.encode(inputs["sample"])
    same(outputs_of(encoded), [encoded.latent_dist.mean, encoded.latent_dist.logvar])


def test_outputs_of_leaves_out_the_cache():
    model, inputs = ZOO["llama"]()
    with torch.no_grad():
        result = model(**inputs, use_cache=True)
    assert result.past_key_values is not None
    same(outputs_of(result), [result.loss, result.logits])
