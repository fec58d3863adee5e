"""Inputs of the right shapes for the models that the command knows how to call."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from autoplace.errors import PlacementError

_FLUX2_PIXELS_PER_TOKEN = 16
_MOST_REAL_TOKENS = 2**19


class Sizes(NamedTuple):
    batch: int
    tokens: int
    width: int
    height: int


def examples_for(components: Mapping[str, nn.Module], sizes: Sizes, train: bool) -> tuple[dict[str, Any], list[str]]:
    """The inputs of each known component, and a note that says what they are."""
    examples = {}
    has_flux2 = any(map(_is_flux2, components.values()))
    for name, model in components.items():
        if _is_flux2(model):
            examples[name] = _flux2(model, sizes)
        elif has_flux2 and type(model).__name__ == "AutoencoderKLFlux2":
            examples[name] = {"sample": _blank(model, sizes.batch, 3, sizes.height, sizes.width)}
        elif _is_causal_language_model(model):
            examples[name] = _text(sizes, train, as_encoder=bool(name))
    if not examples:
        return {}, ["The command has example inputs only for causal language models and FLUX.2."]
    picture = f", {sizes.width} x {sizes.height} px" if has_flux2 else ""
    return examples, [f"Example inputs: batch {sizes.batch}, {sizes.tokens} text tokens{picture}."]


def _is_flux2(model: nn.Module) -> bool:
    return type(model).__name__ == "Flux2Transformer2DModel"


def _is_causal_language_model(model: Any) -> bool:
    transformers = sys.modules.get("transformers")
    if transformers is None or not isinstance(model, transformers.PreTrainedModel):
        return False
    return model.can_generate() and model.main_input_name == "input_ids" and not model.config.is_encoder_decoder


def _flux2(model: Any, sizes: Sizes) -> dict[str, Any]:
    if sizes.width % _FLUX2_PIXELS_PER_TOKEN or sizes.height % _FLUX2_PIXELS_PER_TOKEN:
        raise PlacementError(f"FLUX.2 needs a --resolution that is a multiple of {_FLUX2_PIXELS_PER_TOKEN}.")
    patches, config = sizes.width * sizes.height // _FLUX2_PIXELS_PER_TOKEN**2, model.config
    return {
        "hidden_states": _blank(model, sizes.batch, patches, config.in_channels),
        "encoder_hidden_states": _blank(model, sizes.batch, sizes.tokens, config.joint_attention_dim),
        "timestep": _blank(model, sizes.batch),
        "guidance": _blank(model, sizes.batch) if config.guidance_embeds else None,
        "img_ids": torch.empty(patches, len(config.axes_dims_rope), device="meta"),
        "txt_ids": torch.empty(sizes.tokens, len(config.axes_dims_rope), device="meta"),
    }


def _text(sizes: Sizes, train: bool, as_encoder: bool) -> dict[str, Any]:
    # Real ids let the model see that it needs no mask, as it would in a real call.
    device = "cpu" if sizes.batch * sizes.tokens <= _MOST_REAL_TOKENS else "meta"
    ids = torch.ones(sizes.batch, sizes.tokens, dtype=torch.long, device=device)
    if as_encoder:
        return {"input_ids": ids, "output_hidden_states": True, "use_cache": False}
    return {"input_ids": ids, "labels": ids, "use_cache": False} if train else {"input_ids": ids, "use_cache": True}


def _blank(model: Any, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=model.dtype, device="meta")
