"""Real architectures at toy size."""

import pytest
import torch

FLUX2_SPLIT = {"": 0, "single_transformer_blocks": 1, "single_transformer_blocks.0": 0, "norm_out": 1, "proj_out": 1}
LLAMA_SPLIT = {"": 0, "model.layers.2": 1, "model.layers.3": 1, "model.norm": 1, "lm_head": 1}
RENDER = {"height": 16, "width": 16, "num_inference_steps": 2, "max_sequence_length": 8, "output_type": "pt"}


def _toys():
    return pytest.importorskip("examples.toy_flux2", reason="this diffusers has no FLUX.2", exc_type=ImportError)


def flux2():
    return _toys().transformer()


def flux2_pipeline():
    """Every call gives the same weights."""
    from examples import toy_flux2

    pipe = toy_flux2.pipeline()
    pipe.set_progress_bar_config(disable=True)
    return pipe


def render(pipe, prompt="a red square", **options):
    return pipe(prompt=prompt, generator=torch.Generator().manual_seed(1), **RENDER | options).images


def flux2_inputs():
    return {
        "hidden_states": torch.randn(1, 16, 16),
        "encoder_hidden_states": torch.randn(1, 8, 48),
        "timestep": torch.rand(1),
        "guidance": torch.ones(1),
        "img_ids": torch.rand(16, 4),
        "txt_ids": torch.rand(8, 4),
    }


def mistral3():
    return _toys().text_encoder(layers=4)


def llama(layers=4, width=32):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=64, hidden_size=width, intermediate_size=2 * width, num_hidden_layers=layers, num_attention_heads=4
    )
    return LlamaForCausalLM(config).eval()
