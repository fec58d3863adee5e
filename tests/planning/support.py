"""Small models and readings of a plan that the planner's tests share."""

import json

import torch
from torch import nn

from autoplace.device_map import lookup
from autoplace.planning.result.schema import to_json

ROOMY = {0: "1GiB", 1: "1GiB"}


class Slab(nn.Module):
    """Takes exactly `nbytes`."""

    def __init__(self, nbytes):
        super().__init__()
        self.register_buffer("data", torch.empty(nbytes, dtype=torch.uint8, device="meta"))


def slabs(*sizes):
    return nn.Sequential(*map(Slab, sizes))


def mlp(layers=4, width=32):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))


def labelled_tokens(batch=2, length=16):
    ids = torch.randint(64, (batch, length))
    return {"input_ids": ids, "labels": ids}


def document(plan):
    return json.loads(to_json(plan._map, plan._details))


def total(plan, kind):
    return sum(device[kind] for device in document(plan)["devices"])


def blocks(plan):
    return [block["path"] for block in document(plan)["blocks"]]


def place(plan, path):
    return lookup(plan.device_map, path)


def nbytes(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
