"""Architectures that others wrote, at toy size. `ZOO[name]()` gives `(model, kwargs)`, in eval mode on the CPU."""

import dataclasses
import functools
import importlib
from collections.abc import Mapping

import torch
from torch import nn

from tests import tiny

VOCABULARY = 48
WIDTH = 16

SIZE = {"hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
WORDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ENCODER = SIZE | WORDS
DECODER = ENCODER | {"num_key_value_heads": 1, "head_dim": 8}
SEQ2SEQ = WORDS | {
    "d_model": WIDTH,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "decoder_start_token_id": 1,
}
VISION = SIZE | {"image_size": 8, "patch_size": 4}
DIT = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 8}
TWO_LEVELS = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 2}
AUTOENCODER = TWO_LEVELS | {
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
}


def outputs_of(result):
    """The floating-point tensors in a model's result, in order. Caches are left out."""
    if isinstance(result, torch.Tensor):
        return [result] if result.is_floating_point() else []
    if hasattr(result, "logvar"):  # a VAE's latent_dist
        return [result.mean, result.logvar]
    if isinstance(result, Mapping):
        result = list(result.values())
    elif dataclasses.is_dataclass(result):
        result = list(vars(result).values())
    return [tensor for item in result for tensor in outputs_of(item)] if isinstance(result, (list, tuple)) else []


# Inputs


def tokens(length=6):
    return torch.randint(3, VOCABULARY, (2, length))


def text():
    mask = torch.ones(2, 6, dtype=torch.long)
    mask[1, 4:] = 0
    return {"input_ids": tokens(), "attention_mask": mask}


def labelled_text():
    inputs = text()
    return inputs | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}


def classified_text():
    return text() | {"labels": torch.tensor([0, 1])}


def translated_text():
    return text() | {"labels": tokens(4)}


def pictures(size=8, channels=3):
    return torch.randn(2, channels, size, size)


def classified_pictures(size=8):
    return {"pixel_values": pictures(size), "labels": torch.tensor([0, 1])}


def timesteps():
    return torch.tensor([10, 500])


def padding():
    return text()["attention_mask"] == 0


# Builders


def from_transformers(class_name, inputs, **config):
    def build():
        model_class = getattr(importlib.import_module("transformers"), class_name)
        return model_class(model_class.config_class(**config)).eval(), inputs()

    return build


def from_diffusers(class_name, inputs, **config):
    return lambda: (getattr(importlib.import_module("diffusers"), class_name)(**config).eval(), inputs())


def from_torch(make, inputs):
    return lambda: (make().eval(), inputs())


class Recurrent(nn.Module):
    """torch's recurrent layers keep all their levels in one module, so two of them make the repeated blocks."""

    def __init__(self, layer_class):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(layer_class(WIDTH, WIDTH, num_layers=2, batch_first=True) for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.embed.weight

    def train(self, mode=True):
        """cuDNN has no backward in evaluation mode, and without dropout the modes compute the same."""
        super().train(mode)
        self.layers.train()
        return self

    def forward(self, input_ids):
        hidden, state = self.embed(input_ids), None
        for layer in self.layers:
            hidden, state = layer(hidden, state)
        return self.head(hidden), state


def convolutions():
    blocks = [nn.Sequential(nn.Conv2d(size, 4, 3), nn.BatchNorm2d(4), nn.PReLU()) for size in (3, 4)]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))


def transformer_encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True), num_layers=2)


def transformer_inputs():
    return {
        "src": torch.randn(2, 6, WIDTH),
        "tgt": torch.randn(2, 4, WIDTH),
        "tgt_mask": nn.Transformer.generate_square_subsequent_mask(4),
        "src_key_padding_mask": padding(),
        "memory_key_padding_mask": padding(),
    }


def llava_inputs():
    inputs = labelled_text()
    inputs["input_ids"][:, :4] = 1  # one image token for each patch
    return inputs | {"pixel_values": pictures()}


def flux_inputs():
    return {
        "hidden_states": torch.randn(2, 4, 4),
        "encoder_hidden_states": torch.randn(2, 3, WIDTH),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.rand(2),
        "img_ids": torch.rand(4, 3),
        "txt_ids": torch.rand(3, 3),
    }


def conditioned(name="hidden_states", **more):
    return {name: pictures(channels=4), "timestep": timesteps(), "encoder_hidden_states": torch.randn(2, 6, 8), **more}


DECODERS = {
    "llama": from_transformers("LlamaForCausalLM", labelled_text, **DECODER),
    "mistral": from_transformers("MistralForCausalLM", labelled_text, **DECODER, sliding_window=3),
    "qwen3": from_transformers("Qwen3ForCausalLM", labelled_text, **DECODER, tie_word_embeddings=True),
    "gemma2": from_transformers("Gemma2ForCausalLM", labelled_text, **DECODER, sliding_window=3),
    "phi3": from_transformers("Phi3ForCausalLM", labelled_text, **ENCODER),
    "gpt2": from_transformers("GPT2LMHeadModel", labelled_text, **WORDS, n_embd=WIDTH, n_layer=2, n_head=2),
    "gpt_neox": from_transformers("GPTNeoXForCausalLM", labelled_text, **ENCODER),
    "opt": from_transformers(
        "OPTForCausalLM", labelled_text, **ENCODER, ffn_dim=32, word_embed_proj_dim=8, max_position_embeddings=16
    ),
    "bloom": from_transformers("BloomForCausalLM", labelled_text, **WORDS, hidden_size=WIDTH, n_layer=2, n_head=2),
    "falcon": from_transformers("FalconForCausalLM", labelled_text, **ENCODER),
}
MIXTURES_OF_EXPERTS = {
    "mixtral": from_transformers(
        "MixtralForCausalLM", labelled_text, **DECODER, num_local_experts=4, output_router_logits=True
    ),
    "qwen2_moe": from_transformers(
        "Qwen2MoeForCausalLM",
        labelled_text,
        **DECODER,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
        shared_expert_intermediate_size=16,
    ),
}
STATE_SPACE = {
    "mamba": from_transformers(
        "MambaForCausalLM", labelled_text, **WORDS, hidden_size=WIDTH, num_hidden_layers=2, state_size=4
    ),
}
ENCODERS = {
    "bert": from_transformers("BertForMaskedLM", labelled_text, **ENCODER),
    "roberta": from_transformers("RobertaForSequenceClassification", classified_text, **ENCODER),
    "distilbert": from_transformers(
        "DistilBertForMaskedLM", labelled_text, **WORDS, dim=WIDTH, hidden_dim=32, n_layers=2, n_heads=2
    ),
    "deberta_v2": from_transformers(
        "DebertaV2Model", text, **ENCODER, relative_attention=True, pos_att_type=["c2p"], max_relative_positions=8
    ),
    "modernbert": from_transformers("ModernBertForMaskedLM", labelled_text, **ENCODER, cls_token_id=1, sep_token_id=2),
}
ENCODER_DECODERS = {
    "t5": from_transformers(
        "T5ForConditionalGeneration",
        translated_text,
        vocab_size=VOCABULARY,
        d_model=WIDTH,
        d_kv=8,
        d_ff=32,
        num_layers=2,
        num_heads=2,
        decoder_start_token_id=0,
    ),
    "bart": from_transformers("BartForConditionalGeneration", translated_text, **SEQ2SEQ, max_position_embeddings=16),
    "m2m_100": from_transformers(
        "M2M100ForConditionalGeneration", translated_text, **SEQ2SEQ, max_position_embeddings=16
    ),
}
VISION_MODELS = {
    "vit": from_transformers("ViTForImageClassification", classified_pictures, **VISION),
    "swin": from_transformers(
        "SwinForImageClassification",
        functools.partial(classified_pictures, 16),
        image_size=16,
        patch_size=2,
        embed_dim=8,
        depths=[2, 2],
        num_heads=[1, 2],
        window_size=2,
    ),
    "resnet": from_transformers(
        "ResNetForImageClassification",
        functools.partial(classified_pictures, 16),
        embedding_size=8,
        hidden_sizes=[8, 16],
        depths=[2, 2],
    ),
    "convnext": from_transformers(
        "ConvNextForImageClassification", classified_pictures, num_stages=2, hidden_sizes=[8, 16], depths=[2, 2]
    ),
    "clip": from_transformers(
        "CLIPModel",
        lambda: text() | {"pixel_values": pictures(), "return_loss": True},
        text_config=ENCODER,
        vision_config=VISION,
        projection_dim=8,
    ),
    "llava": from_transformers(
        "LlavaForConditionalGeneration",
        llava_inputs,
        text_config=DECODER | {"model_type": "llama"},
        vision_config=VISION | {"model_type": "clip_vision_model"},
        image_token_index=1,
        image_seq_length=4,
    ),
}
AUDIO_MODELS = {
    "whisper": from_transformers(
        "WhisperForConditionalGeneration",
        lambda: {"input_features": torch.randn(2, 4, 12), "labels": tokens(4)},
        **SEQ2SEQ,
        num_mel_bins=4,
        max_source_positions=6,
        max_target_positions=8,
    ),
    "wav2vec2": from_transformers(
        "Wav2Vec2ForCTC",
        lambda: {
            "input_values": torch.randn(2, 48),
            "attention_mask": text()["attention_mask"].repeat_interleave(8, dim=1),
            "labels": tokens(2),
        },
        **ENCODER,
        conv_dim=(8, 8),
        conv_stride=(2, 2),
        conv_kernel=(3, 3),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
    ),
}
DIFFUSION_MODELS = {
    "unet": from_diffusers(
        "UNet2DModel",
        lambda: {"sample": pictures(), "timestep": timesteps()},
        **TWO_LEVELS,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    ),
    "unet_conditional": from_diffusers(
        "UNet2DConditionModel",
        lambda: conditioned("sample", encoder_attention_mask=text()["attention_mask"]),
        **TWO_LEVELS,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
    ),
    "dit": from_diffusers(
        "DiTTransformer2DModel",
        lambda: {"hidden_states": pictures(channels=4), "timestep": timesteps(), "class_labels": torch.tensor([1, 3])},
        **DIT,
        sample_size=8,
        num_embeds_ada_norm=4,
    ),
    "pixart": from_diffusers(
        "PixArtTransformer2DModel",
        lambda: conditioned(encoder_attention_mask=text()["attention_mask"]),
        **DIT,
        sample_size=8,
        cross_attention_dim=WIDTH,
        caption_channels=8,
    ),
    "sd3": from_diffusers(
        "SD3Transformer2DModel",
        lambda: conditioned(pooled_projections=torch.randn(2, 8)),
        **DIT,
        sample_size=8,
        in_channels=4,
        out_channels=4,
        joint_attention_dim=8,
        caption_projection_dim=WIDTH,
        pooled_projection_dim=8,
        pos_embed_max_size=8,
    ),
    "flux": from_diffusers(
        "FluxTransformer2DModel",
        flux_inputs,
        **DIT,
        in_channels=4,
        num_single_layers=2,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=8,
        axes_dims_rope=(2, 2, 4),
    ),
    "flux2": from_torch(tiny.flux2, tiny.flux2_inputs),
    "vae": from_diffusers("AutoencoderKL", lambda: {"sample": pictures()}, **AUTOENCODER),
    "vq_vae": from_diffusers("VQModel", lambda: {"sample": pictures()}, **AUTOENCODER, num_vq_embeddings=8),
}
TORCH_MODELS = {
    "lstm": from_torch(lambda: Recurrent(nn.LSTM), lambda: {"input_ids": tokens()}),
    "gru": from_torch(lambda: Recurrent(nn.GRU), lambda: {"input_ids": tokens()}),
    "convolutions": from_torch(convolutions, lambda: {"input": pictures()}),
    "transformer": from_torch(lambda: nn.Transformer(WIDTH, 2, 2, 2, 32, batch_first=True), transformer_inputs),
    "transformer_encoder": from_torch(
        transformer_encoder, lambda: {"src": torch.randn(2, 6, WIDTH), "src_key_padding_mask": padding()}
    ),
}

ZOO = {
    **DECODERS,
    **MIXTURES_OF_EXPERTS,
    **STATE_SPACE,
    **ENCODERS,
    **ENCODER_DECODERS,
    **VISION_MODELS,
    **AUDIO_MODELS,
    **DIFFUSION_MODELS,
    **TORCH_MODELS,
}
