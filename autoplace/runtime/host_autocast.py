"""Autocast for code that runs on the host beside an accelerator."""

import torch


def host_autocast() -> torch.autocast | None:
    """The context that lets code on the host follow the accelerator's autocast, if that is on."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or not torch.amp.is_autocast_available(accelerator.type):
        return None
    if not torch.is_autocast_enabled(accelerator.type):
        return None
    return torch.autocast("cpu", dtype=torch.get_autocast_dtype(accelerator.type))
