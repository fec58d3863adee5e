"""The Hugging Face libraries' switch for gradient checkpointing."""

from torch import nn

_SWITCHES = ("enable_gradient_checkpointing", "activation_checkpointing_enable", "gradient_checkpointing_enable")


def switch_name(model: nn.Module) -> str | None:
    """The method that turns checkpointing on, if the model has one that works."""
    if not any(getattr(model, f"{mark}supports_gradient_checkpointing", False) for mark in ("", "_")):
        return None
    return next((name for name in _SWITCHES if hasattr(model, name)), None)


def is_on(model: nn.Module) -> bool:
    return any(vars(module).get("gradient_checkpointing") for module in model.modules())


def turn_on(model: nn.Module) -> None:
    if (name := switch_name(model)) and not is_on(model):
        getattr(model, name)()
