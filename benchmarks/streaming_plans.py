"""Plans the example's LoRA step at full size, for common cards: `python -m benchmarks.streaming_plans`.

Nothing runs and nothing is downloaded. The slowdowns are the planner's estimates at the speeds below.
"""

import argparse
import importlib
import sys
from pathlib import Path

import torch
from diffusers import Flux2Transformer2DModel

import autoplace
from autoplace.testing import simulate

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
example = importlib.import_module("flux2_trainer.transformer")

CARDS = [(1, 24), (1, 32), (2, 16), (2, 24), (2, 32)]
USABLE = 0.9  # of a card; the rest is for the context and for fragmentation
FLOPS, LINKS = 150e12, (24e9, 12e9)


def full_size(resolution):
    with torch.device("meta"):
        model = example.with_lora(Flux2Transformer2DModel().to(torch.bfloat16), rank=16)
    patches, tokens, config = (resolution // 16) ** 2, 512, model.config
    return model, {
        "hidden_states": torch.zeros(1, patches, config.in_channels, dtype=torch.bfloat16),
        "encoder_hidden_states": torch.zeros(1, tokens, config.joint_attention_dim, dtype=torch.bfloat16),
        "img_ids": torch.zeros(1, patches, 4),
        "txt_ids": torch.zeros(1, tokens, 4),
        "timestep": torch.ones(1),
        "guidance": torch.ones(1),
    }


def plan_for(model, inputs, cards, gib, fp8, link=LINKS[0]):
    budgets = dict.fromkeys(range(cards), int(USABLE * gib * 2**30)) | {"cpu": "1TiB"}
    settings = {"assume_dtype": example.FP8 if fp8 else None, "speeds": {"link": link, "flops": FLOPS}}
    with example.mixed_precision(model):
        return autoplace.plan(model, budgets, example=inputs, train=True, stream=True, **settings)


def row(model, inputs, cards, gib, fp8):
    blocks = len(model.transformer_blocks) + len(model.single_transformer_blocks)
    plans = [plan_for(model, inputs, cards, gib, fp8)]
    if plans[0].streamed:
        plans += [plan_for(model, inputs, cards, gib, fp8, link) for link in LINKS[1:]]
    details = plans[0]._details
    resident = sum(load.weights for load in details.loads if load.device.type != "cpu")
    host = details.streaming.host_bytes if plans[0].streamed else 0
    slowdowns = [f"{plan._details.streaming.slowdown:.2f}" for plan in plans] if host else ["1.00"] * len(LINKS)
    return [
        f"{blocks - len(plans[0].streamed)} of {blocks}",
        f"{resident / 2**30:.1f}",
        f"{host / 2**30:.1f}",
        *slowdowns,
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resolution", type=int, default=512)
    parser.add_argument("--bf16", action="store_true", help="store the frozen weights in 16 bits, not 8")
    options = parser.parse_args()
    simulate(2, "1TiB")
    model, inputs = full_size(options.resolution)
    slowdowns = [f"Slowdown at {link / 1e9:.0f} GB/s" for link in LINKS]
    titles = ["Cards", "Resident blocks", "Resident weights, GiB", "On the host, GiB", *slowdowns]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for cards, gib in CARDS:
        print(f"| {cards} x {gib} GB | {' | '.join(row(model, inputs, cards, gib, not options.bf16))} |", flush=True)


if __name__ == "__main__":
    main()
