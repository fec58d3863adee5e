"""Real architectures at toy size."""

import torch

FLUX2_SPLIT = {"": 0, "single_transformer_blocks": 1, "single_transformer_blocks.0": 0, "norm_out": 1, "proj_out": 1}
LLAMA_SPLIT = {"": 0, "model.layers.2": 1, "model.layers.3": 1, "model.norm": 1, "lm_head": 1}


def flux2():
    from diffusers import Flux2Transformer2DModel

    return Flux2Transformer2DModel(
        in_channels=16,
        num_layers=2,
        num_single_layers=4,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=48,
        timestep_guidance_channels=32,
        axes_dims_rope=(4, 4, 4, 4),
    )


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
    from transformers import Mistral3Config, Mistral3ForConditionalGeneration

    size = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 8}
    text = dict(size, model_type="mistral", vocab_size=64, num_hidden_layers=4, num_key_value_heads=1)
    vision = dict(size, model_type="pixtral", num_hidden_layers=1)
    config = Mistral3Config(tie_word_embeddings=False, text_config=text, vision_config=vision)
    return Mistral3ForConditionalGeneration(config).eval()


def llama(layers=4, width=32):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=64, hidden_size=width, intermediate_size=2 * width, num_hidden_layers=layers, num_attention_heads=4
    )
    return LlamaForCausalLM(config).eval()
