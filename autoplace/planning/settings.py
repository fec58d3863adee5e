"""What a plan assumes about the run."""

import math
import numbers
from collections.abc import Mapping
from typing import NamedTuple

import torch

from autoplace.errors import PlacementError

OPTIMIZERS = {"adamw": "AdamW", "adam": "Adam", "adamw8bit": "8-bit AdamW", "adam8bit": "8-bit Adam", "sgd": "SGD"}


class Speeds(NamedTuple):
    link: float  # bytes a second from the host
    flops: float


class Settings(NamedTuple):
    train: bool
    lora_rank: int | None
    optimizer: str | float
    assume_dtype: torch.dtype | None
    stream: bool = False
    speeds: Speeds | None = None
    checkpointing: bool = False  # turn it on, whatever the model says

    def describe(self) -> str:
        parts = ["training" if self.train else "inference"]
        if self.lora_rank:
            parts.append(f"LoRA rank {self.lora_rank}")
        if self.train:
            named = isinstance(self.optimizer, str)
            parts.append(OPTIMIZERS[str(self.optimizer)] if named else f"{self.optimizer:g} optimizer bytes each")
        if self.assume_dtype is not None:
            parts.append(f"frozen weights in {str(self.assume_dtype).removeprefix('torch.')}")
        return ", ".join(parts)

    def optimizer_bytes(self, count: int, itemsize: int) -> tuple[int, int]:
        """The optimizer's state for one parameter tensor, and what it needs besides during a step."""
        if not isinstance(self.optimizer, str):
            return math.ceil(count * self.optimizer), 0
        if self.optimizer == "sgd":
            return 0, 0
        if self.optimizer.endswith("8bit"):
            # bitsandbytes keeps a scale for every 256 values, and leaves small tensors in 32 bits.
            return (8 * count if count < 4096 else 2 * (count + 4 * math.ceil(count / 256))), 0
        # On accelerators, torch's Adam takes the square roots of all second moments at once.
        return 2 * count * itemsize, count * itemsize


def checked_settings(
    train: object,
    lora_rank: object,
    optimizer: object,
    assume_dtype: object,
    stream: object = False,
    speeds: object = None,
) -> Settings:
    if not isinstance(stream, bool):
        raise PlacementError(f"stream={stream!r} is not True or False. To name the modules, give them to attach.")
    if not isinstance(train, bool):
        raise PlacementError(f"train={train!r} is not True or False. Freeze what should not be trained instead.")
    if lora_rank is not None and not (_is_number(lora_rank) and isinstance(lora_rank, int) and 0 < lora_rank < 2**20):
        raise PlacementError(f"lora_rank={lora_rank!r} is not a rank. Give a positive whole number such as 16.")
    if assume_dtype is not None and not (
        isinstance(assume_dtype, torch.dtype)
        and (assume_dtype.is_floating_point or assume_dtype in (torch.int8, torch.uint8))
    ):
        raise PlacementError(
            f"assume_dtype={assume_dtype!r} is not a type for weights. "
            "Give one such as torch.bfloat16, torch.float8_e4m3fn or torch.int8."
        )
    return Settings(train, lora_rank, _optimizer(optimizer), assume_dtype, stream, _speeds(speeds))


def _speeds(given: object) -> Speeds | None:
    if given is None:
        return None
    is_whole = isinstance(given, Mapping) and set(given) == set(Speeds._fields)
    if isinstance(given, Mapping) and is_whole and all(_is_number(x) and 0 < x < math.inf for x in given.values()):
        return Speeds(**given)
    raise PlacementError(
        f"speeds={given!r} is not understood. Give the bytes and the FLOPs of a second, "
        "as in {'link': 24e9, 'flops': 150e12}."
    )


def _optimizer(given: object) -> str | float:
    if isinstance(given, str) and (name := given.lower().replace("_", "").replace("-", "")) in OPTIMIZERS:
        return name
    if _is_number(given) and isinstance(given, numbers.Real) and 0 <= float(given) <= 1024:
        return float(given)
    raise PlacementError(
        f"optimizer={given!r} is not known. Give one of {', '.join(OPTIMIZERS)}, "
        "or the bytes of state for each trainable parameter."
    )


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
