"""Full-size models on the meta device. `python -m benchmarks.planner_models FOLDER` writes FLUX.2-dev's configs."""

import json
import sys
from pathlib import Path

import diffusers
import torch
import transformers


def flux2(times=1):
    return diffusers.Flux2Transformer2DModel(num_layers=8 * times, num_single_layers=48 * times)


def mistral():
    return transformers.Mistral3ForConditionalGeneration(transformers.Mistral3Config(tie_word_embeddings=False))


def llama_70b():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_attention_heads=64, num_key_value_heads=8, **sizes)
    )


def t5_xxl():
    sizes = {"d_model": 4096, "d_ff": 10240, "d_kv": 64, "num_heads": 64, "num_layers": 24}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(feed_forward_proj="gated-gelu", **sizes))


def mixtral():
    return transformers.MixtralForCausalLM(transformers.MixtralConfig())


def sdxl_unet():
    return diffusers.UNet2DConditionModel(
        sample_size=128,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(320, 640, 1280),
        attention_head_dim=(5, 10, 20),
        transformer_layers_per_block=(1, 2, 10),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )


FULL_SIZE = {
    "FLUX.2": flux2,
    "Mistral-24B": mistral,
    "Llama-70B": llama_70b,
    "T5-XXL": t5_xxl,
    "Mixtral": mixtral,
    "SDXL UNet": sdxl_unet,
}


def on_meta(make, *args):
    with torch.device("meta"):
        return torch.nn.Module.to(make(*args), torch.bfloat16)


def write_flux2_configs(folder):
    """The libraries' default configs, which have FLUX.2-dev's sizes."""
    vae, transformer, encoder = map(on_meta, (diffusers.AutoencoderKLFlux2, flux2, mistral))
    vae.save_config(Path(folder, "vae"))
    transformer.save_config(Path(folder, "transformer"))
    encoder.config.save_pretrained(Path(folder, "text_encoder"))
    index = {
        "_class_name": "Flux2Pipeline",
        "text_encoder": ["transformers", type(encoder).__name__],
        "transformer": ["diffusers", type(transformer).__name__],
        "vae": ["diffusers", type(vae).__name__],
    }
    Path(folder, "model_index.json").write_text(json.dumps(index, indent=2))


if __name__ == "__main__":
    write_flux2_configs(sys.argv[1])
