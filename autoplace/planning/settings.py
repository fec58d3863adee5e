"""What a plan assumes about the run."""

import math
import numbers
from collections.abc import Mapping
from typing import NamedTuple

import torch

from autoplace.errors import PlacementError
from autoplace.transfer.speeds import Speeds, read_speeds


class Optimizer(NamedTuple):
    """What it keeps and what a step needs besides, each in copies of the trainable weights.

    On accelerators, torch's optimizers work on all weights at once, so a temporary is as large as the weights.
    """

    label: str
    state: int
    temporary: int


OPTIMIZERS = {
    "adamw": Optimizer("AdamW", 2, 1),
    "adam": Optimizer("Adam", 2, 1),
    "adamw_fused": Optimizer("fused AdamW", 2, 0),
    "adam_fused": Optimizer("fused Adam", 2, 0),
    "amsgrad": Optimizer("AMSGrad", 3, 1),
    "amsgrad_fused": Optimizer("fused AMSGrad", 3, 0),
    "adamw8bit": Optimizer("8-bit AdamW", 2, 0),
    "adam8bit": Optimizer("8-bit Adam", 2, 0),
    "adadelta": Optimizer("Adadelta", 2, 2),
    "adagrad": Optimizer("Adagrad", 1, 2),
    "rmsprop": Optimizer("RMSprop", 1, 1),
    "sgd_momentum": Optimizer("SGD with momentum", 1, 0),
    "sgd": Optimizer("SGD", 0, 0),
}
DISK_SPEED = 2e9  # bytes a second, assumed: a modest NVMe drive
FOUR_BITS = ("nf4", "fp4", "int4")
_PACKED_TYPES = {"float4_e2m1fn_x2": "fp4", "int4": "int4", "uint4": "int4", "quint4x2": "int4"}


class Settings(NamedTuple):
    train: bool
    lora_rank: int | None
    optimizer: str | float
    assume_dtype: torch.dtype | str | None  # text is one of `FOUR_BITS`
    stream: bool = False
    speeds: Speeds | None = None
    checkpointing: bool = False  # turn it on, whatever the model says
    accumulation: bool = False
    ddp: bool = False
    disk: float = DISK_SPEED
    alternate: bool = True

    def describe(self) -> str:
        parts = ["training" if self.train else "inference"]
        if self.lora_rank:
            parts.append(f"LoRA rank {self.lora_rank}")
        if self.train:
            named = isinstance(self.optimizer, str)
            parts.append(OPTIMIZERS[str(self.optimizer)].label if named else f"{self.optimizer:g} optimizer bytes each")
        if self.assume_dtype is not None:
            parts.append(f"frozen weights in {str(self.assume_dtype).removeprefix('torch.')}")
        parts += ["gradient accumulation"] * self.accumulation + ["DistributedDataParallel"] * self.ddp
        return ", ".join(parts)

    @property
    def assumed_bits(self) -> int | None:
        dtype = self.assume_dtype
        return 8 * dtype.itemsize if isinstance(dtype, torch.dtype) else 4 if dtype else None

    def optimizer_bytes(self, count: int, itemsize: int) -> tuple[int, int]:
        """The optimizer's state for one parameter tensor, and what it needs besides during a step."""
        if not isinstance(self.optimizer, str):
            return math.ceil(count * self.optimizer), 0
        if self.optimizer.endswith("8bit"):
            # bitsandbytes keeps a scale for every 256 values, and leaves small tensors in 32 bits.
            return (8 * count if count < 4096 else 2 * (count + 4 * math.ceil(count / 256))), 0
        _, state, temporary = OPTIMIZERS[self.optimizer]
        return state * count * itemsize, temporary * count * itemsize


def checked_settings(
    train: object,
    lora_rank: object,
    optimizer: object,
    assume_dtype: object,
    stream: object = False,
    speeds: object = None,
    accumulation: object = False,
    ddp: object = False,
    alternate: object = True,
) -> Settings:
    if not isinstance(alternate, bool):
        raise PlacementError(f"alternate={alternate!r} is not True or False. The plan chooses the turns' length.")
    if not isinstance(stream, bool):
        raise PlacementError(f"stream={stream!r} is not True or False. To name the modules, give them to attach.")
    if not isinstance(train, bool):
        raise PlacementError(f"train={train!r} is not True or False. Freeze what should not be trained instead.")
    if lora_rank is not None and not (_is_number(lora_rank) and isinstance(lora_rank, int) and 0 < lora_rank < 2**20):
        raise PlacementError(f"lora_rank={lora_rank!r} is not a rank. Give a positive whole number such as 16.")
    for name, value in (("accumulation", accumulation), ("ddp", ddp)):
        if not isinstance(value, bool):
            raise PlacementError(f"{name}={value!r} is not True or False. How many there are makes no difference.")
        if value and not train:
            raise PlacementError(f"{name}=True is for training. Add train=True, or leave it out.")
    disk, others = _split_speeds(speeds)
    settings = Settings(train, lora_rank, _optimizer(optimizer), _stored_type(assume_dtype), stream, others)
    return settings._replace(accumulation=bool(accumulation), ddp=bool(ddp), disk=disk, alternate=alternate)


def _split_speeds(given: object) -> tuple[float, Speeds | None]:
    """The disk's speed, which may be given alone, and the other two."""
    if not isinstance(given, Mapping) or "disk" not in given:
        return DISK_SPEED, read_speeds(given)
    if not (_is_number(given["disk"]) and 1 <= given["disk"] < 2**62):
        raise PlacementError(f"speeds={given!r} is not understood. Give the disk's bytes a second, as in 'disk': 2e9.")
    return float(given["disk"]), read_speeds({name: x for name, x in given.items() if name != "disk"} or None)


def _stored_type(given: object) -> torch.dtype | str | None:
    name = str(given).lower().removeprefix("torch.")
    if name in (*FOUR_BITS, *_PACKED_TYPES):
        return _PACKED_TYPES.get(name, name)
    if given is None or (isinstance(given, torch.dtype) and (given.is_floating_point or name in ("int8", "uint8"))):
        return given
    raise PlacementError(
        f"assume_dtype={given!r} is not a type for weights. "
        "Give one such as torch.bfloat16, torch.float8_e4m3fn, torch.int8, 'nf4' or 'int4'."
    )


def _optimizer(given: object) -> str | float:
    names = {name.replace("_", ""): name for name in OPTIMIZERS}
    if isinstance(given, str) and (name := given.lower().replace("_", "").replace("-", "")) in names:
        return names[name]
    if _is_number(given) and isinstance(given, numbers.Real) and 0 <= float(given) <= 1024:
        return float(given)
    raise PlacementError(
        f"optimizer={given!r} is not known. Give one of {', '.join(OPTIMIZERS)}, "
        "or the bytes of state for each trainable parameter."
    )


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
