"""Saves the adapter for diffusers, and beside it all that a run needs to go on."""

import tempfile
from pathlib import Path

from diffusers import Flux2Pipeline
from peft import get_peft_model_state_dict

from . import files
from .training import trained_weights

STATE = "training_state.pt"


def save(model, optimizer, done, options):
    weights = {name: weight.detach() for name, weight in trained_weights(model).items()}
    state = {"done": done, "rank": options.rank, "weights": weights, "optimizer": optimizer.state_dict()["state"]}
    files.write(options.output / STATE, state)
    with tempfile.TemporaryDirectory(dir=options.output) as scratch:
        Flux2Pipeline.save_lora_weights(scratch, get_peft_model_state_dict(model))
        for path in list(Path(scratch).iterdir()):
            path.replace(options.output / path.name)


def check_resumable(options):
    path = options.output / STATE
    if not path.is_file():
        raise ValueError(f"--resume finds no {path}. Give the earlier run's --output, or leave --resume out.")
    if (rank := files.read(path)["rank"]) != options.rank:
        raise ValueError(f"{path} holds a LoRA of rank {rank}. Give --rank {rank}, or leave --resume out.")


def resume(model, optimizer, options):
    """Returns the number of steps done. The learning rate is this run's."""
    state, weights = files.read(options.output / STATE), trained_weights(model)
    if {name: x.shape for name, x in state["weights"].items()} != {name: x.shape for name, x in weights.items()}:
        raise SystemExit(f"error: {options.output / STATE} is for another model. Give the earlier run's --model.")
    for name, weight in weights.items():
        weight.detach().copy_(state["weights"][name])
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state["optimizer"]})
    return state["done"]
