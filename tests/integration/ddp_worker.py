"""One rank of test_ddp.py. Trains a split replica on its own batches and saves what it saw."""

import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import autoplace
from autoplace.testing import simulate
from tests import tiny
from tests.integration.support import devices_of, flux2_step, flux2_with_lora
from tests.rig import gradients, on

RANKS, STEPS = 2, 3


def model_and_batches():
    torch.manual_seed(0)
    model = flux2_with_lora()
    model.enable_gradient_checkpointing()
    return model, [[tiny.flux2_inputs() for _ in range(RANKS)] for _ in range(STEPS)]


def optimizer_of(model):
    return torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.1)


def main(kind, folder):
    if kind == "sim":
        # Unequal devices: every rank must still cut at the same place, or their gradient buckets would differ.
        simulate(2 * RANKS, ["32GiB", "32GiB", "32GiB", "8GiB"])
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model, batches = model_and_batches()
    autoplace.attach(model, autoplace.plan(model, example=batches[0][rank], train=True))
    replica, optimizer, history = DistributedDataParallel(model), optimizer_of(model), []
    for batch in batches:
        flux2_step(replica, on(model.device, batch[rank]))
        history.append(on("cpu", gradients(model)))
        optimizer.step()
    devices = sorted({device.index for device in devices_of(model).values()})
    torch.save({"devices": devices, "gradients": history}, f"{folder}/{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
