"""Inputs for a model of transformers, read from its signature and its config."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from autoplace.cli.example_sizes import Sizes, blank, field

_MOST_REAL_TOKENS = 2**19
_SAMPLES_PER_FRAME = 320  # 20 ms at 16 kHz, which speech encoders turn into one token
_PICTURES = ("pixel_values", "pixel_values_videos")
_SOUNDS = ("input_values", "input_features")


def guesses(model: Any, sizes: Sizes, train: bool, as_encoder: bool) -> Iterator[dict[str, Any]]:
    """The likeliest first. A signature does not say which optional inputs are needed, or the order of their axes."""
    names = inspect.signature(model.forward).parameters
    main = model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]
    text = _text(model, names, sizes, train, as_encoder) if "input_ids" in names else {}
    decoder = {}
    if "decoder_input_ids" in names:
        decoder = {"labels" if train and "labels" in names else "decoder_input_ids": _ids(model, sizes)}
        if not hasattr(model.config, "decoder_start_token_id"):  # without it, labels cannot be shifted into inputs
            decoder["decoder_input_ids"] = _ids(model, sizes)
    media = [
        {name: tensor}
        for name in sorted(set(names) & {*_PICTURES, *_SOUNDS}, key=lambda name: (name != main, name))
        for tensor in (_pictures if name in _PICTURES else _sounds)(model, name, sizes)
    ]
    has_two_towers = not model.can_generate() and hasattr(model, "get_text_features")
    if text and main == "input_ids" and not has_two_towers:
        yield text | decoder
    for each in media:
        if has_two_towers:
            yield text | each
        yield each | decoder
    if text:
        yield from (text | decoder | each for each in (*media, {}))
        yield text | decoder | {"attention_mask": torch.ones_like(text["input_ids"])}
    if "past_values" in names:
        shape = sizes.batch, field(model.config, "context_length") or sizes.tokens
        yield {"past_values": blank(model, *shape, field(model.config, "num_input_channels") or 1)}
        yield {"past_values": blank(model, *shape)}


def _ids(model: Any, sizes: Sizes) -> torch.Tensor:
    limit = field(model.config.get_text_config(), "max_position_embeddings", "max_target_positions") or 0
    length = min(sizes.tokens, limit) if limit > 0 and not hasattr(model.config, "rope_parameters") else sizes.tokens
    # Real ids let the model see that it needs no mask, as it would in a real call.
    device = "cpu" if sizes.batch * length <= _MOST_REAL_TOKENS else "meta"
    return torch.ones(sizes.batch, length, dtype=torch.long, device=device)


def _text(model: Any, names: Any, sizes: Sizes, train: bool, as_encoder: bool) -> dict[str, Any]:
    ids = _ids(model, sizes)
    inputs: dict[str, Any] = {"input_ids": ids}
    if as_encoder:
        inputs["output_hidden_states"] = True
    elif train and "labels" in names and (model.can_generate() or type(model).__name__.endswith("MaskedLM")):
        inputs["labels"] = ids
    if "use_cache" in names and model.can_generate():
        inputs["use_cache"] = not (train or as_encoder)
    return inputs


def _pictures(model: Any, name: str, sizes: Sizes) -> Iterator[torch.Tensor]:
    config = getattr(model.config, "vision_config", None) or model.config
    size = field(config, "image_size", "img_size", "crop_size") or (sizes.height, sizes.width)
    area = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    channels, frames = field(config, "num_channels") or 3, field(config, "num_frames", "frames_per_clip")
    if frames or name.endswith("videos"):
        yield blank(model, sizes.batch, frames or 2, channels, *area)
    yield blank(model, sizes.batch, channels, *area)


def _sounds(model: Any, name: str, sizes: Sizes) -> Iterator[torch.Tensor]:
    config = getattr(model.config, "encoder_config", None) or model.config
    bins = field(config, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "feature_size")
    if bins and (positions := field(config, "max_source_positions")) and hasattr(config, "num_mel_bins"):
        yield blank(model, sizes.batch, bins, 2 * positions)
    if bins:
        yield blank(model, sizes.batch, field(config, "max_length") or 4 * sizes.tokens, bins)
    if name == "input_values":
        samples = sizes.tokens * _SAMPLES_PER_FRAME
        yield blank(model, sizes.batch, samples)
        yield blank(model, sizes.batch, field(config, "audio_channels") or 1, samples)
