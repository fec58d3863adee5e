"""FLUX.2 and Llama split by hand, as in a patched trainer: each tensor crosses once, outside any checkpoint."""

import torch
from transformers.masking_utils import create_causal_mask


def _device_of(module):
    return next(module.parameters()).device


def flux2(model, hidden_states, encoder_hidden_states, timestep, img_ids, txt_ids, guidance):
    def run(block, *args):
        recomputed = torch.is_grad_enabled() and model.gradient_checkpointing
        return model._gradient_checkpointing_func(block, *args) if recomputed else block(*args)

    caller, words = hidden_states.device, encoder_hidden_states.shape[1]
    time = model.time_guidance_embed(timestep * 1000, guidance * 1000)
    image_mod, text_mod = model.double_stream_modulation_img(time), model.double_stream_modulation_txt(time)
    single_mod = model.single_stream_modulation(time)
    hidden, text = model.x_embedder(hidden_states), model.context_embedder(encoder_hidden_states)
    halves = model.pos_embed(txt_ids), model.pos_embed(img_ids)  # kept to the end, as the library's forward keeps them
    rotary = tuple(map(torch.cat, zip(*halves, strict=True)))
    for block in model.transformer_blocks:
        text, hidden = run(block, hidden, text, image_mod, text_mod, rotary)
    hidden = torch.cat([text, hidden], dim=1)
    for block in model.single_transformer_blocks:
        device = _device_of(block)
        hidden, single_mod, rotary = hidden.to(device), single_mod.to(device), tuple(each.to(device) for each in rotary)
        hidden = run(block, hidden, None, single_mod, rotary)
    return model.proj_out(model.norm_out(hidden[:, words:], time.to(hidden.device))).to(caller)


def llama(model, input_ids):
    body = model.model
    embedded = body.embed_tokens(input_ids)
    positions = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
    mask = create_causal_mask(body.config, embedded, None, None, position_ids=positions)
    hidden, rotary = embedded, body.rotary_emb(embedded, position_ids=positions)
    for layer in body.layers:
        device = _device_of(layer)
        hidden, positions, rotary = hidden.to(device), positions.to(device), tuple(each.to(device) for each in rotary)
        hidden = layer(hidden, attention_mask=mask, position_embeddings=rotary, position_ids=positions)
    return model.lm_head(body.norm(hidden)).to(input_ids.device)
