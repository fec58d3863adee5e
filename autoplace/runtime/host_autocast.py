"""Autocast and random state, across device types."""

from __future__ import annotations

import torch


def host_autocast() -> torch.autocast | None:
    """The context that lets code on the host follow the accelerator's autocast, if that is on."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or not torch.amp.is_autocast_available(accelerator.type):
        return None
    if not torch.is_autocast_enabled(accelerator.type):
        return None
    return torch.autocast("cpu", dtype=torch.get_autocast_dtype(accelerator.type))


def random_state(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device.type).get_rng_state(device)  # type: ignore[no-any-return]


def set_random_state(device: torch.device, state: torch.Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device.type).set_rng_state(state, device)
