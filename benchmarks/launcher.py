"""What `autoplace run` adds to a training step of about 0.2 s. Target: at most 5%.

python -m benchmarks.launcher [--device cuda] [--rounds 30]
"""

import argparse
import contextlib
import functools
import statistics
import time

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

import autoplace
from autoplace.launch.session import launched
from autoplace.testing import simulate

STEP_SECONDS, TARGET = 0.2, 1.05


def model_on_host():
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 8, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, use_cache=False, **sizes))
    return get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))


class Run:
    """One model and its optimizer, stepped inside `context`."""

    def __init__(self, place, context=contextlib.nullcontext):
        self.context = context
        with context():
            self.model = place(model_on_host())
        self.optimizer = torch.optim.AdamW([x for x in self.model.parameters() if x.requires_grad])

    def seconds(self, tokens, clock):
        with self.context():
            start = clock()
            ids = torch.zeros(1, tokens, dtype=torch.long).to(0)
            self.model.train()
            self.model(input_ids=ids, labels=ids).loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            for index in range(torch.accelerator.device_count()):
                torch.accelerator.synchronize(index)
            return clock() - start


def compare(name, peer, ours, tokens, rounds, clock):
    pairs = [(peer.seconds(tokens, clock), ours.seconds(tokens, clock)) for _ in range(rounds + 3)][3:]
    ratio = statistics.median(mine / theirs for theirs, mine in pairs)
    theirs, mine = (statistics.median(column) * 1e3 for column in zip(*pairs, strict=True))
    print(f"{name:44} {theirs:6.0f} ms {mine:6.0f} ms  {ratio:.3f}  {'met' if ratio <= TARGET else 'MISSED'}")


def limited(*amounts):
    limits = {index: torch.accelerator.memory_allocated(index) + int(each) for index, each in enumerate(amounts)}
    return functools.partial(launched, limits)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["sim", "cuda"], default="sim")
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    if options.device == "sim":
        simulate(2)
        torch.set_num_threads(1)
    # A simulated device computes in this process, so its CPU time leaves out the machine's other work.
    clock = time.process_time if options.device == "sim" else time.perf_counter
    plain, tokens = Run(lambda model: model.to(0)), 8
    plain.seconds(tokens, clock)
    while min(plain.seconds(tokens, clock) for _ in range(2)) < 0.9 * STEP_SECONDS:
        tokens += tokens // 4
    need = autoplace.plan(plain.model, {0: "1TB"}, example=_example(tokens), train=True).peak_bytes[torch.device(0)]
    print(f"{options.device}, {tokens} tokens{'':30} without  launched  ratio")
    fits = Run(lambda model: model.to(0), limited(3 * need))
    compare("fits, beside python", plain, fits, tokens, options.rounds, clock)
    del fits
    if torch.accelerator.device_count() > 1:
        by_plan = Run(lambda x: autoplace.attach(x, autoplace.plan(x, example=_example(tokens), train=True)))
        plain.model.to("cpu")
        split = Run(lambda model: model.to(0), limited(0.8 * need, 0.8 * need))
        compare("split, beside attach with a plan", by_plan, split, tokens, options.rounds, clock)
        plain.model.to(0)
        compare("split, beside python on one large device", plain, split, tokens, options.rounds, clock)


def _example(tokens):
    return dict.fromkeys(["input_ids", "labels"], torch.zeros(1, tokens, dtype=torch.long))


if __name__ == "__main__":
    main()
