"""A model that is larger than the device and the host's limit together: `python -m benchmarks.files [GIB]`.

A Llama is saved as real files. On a real or null card, a paged pass is timed in turns with a plain read. Without a card
it is loaded on a simulated device, with paging and with accelerate's disk offload, and their memory and logits are
compared. That device's copies and arithmetic take the CPU longer than the reading does, so its times have no target.

It needs Linux with glibc, and room for the files twice in the temporary folder. Exits with 1 if a target is missed.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import autoplace
from autoplace.testing import simulate
from benchmarks.private_memory import private_bytes, sampling

GIB = 1 << 30
HOST_SHARE, DEVICE_SHARE = 1 / 4, 1 / 8  # of the weights
WARM_UP, TIMED = 3, 7  # passes
WIDTH = 2048
LAYER_BYTES = 4 * 10 * WIDTH**2
SPEEDS = {"link": 5e9, "flops": 1e10}
_PIECE = 16 << 20


class Run(NamedTuple):
    private: int  # the peak, above that of the process before it loads
    seconds: float  # of a pass
    read: int  # bytes from the disk in a pass
    written: int
    logits: list[float]


def save_model(folder, layers):
    """Returns the bytes of its weights."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 16, "vocab_size": 256}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **sizes))
    for weight in model.to_empty(device="cpu").requires_grad_(False).parameters():
        weight.copy_(torch.randn(weight.shape[-1]) / 50)
        weight.mul_(torch.randn(len(weight), *[1] * (weight.dim() - 1)))
    model.save_pretrained(folder, max_shard_size="1GB")
    os.sync()
    return sum(weight.nbytes for weight in model.parameters())


def drop_from_page_cache(folder):
    for path in Path(folder).rglob("*.*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_plainly(folder, nbytes):
    buffer = bytearray(_PIECE)
    for path in sorted(Path(folder).glob("*.safetensors")):
        with path.open("rb", buffering=0) as file:
            while nbytes > 0 and (count := file.readinto(buffer)):
                nbytes -= count


def from_a_cold_disk(folder, work):
    """Its seconds, and the bytes that it read."""
    drop_from_page_cache(folder)
    before, start = psutil.Process().io_counters().read_bytes, time.monotonic()  # real on null cards too
    work()
    return time.monotonic() - start, psutil.Process().io_counters().read_bytes - before


def paged(folder, device_bytes, host_bytes):
    autoplace.enable({"cpu": host_bytes}, SPEEDS)
    return LlamaForCausalLM.from_pretrained(folder, device_map={"": torch.device("sim:0")})


def offloaded(folder, device_bytes, host_bytes):
    limits = {0: device_bytes - LAYER_BYTES // 2, "cpu": host_bytes}
    return LlamaForCausalLM.from_pretrained(folder, device_map="auto", max_memory=limits, offload_folder=folder / "off")


def measure(load, folder, nbytes):
    device_bytes, host_bytes = int(DEVICE_SHARE * nbytes), int(HOST_SHARE * nbytes)
    simulation = simulate(1, device_bytes)
    torch.set_num_threads(1)
    ids = torch.ones(1, 1, dtype=torch.long).to(0)
    small = LlamaConfig(vocab_size=256, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    LlamaForCausalLM(small).to(0)(ids)  # so that the libraries' own memory is there already
    readings, written = [private_bytes(simulation)], psutil.Process().io_counters().write_bytes
    with contextlib.redirect_stderr(io.StringIO()), torch.no_grad():
        with sampling(simulation, readings, trim=True):
            model = load(folder, device_bytes, host_bytes)
            for _ in range(WARM_UP):
                logits = model(ids).logits.flatten().tolist()
        seconds, read = from_a_cold_disk(folder, lambda: model(ids))
    written = psutil.Process().io_counters().write_bytes - written
    return Run(readings[-1] - readings[0], seconds, read, written, logits)


def time_on_a_card(folder, nbytes):
    """The seconds and bytes of each pass, with those of the plain read that followed it."""
    device_bytes, host_bytes = int(DEVICE_SHARE * nbytes), int(HOST_SHARE * nbytes)
    autoplace.enable({0: device_bytes, "cpu": host_bytes})
    model, ids = LlamaForCausalLM.from_pretrained(folder, device_map={"": 0}), torch.ones(1, 1).long().to(0)

    @torch.no_grad()
    def one_pass():
        model(ids)
        torch.cuda.synchronize()

    for _ in range(WARM_UP):
        one_pass()
    works = one_pass, lambda: read_plainly(folder, nbytes - device_bytes - host_bytes)
    return [[from_a_cold_disk(folder, work) for work in works] for _ in range(TIMED)]


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def speed_targets(folder, nbytes):
    pairs = in_a_new_process(time_on_a_card, folder, nbytes)
    for pair in pairs:
        print("Paged: {}. Plain: {}.".format(*(f"{read / GIB:.2f} GiB in {seconds:.2f} s" for seconds, read in pair)))
    ratios = sorted(own[0] / plain[0] for own, plain in pairs)
    print(f"A pass takes {statistics.median(ratios):.2f} times a plain read, from {ratios[0]:.2f} to {ratios[-1]:.2f}.")
    return {"a pass is within 1.25 times a plain read": statistics.median(ratios) <= 1.25}


def memory_targets(folder, nbytes):
    ours, theirs = (in_a_new_process(measure, load, folder, nbytes) for load in (paged, offloaded))
    limit = HOST_SHARE * nbytes
    print("| | Private memory, of the limit | A pass | Read from disk | Written |")
    print("|---" * 5 + "|")
    for name, run in (("Paged", ours), ("accelerate's disk offload", theirs)):
        cells = [f"{run.private / limit:.2f}", f"{run.seconds:.2f} s", f"{run.read / GIB:.2f} GiB"]
        print("|", " | ".join([name, *cells, f"{run.written >> 20} MiB"]), "|")
    return {
        "both give the same logits": ours.logits == theirs.logits,
        "private memory is within the limit plus 10%": ours.private <= 1.1 * limit,
        "there is no second copy on disk": ours.written < nbytes / 100,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gib", nargs="?", type=float, default=4, help="the least size of the weights (default: 4)")
    layers = -int(-parser.parse_args().gib * GIB // LAYER_BYTES)
    with tempfile.TemporaryDirectory() as folder:
        nbytes = in_a_new_process(save_model, folder, layers)
        print(f"{nbytes / GIB:.2f} GiB of weights, a device of an eighth and a host limit of a quarter.\n")
        targets = (speed_targets if torch.cuda.is_available() else memory_targets)(Path(folder), nbytes)
    print("", *(f"{'met' if is_met else 'MISSED'}: {text}" for text, is_met in targets.items()), sep="\n")
    return not all(targets.values())


if __name__ == "__main__":
    sys.exit(main())
