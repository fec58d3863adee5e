"""Ordinary one-GPU programs at their real size, with weights that are never filled. None mentions autoplace."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from peft import LoraConfig, inject_adapter_in_model

WIDE = torch.bfloat16
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8}
FLUX2_TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "to_qkv_mlp_proj"]


class Job(NamedTuple):
    model: torch.nn.Module  # on the host
    inputs: Callable  # from a step's number and a device, to the keywords of that step's call
    loss: Callable | None  # from the call's result; None for inference
    largest: int = 0  # the number of the step with the largest inputs


def flux2(flags):
    from diffusers import Flux2Transformer2DModel

    sides = [int(side) for side in flags.px.split(",")]

    def inputs(step, device):
        patches = (sides[step % len(sides)] // 16) ** 2
        shapes = {
            "hidden_states": (patches, 128),
            "encoder_hidden_states": (512, 15360),
            "timestep": (),
            "guidance": (),
        }
        ids = {"img_ids": torch.zeros(patches, 4, device=device), "txt_ids": torch.zeros(512, 4, device=device)}
        return _batch(shapes, flags, device) | ids

    model = _frozen(Flux2Transformer2DModel, flags)
    if flags.job == "flux2-sample":
        return Job(model.eval(), inputs, None)
    _with_lora(model, FLUX2_TARGETS).train().enable_gradient_checkpointing()
    return Job(model, inputs, _squared_sample, sides.index(max(sides)))


def wan(flags):
    """Wan 2.1's 14B video model, on latents for `--frames` frames."""
    from diffusers import WanTransformer3DModel

    def inputs(step, device):
        side = int(flags.px) // 8
        shapes = {"hidden_states": (16, flags.frames // 4 + 1, side, side), "encoder_hidden_states": (512, 4096)}
        return _batch(shapes | {"timestep": ()}, flags, device)

    model = _with_lora(_frozen(WanTransformer3DModel, flags), ["to_q", "to_k", "to_v", "to_out.0"])
    model.train().enable_gradient_checkpointing()
    return Job(model, inputs, _squared_sample)


def sdxl(flags):
    """A model of many small layers, and of convolutions."""
    from benchmarks.planner_models import sdxl_unet

    def inputs(step, device):
        side = int(flags.px) // 8
        shapes = {"sample": (4, side, side), "timestep": (), "encoder_hidden_states": (77, 2048)}
        extra = _batch({"text_embeds": (1280,), "time_ids": (6,)}, flags, device)
        return _batch(shapes, flags, device) | {"added_cond_kwargs": extra}

    model = _with_lora(_frozen(sdxl_unet, flags), ["to_q", "to_k", "to_v", "to_out.0"])
    model.train().enable_gradient_checkpointing()
    return Job(model, inputs, _squared_sample)


def llama(flags):
    from transformers import LlamaConfig, LlamaForCausalLM

    def inputs(step, device):
        tokens = torch.ones(flags.batch, flags.tokens, dtype=torch.long, device=device)
        return {"input_ids": tokens, "labels": tokens, "use_cache": False}

    config = LlamaConfig(vocab_size=128256, max_position_embeddings=131072, **LLAMA_8B)
    model = _frozen(lambda: LlamaForCausalLM(config), flags)
    if flags.job == "llama-decode":
        return Job(
            model.eval(), lambda step, device: {"input_ids": torch.ones(1, 1, dtype=torch.long, device=device)}, None
        )
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    if flags.job == "llama-lora":
        _with_lora(model, ["q_proj", "v_proj"])
    else:
        model.requires_grad_(True)
    return Job(model, inputs, lambda result: result.loss)


JOBS = {"flux2": flux2, "flux2-sample": flux2, "wan": wan, "sdxl": sdxl} | dict.fromkeys(
    ["llama-lora", "llama-full", "llama-decode"], llama
)


def add_flags(parser):
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--px", default="1024", help="a side in pixels, or for FLUX.2 several buckets, as 512,768,1024")
    parser.add_argument("--frames", type=int, default=17)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--fp8", action="store_true", help="store a diffusers model's blocks in 8 bits")
    parser.add_argument("--quantise", choices=QUANTISERS, help="narrow the blocks with this library")
    parser.add_argument("--compile", action="store_true", help="compile each block, with torch's own kernels")


def loop_of(job):
    """The function that runs a step, given its number. The model must be in its place."""
    weights = [weight for weight in job.model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=1e-4) if job.loss else None

    @torch.no_grad()
    def infer(step):
        job.model(**job.inputs(step, "cuda"))[0].sum().item()

    def train(step):
        loss = job.loss(job.model(**job.inputs(step, "cuda")))
        loss.backward()
        loss.item()
        if any(weight.grad is None for weight in weights):
            raise RuntimeError("some weights get no gradients")
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return train if job.loss else infer


def _frozen(build, flags):
    with torch.device("meta"):
        model = torch.nn.Module.to(build(), WIDE).requires_grad_(False)
    if flags.fp8:
        model.enable_layerwise_casting(torch.float8_e4m3fn, WIDE)
    model.to_empty(device="cpu")
    kinds = model._no_split_modules
    for block in [module for module in model.modules() if type(module).__name__ in kinds]:
        if flags.quantise:
            QUANTISERS[flags.quantise](block)
        if flags.compile:
            block.compile(backend="aot_eager")
    model.is_loaded_in_4bit = flags.quantise == "bitsandbytes"  # peft asks
    return model


def _torchao(block):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(block.cuda(), Int8WeightOnlyConfig())
    block.cpu()


def _quanto(block):
    from optimum.quanto import freeze, qint8, quantize

    quantize(block.cuda(), weights=qint8)
    freeze(block)
    block.cpu().requires_grad_(False)


def _bitsandbytes(block):
    from bitsandbytes.nn import Linear4bit, Params4bit

    for name, layer in list(block.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            narrow = Linear4bit(layer.in_features, layer.out_features, False, WIDE, quant_type="nf4", device="meta")
            narrow.weight, narrow.bias = Params4bit(layer.weight.data, quant_type="nf4", module=narrow), layer.bias
            block.set_submodule(name, narrow)
    block.cuda().cpu()


# Each narrows one block on the card and puts it back, as trainers do.
QUANTISERS = {"torchao": _torchao, "quanto": _quanto, "bitsandbytes": _bitsandbytes}


def _with_lora(model, targets):
    inject_adapter_in_model(LoraConfig(r=16, target_modules=targets), model)
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data = weight.data.to(WIDE)
    return model


def _batch(shapes, flags, device):
    return {name: torch.empty(flags.batch, *shape, dtype=WIDE, device=device) for name, shape in shapes.items()}


def _squared_sample(result):
    return result.sample.float().square().mean()
