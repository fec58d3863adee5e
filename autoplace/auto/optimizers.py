"""The optimizers that train a model. A script never shows them to us."""

import gc

import torch
from torch.optim import Optimizer


def holding(weights: list[torch.Tensor]) -> list[Optimizer]:
    """It searches all objects, so it is for planning only."""
    ids = set(map(id, weights))
    found: list[Optimizer] = [each for each in gc.get_objects() if issubclass(type(each), Optimizer)]
    groups = [(each, vars(each).get("param_groups", ())) for each in found]  # a wrapper has none of its own
    return [each for each, own in groups if any(id(weight) in ids for group in own for weight in group["params"])]


def state_tensors(optimizer: Optimizer, weights: list[torch.Tensor]) -> list[torch.Tensor]:
    states = [state for weight in weights if isinstance(state := optimizer.state.get(weight), dict)]
    return [value for state in states for value in state.values() if isinstance(value, torch.Tensor)]


def as_planned(optimizer: Optimizer, weights: list[torch.Tensor]) -> str | float:
    """What to give `plan`. An unknown optimizer is taken for AdamW, until it has state to measure."""
    if isinstance(optimizer, torch.optim.SGD):
        has_momentum = any(group.get("momentum") for group in optimizer.param_groups)
        return max(x.element_size() for x in weights if x.requires_grad or x is weights[0]) if has_momentum else "sgd"
    if "8bit" in type(optimizer).__name__.lower():
        return "adamw8bit"
    stepped = [weight for weight in weights if optimizer.state.get(weight)]
    if stepped and not isinstance(optimizer, torch.optim.Adam):
        return min(sum(x.nbytes for x in state_tensors(optimizer, stepped)) / sum(x.numel() for x in stepped), 1024)
    return "adamw"
