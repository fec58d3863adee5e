import torch
from diffusers import Flux2Pipeline

from tests import tiny
from tests.rig import same


def test_the_toy_pipeline_reads_its_prompt():
    pipe = tiny.flux2_pipeline()
    red, blue = tiny.render(pipe, "a red square"), tiny.render(pipe, "a blue square")
    assert red.shape == (1, 3, 16, 16)
    assert (red - blue).abs().max() > 1e-3


def test_the_toy_pipeline_is_the_same_at_every_call_and_after_saving(tmp_path):
    tiny.flux2_pipeline().save_pretrained(tmp_path)
    torch.manual_seed(5)
    same(
        tiny.render(Flux2Pipeline.from_pretrained(tmp_path), "a red square"),
        tiny.render(tiny.flux2_pipeline(), "a red square"),
    )


def test_the_toy_pipeline_renders_the_cpus_image_on_a_device(rig):
    same(
        tiny.render(tiny.flux2_pipeline().to(rig.b), "a red square"), tiny.render(tiny.flux2_pipeline(), "a red square")
    )
