"""Reading and checking a device map."""

import abc
import difflib
import itertools
import statistics
from collections.abc import Collection, Iterator, Mapping
from typing import TypeVar

import torch
from torch import nn

from autoplace.errors import PlacementError
from autoplace.hardware.devices import DeviceLike, existing_device
from autoplace.structure.components import ancestors, join
from autoplace.text.lists import abridge

DeviceMap = dict[str, torch.device]
Value = TypeVar("Value")

# peft, torch.compile and checkpoint wrappers put these into a weight's name after a map was written.
_WRAPPER_SEGMENTS = frozenset({"base_layer", "original_module", "_orig_mod", "_checkpoint_wrapped_module"})


class MapSource(abc.ABC):
    """Something that `attach` takes in place of a map: a plan."""

    @abc.abstractmethod
    def _map_for(self, components: Mapping[str, nn.Module]) -> Mapping[str, DeviceLike]:
        """The map for these very modules, each key starting with its component's name.

        Raises PlacementError if they are not what was planned for.
        """

    @abc.abstractmethod
    def _streamed_for(self, components: Mapping[str, nn.Module]) -> list[str]:
        """The names that the streamed modules have in these components."""

    @abc.abstractmethod
    def _regions_ahead(self) -> int | None:
        """If blocks alternate: how many regions a card has room to recompute before backward reaches them."""


def read_map(components: Mapping[str, nn.Module], given: object) -> dict[str, DeviceMap]:
    """Check a map, a device or a plan against the model, and give each component its own part."""
    if isinstance(given, MapSource):
        given = given._map_for(components)
    entries = given if isinstance(given, Mapping) else {"": given}
    device_map = {_read_key(key): _read_device(key, value) for key, value in entries.items()}
    _check_keys(components, device_map)
    device_map |= _check_parameters(components, device_map)
    return {name: _part_under(name, device_map) for name in components}


def named_weights(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Parameters and buffers, a tied one under each of its names."""
    yield from module.named_parameters(prefix, remove_duplicate=False)
    yield from module.named_buffers(prefix, remove_duplicate=False)


def destinations(module: nn.Module, device_map: DeviceMap) -> dict[str, torch.device]:
    """Where each weight belongs. One that the map does not cover, such as a later adapter, joins its neighbours."""
    neighbours: DeviceMap = {}
    for key, device in device_map.items():
        for prefix in ancestors(key):
            neighbours.setdefault(prefix, device)
    by_identity: dict[int, torch.device] = {}
    return {
        name: by_identity.setdefault(id(weight), lookup(device_map, name) or lookup(neighbours, name) or weight.device)
        for name, weight in named_weights(module)
    }


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_SEGMENTS)


def lookup(device_map: Mapping[str, Value], name: str) -> Value | None:
    """The value at the longest key that covers `name`, with or without the segments that wrappers add."""
    for prefix in ancestors(name):
        if prefix in device_map:
            return device_map[prefix]
        if (unwrapped := _unwrapped(prefix)) in device_map:
            return device_map[unwrapped]
    return None


def _part_under(component: str, device_map: DeviceMap) -> DeviceMap:
    if not component:
        return device_map
    part = {"": device_map[""]} if "" in device_map else {}
    for key, device in device_map.items():
        first, _, rest = key.partition(".")
        if first == component:
            part[rest] = device
    return part


def _read_key(key: object) -> str:
    if not isinstance(key, str):
        raise PlacementError(
            f"The device map has the key {key!r}. Keys are module names and values are devices, "
            "as in {'encoder': 0, 'head': 1}. To start from memory budgets, use autoplace.plan."
        )
    return key


def _read_device(key: str, value: object) -> torch.device:
    if isinstance(value, str) and value.strip().lower() == "disk":
        raise PlacementError(
            f"The device map sends {key!r} to 'disk', but autoplace does not offload. "
            "Use accelerate.dispatch_model for that, then call attach without a map."
        )
    if isinstance(value, str) and value in ("auto", "balanced", "balanced_low_0", "sequential"):
        raise PlacementError(
            f"{value!r} is not a device. To have the map chosen, pass autoplace.plan(model) or 'auto' alone."
        )
    try:
        return existing_device(value)
    except PlacementError as error:
        raise PlacementError(f"Device map entry {key!r}: {error}" if key else str(error)) from None


def _check_keys(components: Mapping[str, nn.Module], device_map: DeviceMap) -> None:
    known = {""}
    for component, module in components.items():
        known.update(name for name, _ in module.named_modules(prefix=component, remove_duplicate=False))
        known.update(name for name, _ in named_weights(module, component))
    known |= {_unwrapped(name) for name in known}
    if not (unknown := [key for key in device_map if key not in known]):
        return
    faults = [
        f"The device map names {key!r}, but the model has no such module or weight. {no_such_name(key, known)}"
        for key in unknown
    ]
    meant = {key: key if key in known else _nearest(key, known) for key in device_map}
    meant |= {key: moved for key in unknown if (moved := _beside_its_siblings(key, meant, known)) is not None}
    corrected = {name: device_map[key] for key, name in meant.items() if name is not None}
    names = [join(component, name) for component, x in components.items() for name, _ in x.named_parameters()]
    if uncovered := [name for name in names if lookup(corrected, name) is None]:
        faults.append(f"It gives no device to {abridge(uncovered)}.")
    if len(corrected) < len(device_map):  # two keys have come to one name, or one to none
        raise PlacementError("\n".join(faults))
    corrected = {"": next(iter(device_map.values())), **corrected} if uncovered else corrected
    written = {key: "cpu" if device.index is None else device.index for key, device in corrected.items()}
    raise PlacementError("\n".join([*faults, f"Corrected, the map would be: {written}"]))


def _nearest(key: str, known: Collection[str]) -> str | None:
    """A name keeps its numbers, or one layer would be taken for another."""
    parts, numbers = key.split("."), _numbers(key)
    alike = sorted((name for name in known if _numbers(name) == numbers), key=lambda name: (len(name), name))
    longer = (name for name in alike if name.endswith(f".{key}"))
    rearranged = (name for name in alike if sorted(name.split(".")) == sorted(parts))
    same_end = [name for name in alike if name.split(".")[-1] == parts[-1]]
    close = difflib.get_close_matches(
        key, same_end if len(same_end) == 1 else alike, n=1, cutoff=0.5 * (len(same_end) != 1)
    )
    return next(itertools.chain(longer, rearranged, close), None)


def _beside_its_siblings(key: str, meant: Mapping[str, str | None], known: Collection[str]) -> str | None:
    """The name that it has if it has moved with most of the other keys under its parent."""
    parent, _, last = key.rpartition(".")
    rests = {other: other.removeprefix(parent) for other in meant if other != key and other.startswith(f"{parent}.")}
    parents = [
        name.removesuffix(rest) for other, rest in rests.items() if (name := meant[other]) and name.endswith(rest)
    ]
    moved = f"{statistics.mode(parents)}.{last}" if parents else None
    return moved if moved in known else None


def _numbers(name: str) -> list[str]:
    return [part for part in name.split(".") if part.isdecimal()]


def no_such_name(key: str, known: Collection[str]) -> str:
    nearest = _nearest(key, known) or next(iter(difflib.get_close_matches(key, sorted(known), n=1, cutoff=0.5)), None)
    return "Use the names from model.named_modules()." if nearest is None else f"Did you mean {nearest!r}?"


def _check_parameters(components: Mapping[str, nn.Module], device_map: DeviceMap) -> DeviceMap:
    """Returns entries for the names that are covered only through a tie."""
    names_of: dict[int, list[str]] = {}
    for component, module in components.items():
        for name, parameter in module.named_parameters(remove_duplicate=False):
            names_of.setdefault(id(parameter), []).append(join(component, name))
    uncovered: list[str] = []
    through_ties: DeviceMap = {}
    for names in names_of.values():
        sent = {name: device for name in names if (device := lookup(device_map, name))}
        if not sent:
            uncovered.append(names[0])
        elif len(set(sent.values())) > 1:
            listing = " and ".join(f"{name} to {device}" for name, device in sent.items())
            raise PlacementError(f"The device map sends tied weights apart: {listing}. Give them one device.")
        else:
            through_ties |= {name: next(iter(sent.values())) for name in names if name not in sent}
    if uncovered:
        raise PlacementError(
            f"The device map gives no device to {abridge(uncovered)}. "
            "Add them or a module that holds them, or add the key '' for everything else."
        )
    return through_ties


def shortest_map(places: Mapping[str, Value], keep_components: bool) -> dict[str, Value]:
    """The same placement with the fewest keys that do not overlap."""
    below: dict[str, set[Value]] = {}
    for path, place in places.items():
        for key in ancestors(path):
            below.setdefault(key, set()).add(place)

    def highest(path: str) -> str:
        return [key for key in ancestors(path) if len(below[key]) == 1 and (key or not keep_components)][-1]

    return {highest(path): place for path, place in places.items()}
