"""Loads the transformer, and puts it on the GPUs without ever holding all of it in RAM."""

import warnings

import torch
import toy_flux2
from diffusers import Flux2Transformer2DModel
from diffusers.training_utils import cast_training_params
from peft import LoraConfig

import autoplace

# A single block's `to_out` is a layer, and a double block's is a list.
LORA_TARGETS = r".*\.(to_q|to_k|to_v|to_out\.0|to_qkv_mlp_proj)|single_transformer_blocks\..*\.to_out"
FP8 = torch.float8_e4m3fn


def load(options):
    """The weights stay mapped from their files, and are not read yet."""
    if options.model:
        model = Flux2Transformer2DModel.from_pretrained(options.model / "transformer", dtype=torch.bfloat16)
    else:
        model = toy_flux2.pipeline().transformer
    torch.manual_seed(options.seed)
    return with_lora(model, options.rank)


def with_lora(model, rank):
    model.requires_grad_(False).add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=LORA_TARGETS))
    cast_training_params(model, torch.float32)
    model.enable_gradient_checkpointing()
    return model.train()


def mixed_precision(model):
    kind = torch.accelerator.current_accelerator().type
    return torch.autocast(kind, torch.bfloat16, enabled=model.dtype == torch.bfloat16)


def place(model, inputs, options):
    """Plan from the memory that a training step needs. Blocks for which that leaves no room stream from the host."""
    with mixed_precision(model):
        stored = FP8 if options.fp8 else None
        plan = autoplace.plan(model, options.memory, example=inputs, train=True, assume_dtype=stored, stream=True)
    if options.fp8:
        narrow(model, plan)
    autoplace.attach(model, plan)
    return plan


def narrow(model, plan):
    """Send each block to its place as soon as it is narrow. Layerwise casting alone would put them all in RAM."""
    with warnings.catch_warnings(action="ignore"):  # that the map says "cpu" for a streamed block, as is wanted here
        places = plan.device_map
    computes_in = model.dtype
    for name, layer in model.named_modules():
        frozen = [weight for weight in layer.parameters(recurse=False) if not weight.requires_grad]
        if frozen and "transformer_blocks." in name:
            # Even a norm is copied: one mapped weight would keep its whole file mapped, which Windows counts as used.
            for weight in frozen:
                weight.data = weight.data.to(FP8 if isinstance(layer, torch.nn.Linear) else weight.dtype, copy=True)
            layer.to(places[max((key for key in places if not key or name.startswith(f"{key}.")), key=len)])
    model.enable_layerwise_casting(FP8, computes_in)
