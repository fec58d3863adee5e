"""An `Accelerator` script for one large device each. It knows nothing of autoplace but the simulated devices."""

import os
import sys

import torch
from accelerate import Accelerator

from tests.auto.support import Net, batch, devices_of, mostly_frozen, places


def model_and_optimizer():
    torch.manual_seed(0)
    model = mostly_frozen(Net(reentrant=False))
    return model, torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.1)


def loss(model, rank, device):
    return model(batch(device=device) + rank).square().mean()


if __name__ == "__main__":
    devices_of(0.6, 0.6)
    rank = int(os.environ["LOCAL_RANK"])
    torch.sim.set_device(rank)
    accelerator = Accelerator(cpu=True)  # which chooses gloo
    device = type(accelerator).device = torch.device("sim", rank)
    model, optimizer = accelerator.prepare(*model_and_optimizer())
    assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
    for _ in range(2):
        optimizer.zero_grad()
        accelerator.backward(loss(model, rank, device))
        optimizer.step()
    trained = [weight.detach().cpu() for weight in model.parameters() if weight.requires_grad]
    torch.save((sorted(places(model)), trained), f"{sys.argv[1]}/{rank}.pt")
    accelerator.end_training()
