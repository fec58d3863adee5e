"""The plain data in a plan."""

from typing import NamedTuple, TypeAlias

import torch

Place: TypeAlias = int | str  # an accelerator's index or "cpu"; in a bare map also "disk"
KINDS = ("weights", "gradients", "optimizer", "activations")


class PlannedUnit(NamedTuple):
    path: str
    parameters: int  # without adapters, and with tied weights in every block that holds them
    nbytes: int
    is_callable: bool


class DeviceLoad(NamedTuple):
    device: torch.device
    budget: int | None  # None for a CPU without a limit
    reserve: int
    weights: int
    adapters: int  # part of `weights`
    gradients: int
    optimizer: int
    activations: int

    @property
    def peak(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations

    @property
    def free(self) -> int | None:
        return None if self.budget is None else self.budget - self.peak


class CpuEstimate(NamedTuple):
    """One call, with its backward if the component is trained."""

    flops: int
    seconds: float


class Mapped(NamedTuple):
    """The streamed weights that stay in their files. They are not part of the host's load."""

    nbytes: int
    room: int | None  # the RAM that is left to cache them in; None if the host's size is not known
    read_bytes: int  # from disk, in one step
    disk_speed: float  # bytes a second

    @property
    def outgrows_ram(self) -> bool:
        return self.room is not None and self.nbytes > self.room


class Streaming(NamedTuple):
    modules: dict[str, Place]  # where each computes
    host_bytes: int  # with the mapped ones
    uploaded_bytes: int  # in one step
    slowdown: float | None
    basis: str  # of the slowdown
    mapped: Mapped | None = None


class OneCut(NamedTuple):
    """The layout that alternating blocks have replaced."""

    seconds: float
    cuts: list[str]  # the module with which each later card would begin


class StepTime(NamedTuple):
    """Of checkpointed training on several cards."""

    seconds: float
    basis: str
    ahead: int  # how many regions a card has room to recompute before backward reaches them
    one_cut: OneCut | None  # None if the plan is that layout


class Details(NamedTuple):
    """What a plan knows beyond its map."""

    components: dict[str, str]  # the class of each
    purpose: str
    trainable: int
    trained_on_cpu: list[str]  # components
    blocks: list[PlannedUnit]  # in execution order
    loads: list[DeviceLoad]
    cpu_estimates: dict[str, CpuEstimate]  # by component
    notes: list[str]
    streaming: Streaming | None = None
    step_time: StepTime | None = None


def place_of(device: torch.device) -> Place:
    return "cpu" if device.type == "cpu" else device.index or 0
