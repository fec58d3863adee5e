"""The command line, checked before any model loads."""

import argparse
import importlib.util
import json
import re
from pathlib import Path

TOY_DEFAULTS = {"steps": 24, "lr": 1e-2, "resolution": 16, "tokens": 8}
REAL_DEFAULTS = {"steps": 1000, "lr": 1e-4, "resolution": 512, "tokens": 512}


def parse(arguments=None, description=None):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument

    def sized(name, kind, meaning):
        defaults = f"default: {REAL_DEFAULTS[name]}, or {TOY_DEFAULTS[name]} for the toy"
        add(f"--{name}", type=positive(kind), help=f"{meaning} ({defaults})")

    add("--model", type=Path, help="a Flux2Pipeline folder (default: a toy with random weights)")
    add("--data", type=Path, help="a folder of images, each with a .txt caption of the same name")
    add("--output", type=Path, default="flux2-lora", help="the adapter's folder (default: flux2-lora)")
    add("--cache", type=Path, help="the folder for encoded captions and images (default: cache, in --output)")
    add("--fp8", action="store_true", help="store the transformer's frozen weights in 8 bits")
    add(
        "--memory", type=amount, help="what training may use of each GPU, such as 20GiB or 80%% (default: what is free)"
    )
    add("--cpu-encoder", action="store_true", help="run the text encoder on the CPU, which is far slower")
    add("--trace", action="store_true", help="list what one forward pass copies between devices")
    add("--resume", action="store_true", help="go on from the last save in --output, up to --steps in all")
    add("--save-every", type=positive(int), default=100, help="steps between saves (default: 100)")
    add("--rank", type=positive(int), default=16, help="the LoRA's rank (default: 16)")
    add("--seed", type=int, default=0)
    sized("steps", int, "training steps, of one image for each process")
    sized("lr", float, "learning rate")
    sized("resolution", int, "the side of the square that images are cropped to, a multiple of 16")
    sized("tokens", int, "the length that captions are cut or padded to")
    options = parser.parse_args(arguments)
    for name, value in (REAL_DEFAULTS if options.model else TOY_DEFAULTS).items():
        if getattr(options, name) is None:
            setattr(options, name, value)
    options.cache = options.cache or options.output / "cache"
    if options.model and not options.data:
        parser.error("--model needs --data, a folder of captioned images to train on")
    if options.resolution % 16:
        parser.error(f"--resolution {options.resolution} is not a multiple of 16")
    return options


def positive(kind):
    def number(text):
        if not 0 < kind(text) < float("inf"):
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return kind(text)

    return number


def amount(text):
    if not re.fullmatch(r"\d+(\.\d+)? ?([kmgt]i?b|%)", text, re.IGNORECASE):
        raise argparse.ArgumentTypeError(f"{text} is not an amount of memory, such as 20GiB or 80%")
    return text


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
