"""The size of an example, and what the makers of examples share."""

from typing import Any, NamedTuple

import torch


class Sizes(NamedTuple):
    batch: int
    tokens: int
    width: int
    height: int


def blank(model: Any, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=model.dtype, device="meta")


def field(config: object, *names: str) -> Any:
    """The first of these that the config sets."""
    return next(filter(None, (getattr(config, name, None) for name in names)), None)
