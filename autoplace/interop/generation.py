"""transformers' `generate`."""

import inspect
from typing import Any

import torch

_PROMPTS = ("inputs", "input_ids", "inputs_embeds", "input_features")
_DEFAULT_NEW = 20


def longest_step(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """Inputs for `forward` that take as much memory as this call of `generate` can. None for another `generate`."""
    prompt = next((x for x in (*args[:1], *map(kwargs.get, _PROMPTS)) if isinstance(x, torch.Tensor)), None)
    if prompt is None or prompt.dim() < 2 or not hasattr(model, "generation_config"):
        return None

    def setting(name: str) -> int:
        configs = (*args[1:2], kwargs.get("generation_config"), model.generation_config)
        return int(kwargs.get(name) or next(filter(None, (getattr(each, name, None) for each in configs)), 0))

    rows = len(prompt) * max(setting("num_beams"), setting("num_return_sequences"), 1)
    length = prompt.shape[1] + (setting("max_new_tokens") or max(setting("max_length") - prompt.shape[1], _DEFAULT_NEW))
    tokens = torch.zeros((), dtype=torch.long, device="cpu").expand(rows, length)
    if getattr(model.config, "is_encoder_decoder", False):
        source = prompt[:1].expand(rows, *prompt.shape[1:])
        return {model.main_input_name: source, "decoder_input_ids": tokens}
    only_last = "logits_to_keep" in inspect.signature(type(model).forward).parameters
    return {"input_ids": tokens, "use_cache": True} | ({"logits_to_keep": 1} if only_last else {})
