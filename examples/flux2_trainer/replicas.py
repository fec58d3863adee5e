"""Under torchrun, each process trains a replica on its own GPU. Without it, there is one."""

import contextlib
import datetime
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import autoplace


def rank():
    return int(os.environ.get("RANK", 0))


def count():
    return int(os.environ.get("WORLD_SIZE", 1))


@contextlib.contextmanager
def joined():
    device = autoplace.local_device()
    if count() == 1:
        yield
        return
    torch.accelerator.set_device_index(device.index)
    # Windows has no NCCL, and NCCL wants one GPU for each process.
    nccl = device.type == "cuda" and dist.is_nccl_available() and count() == torch.accelerator.device_count()
    # One process may have hours more to encode than another.
    dist.init_process_group("nccl" if nccl else "gloo", timeout=datetime.timedelta(days=1))
    yield
    dist.destroy_process_group()


def wait_for_all():
    if count() > 1:
        dist.all_reduce(arrived := torch.ones(1, device=autoplace.local_device()))
        arrived.item()


def averaging_gradients(model):
    if count() == 1:
        return model
    # DistributedDataParallel refuses host weights beside device ones. Every process has loaded the frozen ones.
    frozen = [name for name, weight in model.named_parameters() if not weight.requires_grad]
    model._ddp_params_and_buffers_to_ignore = frozen
    return DistributedDataParallel(model, gradient_as_bucket_view=True)
