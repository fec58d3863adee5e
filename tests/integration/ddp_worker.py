"""One rank of test_ddp.py. It follows the manual's recipe for replicas, and saves what it saw."""

import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import autoplace
from autoplace.testing import simulate
from tests.rig import gradients, on
from tests.streaming.support import BLOCK_BYTES, Stack

RANKS, STEPS = 2, 3


def model_and_batches():
    torch.manual_seed(0)
    return Stack(16, reentrant=False), [[torch.randn(2, 4) for _ in range(RANKS)] for _ in range(STEPS)]


def optimizer_of(model):
    return torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.1)


def main(kind, folder):
    if kind == "sim":
        # Unequal devices: every rank must still cut at the same place, or their gradient buckets would differ.
        simulate(2 * RANKS, [blocks * BLOCK_BYTES for blocks in (7, 7, 7, 5)])
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model, batches = model_and_batches()
    autoplace.attach(model, autoplace.plan(model, example=batches[0][rank], train=True, stream=True))
    model._ddp_params_and_buffers_to_ignore = [name for name, x in model.named_parameters() if not x.requires_grad]
    replica, optimizer, history = DistributedDataParallel(model), optimizer_of(model), []
    for batch in batches:
        optimizer.zero_grad()
        replica(batch[rank].to(model.stem.weight.device)).square().mean().backward()
        history.append(on("cpu", gradients(model)))
        optimizer.step()
    devices = sorted({weight.device.index for weight in model.parameters() if not weight.is_cpu})
    streams = any(weight.is_cpu for weight in model.parameters())
    torch.save({"devices": devices, "streams": streams, "gradients": history}, f"{folder}/{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
