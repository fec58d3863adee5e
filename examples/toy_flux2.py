"""FLUX.2 at toy size with random weights, and pictures to train it on. Nothing is downloaded."""

from pathlib import Path

import torch
from diffusers import AutoencoderKLFlux2, FlowMatchEulerDiscreteScheduler, Flux2Pipeline, Flux2Transformer2DModel
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import Mistral3Config, Mistral3ForConditionalGeneration, PreTrainedTokenizerFast

COLOURS = ("red", "green", "blue", "yellow")


def transformer():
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


def text_encoder(layers=30):
    """The pipeline reads the states after layers 10, 20 and 30."""
    size = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 8}
    text = dict(size, model_type="mistral", vocab_size=64, num_hidden_layers=layers, num_key_value_heads=1)
    vision = dict(size, model_type="pixtral", num_hidden_layers=1)
    config = Mistral3Config(tie_word_embeddings=False, text_config=text, vision_config=vision)
    return Mistral3ForConditionalGeneration(config).eval()


def tokenizer():
    words = ("<pad>", "<unk>", "a", "square", *COLOURS)
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    last_message = "{{ messages[-1].content[0].text }}"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", unk_token="<unk>", chat_template=last_message
    )


def vae():
    model = AutoencoderKLFlux2(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(8, 8),
        layers_per_block=1,
        latent_channels=4,
        norm_num_groups=2,
    )
    # A trained VAE carries the statistics of its latents.
    model.bn.running_mean.normal_(std=0.1)
    model.bn.running_var.uniform_(0.05, 0.2)
    return model.eval()


def pipeline():
    """The same weights at every call, so that an adapter trained in one process loads in another."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return Flux2Pipeline(
            scheduler=FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
            vae=vae(),
            text_encoder=text_encoder(),
            tokenizer=tokenizer(),
            transformer=transformer().eval(),
        )


def write_pictures(folder):
    """`red.png` with its caption in `red.txt`, and so on."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for colour in COLOURS:
        Image.new("RGB", (32, 32), colour).save(Path(folder, f"{colour}.png"))
        Path(folder, f"{colour}.txt").write_text(f"a {colour} square\n")
    return folder
