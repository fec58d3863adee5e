"""The settings of one attached model."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch

from autoplace import stored
from autoplace._torch import proofs
from autoplace.errors import PlacementError
from autoplace.hardware.devices import existing_device
from autoplace.structure.device_map import DeviceMap


@dataclasses.dataclass(eq=False)
class Options:
    outputs: str | torch.device
    skip_keys: frozenset[str]
    repair: str
    hooks: str
    pin: float = 0.4
    everywhere: bool = False
    ahead: int = 1  # how many checkpointed regions a card may recompute before backward reaches them
    alternates: bool = False  # a plan has its blocks take turns, so tensors go back and forth on purpose
    device_map: DeviceMap | None = None
    warned: set[str] = dataclasses.field(default_factory=set)

    def __reduce__(self) -> tuple[Any, ...]:
        return stored.as_call("options", vars(self))

    def require_support(self) -> None:
        proofs.ATTACHING.require()
        if self.repair != "never":
            proofs.REPAIR.require()

    def first_time(self, topic: str) -> bool:
        new = topic not in self.warned
        self.warned.add(topic)
        return new


@stored.builds("options")
def _restore_options(values: dict[str, Any]) -> Options:
    """An option that this release lacks is dropped, and one that the file lacks gets its default."""
    known = {field.name for field in dataclasses.fields(Options)}
    return Options(**{name: value for name, value in values.items() if name in known})


def read_options(outputs: object, skip_keys: object, repair: object, hooks: object, pin: object) -> Options:
    if isinstance(pin, bool) or not isinstance(pin, (int, float)) or not 0 <= pin <= 1:
        raise PlacementError(f"pin={pin!r} is not a share of RAM. Give a number from 0 to 1, such as 0.4.")
    repair = _read_choice("repair", repair, ("auto", "always", "never", "everywhere"))
    return Options(
        outputs=_read_outputs(outputs),
        skip_keys=frozenset(read_names("skip_keys", skip_keys)),
        repair="auto" if repair == "everywhere" else repair,
        hooks=_read_choice("hooks", hooks, ("all", "boundaries")),
        pin=pin,
        everywhere=repair == "everywhere",
    )


def read_names(option: str, value: object) -> list[str]:
    names: list[Any] = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(name, str) for name in names):
        raise PlacementError(f"{option}={value!r} is not a list of names. Give strings, as in {option}=['name'].")
    return names


def _read_choice(option: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise PlacementError(f"{option}={value!r} is unknown. Choose one of: {', '.join(map(repr, choices))}.")
    return value


def _read_outputs(value: object) -> str | torch.device:
    if isinstance(value, str) and value in ("caller", "stay"):
        return value
    try:
        return existing_device(value)
    except PlacementError as error:
        raise PlacementError(f"outputs={value!r} is not 'caller', 'stay' or a usable device. {error}") from None
