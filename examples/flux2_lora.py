"""Train a LoRA on FLUX.2, with the transformer split across GPUs and the Mistral text encoder on the CPU.

    python examples/flux2_lora.py                                          # toy size, no download
    python examples/flux2_lora.py --model FLUX.2-dev --data photos --fp8   # the real model, for 2 x 32 GB

`place` holds all the placement code. The rest is what one device would need.
"""

import argparse
import importlib.util
import json
import tempfile
from pathlib import Path

import captioned_images
import torch
import torch.nn.functional as F
import toy_flux2
from diffusers import Flux2Pipeline
from diffusers.training_utils import cast_training_params
from peft import LoraConfig, get_peft_model_state_dict
from tqdm import tqdm

import autoplace
from autoplace.testing import simulate

TOY_DEFAULTS = {"steps": 24, "lr": 1e-2, "resolution": 16, "tokens": 8}
REAL_DEFAULTS = {"steps": 1000, "lr": 1e-4, "resolution": 512, "tokens": 512}
# A single block's `to_out` is a layer, and a double block's is a list.
LORA_TARGETS = r".*\.(to_q|to_k|to_v|to_out\.0|to_qkv_mlp_proj)|single_transformer_blocks\..*\.to_out"


def place(pipe, options):
    """Plan from the memory that a training step needs, and put the weights there."""
    inputs, _ = noisy_inputs(blank_sample(pipe, options), torch.Generator())
    with mixed_precision(pipe, torch.accelerator.current_accelerator()):
        plan = autoplace.plan(pipe, example={"transformer": inputs}, train=True, fixed={"text_encoder": "cpu"})
    autoplace.attach(pipe, plan)
    return plan


def choose_devices(options):
    count = torch.accelerator.device_count() if torch.accelerator.is_available() else 0
    if count >= (1 if options.model else 2):
        kind = torch.accelerator.current_accelerator().type
        return f"Running on {', '.join(f'{kind}:{index}' for index in range(count))}."
    if options.model:
        raise SystemExit(
            f"error: --model needs a GPU, and torch {torch.__version__} finds none. `autoplace check` says why. "
            "On Windows, pip's default torch has no GPU support: see the README."
        )
    simulate(devices=2)
    return f"Found {count} of 2 GPUs. Running on the simulated devices sim:0 and sim:1, which compute on the CPU."


def load_pipeline(options):
    pipe = Flux2Pipeline.from_pretrained(options.model, dtype=torch.bfloat16) if options.model else toy_flux2.pipeline()
    for model in (pipe.text_encoder, pipe.vae, pipe.transformer):
        model.requires_grad_(False)
    torch.manual_seed(options.seed)
    pipe.transformer.add_adapter(LoraConfig(r=options.rank, lora_alpha=options.rank, target_modules=LORA_TARGETS))
    if options.fp8:  # after add_adapter: casting skips adapters that exist, while later ones would be made in fp8
        pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn, pipe.transformer.dtype)
    cast_training_params(pipe.transformer, torch.float32)
    pipe.transformer.enable_gradient_checkpointing()
    pipe.transformer.train()
    return pipe


def mixed_precision(pipe, device):
    return torch.autocast(device.type, torch.bfloat16, enabled=pipe.transformer.dtype == torch.bfloat16)


def blank_sample(pipe, options):
    """A sample of the right shapes, before any model has run."""
    config, dtype, size = pipe.transformer.config, pipe.transformer.dtype, options.resolution
    latents, img_ids = pipe.prepare_latents(1, config.in_channels // 4, size, size, dtype, "cpu", torch.Generator())
    text = torch.zeros(1, options.tokens, config.joint_attention_dim, dtype=dtype)
    _, txt_ids = pipe.encode_prompt(None, "cpu", prompt_embeds=text)
    return {"latents": latents, "img_ids": img_ids, "encoder_hidden_states": text, "txt_ids": txt_ids}


@torch.no_grad()
def encode(pipe, pairs, options):
    """Encode each caption and image once. The results wait in host memory, where a large set has room."""
    texts = {}
    for caption in tqdm(dict.fromkeys(caption for _, caption in pairs), "captions"):
        # The pipeline sends the tokens to the first GPU, although the encoder is on the CPU.
        texts[caption] = pipe.encode_prompt(caption, max_sequence_length=options.tokens)[0].cpu()
    samples, blank, size = [], blank_sample(pipe, options), options.resolution
    for path, caption in tqdm(pairs, "images"):
        pixels = pipe.image_processor.preprocess(captioned_images.load(path), size, size, resize_mode="crop")
        # This folds 2 x 2 patches into channels, normalises with the VAE's statistics and packs them as a sequence.
        latents, _ = pipe.prepare_image_latents([pixels], 1, None, "cpu", pipe.vae.dtype)
        samples.append(blank | {"latents": latents, "encoder_hidden_states": texts[caption]})
    return samples


def noisy_inputs(sample, generator):
    """The transformer's inputs at a random point between the image and noise, and the velocity to predict there."""
    inputs = dict(sample)
    latents = inputs.pop("latents")
    noise, time = torch.randn(latents.shape, generator=generator), torch.randn(1, generator=generator).sigmoid()
    noisy = torch.lerp(latents.float(), noise, time).to(latents.dtype)
    return inputs | {"hidden_states": noisy, "timestep": time, "guidance": torch.ones(1)}, noise - latents


def loss_of(pipe, sample, generator):
    inputs, velocity = noisy_inputs(sample, generator)
    with mixed_precision(pipe, pipe.transformer.device):
        prediction = pipe.transformer(**inputs).sample
    return F.mse_loss(prediction.float(), velocity)


@torch.no_grad()
def evaluate(pipe, samples):
    """The loss at the same noise every time. A step's own loss depends mostly on the noise that it drew."""
    generator = torch.Generator().manual_seed(1234)
    return torch.stack([loss_of(pipe, sample, generator) for sample in samples[:4]]).mean().item()


def train(pipe, samples, options):
    """Yields each step's loss, while its gradients are in place."""
    weights = [weight for weight in pipe.transformer.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=options.lr)
    generator = torch.Generator().manual_seed(options.seed)
    for step in range(options.steps):
        if step % len(samples) == 0:
            order = torch.randperm(len(samples), generator=generator).tolist()
        loss = loss_of(pipe, samples[order.pop()], generator)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        yield loss.item()
        optimizer.step()
        optimizer.zero_grad()


def run(options, pairs):
    print(choose_devices(options))
    pipe = load_pipeline(options)
    print(place(pipe, options), flush=True)
    samples = encode(pipe, pairs, options)

    with autoplace.trace() as crossings, torch.no_grad():
        loss_of(pipe, samples[0], torch.Generator())
    print(f"What crossed in one forward pass:\n{crossings}", flush=True)

    before = evaluate(pipe, samples)
    progress = tqdm(train(pipe, samples, options), "training", options.steps)
    for loss in progress:
        progress.set_postfix(loss=f"{loss:.4f}", refresh=False)
    print(f"Loss at fixed noise: {before:.4f} before, {evaluate(pipe, samples):.4f} after.")

    Flux2Pipeline.save_lora_weights(options.output, get_peft_model_state_dict(pipe.transformer))
    print(f"Saved the adapter. Load it with pipe.load_lora_weights({str(options.output)!r}).")


def check_model_folder(folder):
    try:
        index = json.loads(Path(folder, "model_index.json").read_text("utf-8"))
        kind = index["_class_name"]
    except (OSError, ValueError, KeyError, TypeError):
        raise ValueError(
            f"{folder} has no readable model_index.json. Give the folder of a whole diffusers pipeline, as made by: "
            "hf download black-forest-labs/FLUX.2-dev --local-dir FLUX.2-dev --exclude flux2-dev.safetensors"
        ) from None
    if kind != "Flux2Pipeline":
        raise ValueError(f"{folder} holds a {kind}. Give the folder of a Flux2Pipeline.")
    parts = ("scheduler", "text_encoder", "tokenizer", "transformer", "vae")
    if missing := [part for part in parts if not Path(folder, part).is_dir()]:
        raise ValueError(f"{folder} lacks {', '.join(missing)}. Download the whole pipeline.")
    if "PixtralProcessor" in index.get("tokenizer", ()) and not importlib.util.find_spec("torchvision"):
        raise ValueError(f"The tokenizer in {folder} needs torchvision. Install the build that matches your torch.")


def positive(kind):
    def number(text):
        if not 0 < kind(text) < float("inf"):
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return kind(text)

    return number


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)

    def sized(name, kind, meaning):
        defaults = f"default: {REAL_DEFAULTS[name]}, or {TOY_DEFAULTS[name]} for the toy"
        parser.add_argument(f"--{name}", type=positive(kind), help=f"{meaning} ({defaults})")

    parser.add_argument("--model", type=Path, help="a Flux2Pipeline folder (default: a toy with random weights)")
    parser.add_argument("--data", type=Path, help="a folder of images, each with a .txt caption of the same name")
    parser.add_argument("--output", type=Path, default="flux2-lora", help="the adapter's folder (default: flux2-lora)")
    parser.add_argument("--fp8", action="store_true", help="store the transformer's frozen weights in 8 bits")
    parser.add_argument("--rank", type=positive(int), default=16, help="the LoRA's rank (default: 16)")
    parser.add_argument("--seed", type=int, default=0)
    sized("steps", int, "training steps, of one image each")
    sized("lr", float, "learning rate")
    sized("resolution", int, "the side of the square that images are cropped to, a multiple of 16")
    sized("tokens", int, "the length that captions are cut or padded to")
    options = parser.parse_args(arguments)
    for name, value in (REAL_DEFAULTS if options.model else TOY_DEFAULTS).items():
        if getattr(options, name) is None:
            setattr(options, name, value)
    if options.model and not options.data:
        parser.error("--model needs --data, a folder of captioned images to train on")
    if options.resolution % 16:
        parser.error(f"--resolution {options.resolution} is not a multiple of 16")
    return options


def main(arguments=None):
    options = parse(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            if options.model:
                check_model_folder(options.model)
            pairs = captioned_images.find(options.data or toy_flux2.write_pictures(scratch))
            options.output.mkdir(parents=True, exist_ok=True)  # fail now, not after hours of training
        except ValueError as error:
            raise SystemExit(f"error: {error}") from None
        except OSError as error:
            raise SystemExit(f"error: cannot use {error.filename} ({error.strerror}). Choose another path.") from None
        try:
            run(options, pairs)
        except autoplace.DoesNotFitError as error:
            smaller = "a lower --resolution or --rank" if options.fp8 else "--fp8"
            raise SystemExit(f"error: {error}\nWith this script, try {smaller}.") from None


if __name__ == "__main__":
    main()
