"""Inputs for a model of diffusers, read from its signature and its config."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from autoplace.cli.example_sizes import Sizes, blank, field
from autoplace.errors import PlacementError

_PIXELS_PER_LATENT = 8
_PIXELS_PER_TOKEN = 16  # where the pipeline packs 2 x 2 latents into a token
_TEXT_WIDTHS = ("joint_attention_dim", "caption_channels", "text_dim", "text_embed_dim", "encoder_hid_dim")
_TIME_IDS = 6  # original size, crop and target size


def guesses(model: Any, sizes: Sizes) -> Iterator[dict[str, Any]]:
    names, config = inspect.signature(model.forward).parameters, model.config
    if "timestep" not in names:
        if "sample" in names:  # an autoencoder, of pictures or of films
            channels = field(config, "in_channels") or 3
            yield {"sample": blank(model, sizes.batch, channels, sizes.height, sizes.width)}
            yield {"sample": blank(model, sizes.batch, channels, 1, sizes.height, sizes.width)}
        return
    conditions = {name: value for name, value in _conditions(model, sizes).items() if name in names}
    for latents in _latents(model, sizes, is_packed="img_ids" in names or "img_shapes" in names):
        yield {"sample" if "sample" in names else "hidden_states": latents, **conditions}


def _latents(model: Any, sizes: Sizes, is_packed: bool) -> Iterator[torch.Tensor]:
    channels = field(model.config, "in_channels") or 4
    if is_packed:
        if sizes.width % _PIXELS_PER_TOKEN or sizes.height % _PIXELS_PER_TOKEN:
            raise PlacementError(
                f"{type(model).__name__} needs a --resolution that is a multiple of {_PIXELS_PER_TOKEN}."
            )
        yield blank(model, sizes.batch, sizes.width * sizes.height // _PIXELS_PER_TOKEN**2, channels)
        return
    area = sizes.height // _PIXELS_PER_LATENT, sizes.width // _PIXELS_PER_LATENT
    yield blank(model, sizes.batch, channels, *area)
    yield blank(model, sizes.batch, channels, 1, *area)


def _conditions(model: Any, sizes: Sizes) -> dict[str, Any]:
    config, batch = model.config, sizes.batch
    rows, columns = sizes.height // _PIXELS_PER_TOKEN, sizes.width // _PIXELS_PER_TOKEN
    axes = len(field(config, "axes_dims_rope") or ())
    inputs: dict[str, Any] = {
        "timestep": blank(model, batch),
        "img_ids": torch.empty(rows * columns, axes, device="meta"),
        "txt_ids": torch.empty(sizes.tokens, axes, device="meta"),
        "img_shapes": [[(1, rows, columns)]] * batch,
    }
    if isinstance(width := field(config, *_TEXT_WIDTHS, "cross_attention_dim"), int):
        inputs["encoder_hidden_states"] = blank(model, batch, sizes.tokens, width)
    elif field(config, "num_embeds_ada_norm", "num_class_embeds"):
        inputs["class_labels"] = torch.zeros(batch, dtype=torch.long)
    if width := field(config, "pooled_projection_dim"):
        inputs["pooled_projections"] = blank(model, batch, width)
    if field(config, "guidance_embeds"):
        inputs["guidance"] = blank(model, batch)
    if field(config, "addition_embed_type") == "text_time":
        width = config.projection_class_embeddings_input_dim - _TIME_IDS * config.addition_time_embed_dim
        added = {"text_embeds": blank(model, batch, width), "time_ids": blank(model, batch, _TIME_IDS)}
        inputs["added_cond_kwargs"] = added
    elif getattr(model, "use_additional_conditions", False):
        inputs["added_cond_kwargs"] = {"resolution": blank(model, batch, 2), "aspect_ratio": blank(model, batch, 1)}
    return inputs
