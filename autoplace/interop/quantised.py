"""Tensors that a quantised layer keeps beside its weight, where `Module.to` does not look."""

from __future__ import annotations

from torch import nn


def bring_scales(module: nn.Module) -> None:
    """After a move, bring bitsandbytes' 8-bit data and scales to the weight.

    It keeps them on the weight until the first call and on `module.state` afterwards, and every call points the weight
    at that data again.
    """
    if "state" not in vars(module) or not hasattr(weight := getattr(module, "weight", None), "SCB"):
        return
    assert weight is not None
    for holder in (weight, module.state):
        attributes = vars(holder)
        if attributes.get("CB") is not None:
            data = attributes["CB"]
            attributes["CB"] = weight.data if weight.dtype == data.dtype else data.to(weight.device)
        if attributes.get("SCB") is not None:
            attributes["SCB"] = attributes["SCB"].to(weight.device)
