"""The models and steps of the overhead benchmarks, under each layer that is compared."""

import copy

import torch
from accelerate import dispatch_model
from diffusers import Flux2Transformer2DModel
from peft import LoraConfig
from torch import nn
from torch.nn import functional as F
from transformers import LlamaConfig, LlamaForCausalLM

import autoplace


def llama(layers=32, width=64):
    torch.manual_seed(0)
    size = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=layers, **size)).eval()


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), 1e-6

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + self.eps).to(x.dtype))


class Attention(nn.Module):
    def __init__(self, width, heads=4):
        super().__init__()
        self.qkv, self.out, self.heads = nn.Linear(width, 3 * width), nn.Linear(width, width), heads

    def forward(self, x):
        batch, length, width = x.shape
        query, key, value = self.qkv(x).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind(0)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).reshape(batch, length, width))


class Block(nn.Module):
    def __init__(self, width, norm, attention):
        super().__init__()
        self.norm1, self.norm2, self.attention = norm(width), norm(width), attention(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class OwnTransformer(nn.Module):
    def __init__(self, blocks, width):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(256, width), nn.Embedding(16, width)
        self.blocks, self.head = nn.ModuleList(blocks), nn.Linear(width, 256)

    def forward(self, ids):
        x = self.embedding(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def unprovable(kind):
    """The same code, behind a call that keeps autoplace from seeing that it needs no watching."""
    return type(kind.__name__, (kind,), {"forward": lambda self, x: kind.forward(self, x)})


def own_transformer(always_watched, layers=32, width=64):
    torch.manual_seed(0)
    block, *parts = map(unprovable, (Block, Norm, Attention)) if always_watched else (Block, Norm, Attention)
    return OwnTransformer([block(width, *parts) for _ in range(layers)], width).eval()


def llama_map(model, first, second):
    layers = len(model.model.layers)
    cut = {f"model.layers.{index}": (first, second)[index >= layers // 2] for index in range(layers)}
    return {"model.embed_tokens": first, "model.rotary_emb": first, **cut, "model.norm": second, "lm_head": second}


def flux2_with_lora(heads, checkpointing=True):
    torch.manual_seed(0)
    size = {"num_layers": 2, "num_single_layers": 4, "num_attention_heads": heads, "attention_head_dim": 32}
    model = Flux2Transformer2DModel(in_channels=16, joint_attention_dim=48, axes_dims_rope=(8, 8, 8, 8), **size)
    targets = ["to_q", "to_k", "to_v", "to_qkv_mlp_proj"]
    model.add_adapter(LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
    if checkpointing:
        model.enable_gradient_checkpointing()
    return model.train()


def flux2_map(model, first, second):
    device_map = {name: first for name, _ in model.named_children() if name != "single_transformer_blocks"}
    device_map |= {f"single_transformer_blocks.{index}": (first, second)[index >= 1] for index in range(4)}
    return device_map | {"norm_out": second, "proj_out": second}


def flux2_inputs(tokens, device):
    torch.manual_seed(0)
    shapes = {"hidden_states": (1, tokens, 16), "encoder_hidden_states": (1, 32, 48), "timestep": (1,)}
    shapes |= {"guidance": (1,), "img_ids": (tokens, 4), "txt_ids": (32, 4)}
    return {name: torch.rand(shape).to(device) for name, shape in shapes.items()}


def bare(model, device_map):
    return autoplace.detach(autoplace.attach(model, device_map))


def with_accelerate(model, device_map):
    skip_keys = getattr(model, "_skip_keys_device_placement", None)
    main = next(iter(device_map.values()))
    return dispatch_model(model, device_map, main_device=main, skip_keys=skip_keys, force_hooks=True)


def with_empty_hooks(model, device_map):
    for module in bare(model, device_map).modules():
        module.register_forward_pre_hook(lambda module, args, kwargs: None, with_kwargs=True)
    return model


LAYERS = {
    "bare": bare,
    "autoplace": autoplace.attach,
    "boundaries": lambda model, device_map: autoplace.attach(model, device_map, hooks="boundaries"),
    "accelerate": with_accelerate,
    "empty pre-hooks": with_empty_hooks,
}


def under(layer, model, device_map):
    return LAYERS[layer](copy.deepcopy(model), device_map)


def sharing_weights(layer, model, device):
    """Twins share their weights' memory, since its place in the caches would otherwise favour one."""
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    return LAYERS[layer](twin, {"": device})


def decoding_step(model, device):
    """One new token after 16, with the cache cut back each time."""
    tokens = torch.arange(17, device=device)[None]
    with torch.no_grad():
        cache = model(tokens[:, :16], use_cache=True).past_key_values
    token, kept = tokens[:, 16:], [(layer, layer.keys, layer.values) for layer in cache.layers]

    @torch.no_grad()
    def step():
        model(token, cache=cache, use_cache=True)
        for layer, keys, values in kept:
            layer.keys, layer.values = keys, values

    return step


def training_step(model, inputs):
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=0.0)

    def step():
        model(**inputs).sample.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
