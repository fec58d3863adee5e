"""The plan file's format. Every version that was ever written must stay readable."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any

import torch

from autoplace.errors import PlacementError
from autoplace.hardware.devices import CPU, parse_device
from autoplace.planning.result.details import (
    CpuEstimate,
    Details,
    DeviceLoad,
    Mapped,
    OneCut,
    Place,
    PlannedUnit,
    StepTime,
    Streaming,
    place_of,
)
from autoplace.structure.components import relative
from autoplace.structure.device_map import lookup
from autoplace.text.lists import listed

FORMAT, VERSION = "autoplace-plan", 2
_AMOUNTS = ("reserve", "weights", "adapters", "gradients", "optimizer", "activations")


def to_json(device_map: Mapping[str, Place], details: Details | None) -> str:
    document: dict[str, Any] = {"format": FORMAT, "version": 1, "device_map": dict(device_map)}
    if details is not None:
        document |= {
            "components": details.components,
            "purpose": details.purpose,
            "trainable": details.trainable,
            "trained_on_cpu": details.trained_on_cpu,
            "devices": [{**x._asdict(), "device": place_of(x.device), "peak": x.peak} for x in details.loads],
            "cpu_estimates": {name: x._asdict() for name, x in details.cpu_estimates.items()},
            "notes": details.notes,
            "blocks": [
                {"path": x.path, "parameters": x.parameters, "weights": x.nbytes, "callable": x.is_callable}
                for x in details.blocks
            ],
        }
        if details.step_time:  # an older release ignores it, and then gives the same results more slowly
            one_cut = details.step_time.one_cut
            document["step_time"] = details.step_time._asdict() | {"one_cut": one_cut._asdict() if one_cut else None}
        if details.streaming:  # an older release must refuse it, and not keep those blocks on the device
            mapped = details.streaming.mapped
            streaming = details.streaming._asdict() | {"mapped": mapped._asdict() if mapped else None}
            document |= {"version": 2, "streaming": streaming}
    return json.dumps(document, indent=2) + "\n"


def from_document(document: object) -> tuple[dict[str, Place], Details | None]:
    if not isinstance(document, dict) or not document:
        found = "nothing" if not document else reprlib.repr(document)
        raise PlacementError(f"it holds {found}, not a plan or a device map. Write pairs such as `layers.0: 1`.")
    # A module may be called "format" or "device_map", but its device is never a dict.
    if document.get("format") != FORMAT and not isinstance(document.get("device_map"), dict):
        return _device_map(document), None
    if set(document) == {"device_map"}:
        return _device_map(document["device_map"]), None
    _check_version(document)
    device_map = _device_map(_field(document, "device_map", dict))
    if "blocks" not in document and "devices" not in document:
        return device_map, None
    details = _details(document)
    planned = {place_of(load.device) for load in details.loads}
    for block in details.blocks:
        if lookup(device_map, block.path) not in planned:
            raise PlacementError(
                f"its device_map does not put {block.path!r} on one of its devices. Make the plan again, or "
                "keep an edited map in a file of its own."
            )
    if details.streaming and not set(details.streaming.modules) <= {block.path for block in details.blocks}:
        raise _damaged("streaming")
    for path, place in details.streaming.modules.items() if details.streaming else ():
        mapped = {lookup(device_map, path), *(x for key, x in device_map.items() if relative(key, path) is not None)}
        if mapped != {place} or not isinstance(place, int):
            raise PlacementError(
                f"it streams {path!r} to {place!r}, and its map puts that on {listed(sorted(map(repr, mapped)))}. "
                "Both must name one accelerator. Make the plan again, with fixed= for the devices that you want."
            )
    return device_map, details


def _check_version(document: dict[str, Any]) -> None:
    if document.get("format") != FORMAT:
        raise PlacementError(f"it has other fields beside device_map, but no format {FORMAT!r}. Keep only the map.")
    version = _field(document, "version", int)
    if version > VERSION:
        raise PlacementError(
            f"it has format version {version}, newer than the version {VERSION} that this autoplace reads. "
            "Upgrade autoplace, or make the plan again."
        )
    if version < 1:
        raise _damaged("version")


def _device_map(entries: dict[str, Any]) -> dict[str, Place]:
    if not entries:
        raise PlacementError("its device map is empty. Write pairs such as `layers.0: 1`.")
    device_map: dict[str, Place] = {}
    for key, value in entries.items():
        if key.strip() in device_map:
            raise PlacementError(f"the key {key.strip()!r} is a duplicate. Keep one of its entries.")
        device_map[key.strip()] = _place(key, value)
    return device_map


def _place(key: str, value: object) -> Place:
    if isinstance(value, dict):
        raise PlacementError(f"{key!r} holds more keys, not a device. Write whole dotted names, such as '{key}.0'.")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, str) and value.strip().lower() == "disk":
        return "disk"
    try:
        if isinstance(value, (int, str)) and len(str(value)) < 100 and (device := parse_device(value)).type != "meta":
            return place_of(device)
    except PlacementError:
        pass
    raise PlacementError(
        f"{key!r} has {reprlib.repr(value)}, which is not a device. Write an index such as 0, 'cuda:0' or 'cpu'."
    )


def _details(document: dict[str, Any]) -> Details:
    components, estimates = _field(document, "components", dict), _field(document, "cpu_estimates", dict)
    details = Details(
        components={name: _field(components, name, str) for name in components},
        purpose=_field(document, "purpose", str),
        trainable=_field(document, "trainable", int),
        trained_on_cpu=_items(document, "trained_on_cpu", str),
        blocks=list(map(_block, _items(document, "blocks", dict))),
        loads=list(map(_load, _items(document, "devices", dict))),
        cpu_estimates={name: _estimate(_field(estimates, name, dict)) for name in estimates},
        notes=_items(document, "notes", str),
        streaming=_streaming(_field(document, "streaming", dict)) if _field(document, "version", int) > 1 else None,
        step_time=_step_time(_field(document, "step_time", dict)) if "step_time" in document else None,
    )
    for name, value in (("components", details.components), ("blocks", details.blocks), ("devices", details.loads)):
        if not value:
            raise _damaged(name)
    return details


def _streaming(entry: dict[str, Any]) -> Streaming:
    amounts = _field(entry, "host_bytes", int), _field(entry, "uploaded_bytes", int)
    slowdown = None if entry.get("slowdown", 0) in (None, "null") else _field(entry, "slowdown", float)
    mapped = None if entry.get("mapped") in (None, "null") else _mapped(_field(entry, "mapped", dict))
    if not _field(entry, "modules", dict):
        raise PlacementError("it streams no modules. To keep all weights on their devices, make the plan again.")
    modules = _device_map(entry["modules"])
    return Streaming(modules, *amounts, slowdown, _field(entry, "basis", str), mapped)


def _step_time(entry: dict[str, Any]) -> StepTime:
    one_cut = None
    if entry.get("one_cut") not in (None, "null"):
        inner = _field(entry, "one_cut", dict)
        one_cut = OneCut(_field(inner, "seconds", float), _items(inner, "cuts", str))
    if not _field(entry, "ahead", int):
        raise _damaged("ahead")
    return StepTime(_field(entry, "seconds", float), _field(entry, "basis", str), _field(entry, "ahead", int), one_cut)


def _mapped(entry: dict[str, Any]) -> Mapped:
    room = None if entry.get("room", 0) in (None, "null") else _field(entry, "room", int)
    disk_speed = _field(entry, "disk_speed", float)
    if not disk_speed:
        raise _damaged("disk_speed")
    return Mapped(_field(entry, "nbytes", int), room, _field(entry, "read_bytes", int), disk_speed)


def _estimate(entry: dict[str, Any]) -> CpuEstimate:
    return CpuEstimate(_field(entry, "flops", int), _field(entry, "seconds", float))


def _block(entry: dict[str, Any]) -> PlannedUnit:
    counts = _field(entry, "parameters", int), _field(entry, "weights", int)
    return PlannedUnit(_field(entry, "path", str), *counts, _field(entry, "callable", bool))


def _load(entry: dict[str, Any]) -> DeviceLoad:
    place = _place("device", entry.get("device"))
    device: torch.device = CPU if place == "cpu" else parse_device(place)
    budget = None if entry.get("budget", 0) in (None, "null") else _field(entry, "budget", int)
    return DeviceLoad(device, budget, **{name: _field(entry, name, int) for name in _AMOUNTS})


def _field(entry: dict[str, Any], name: str, kind: type) -> Any:
    value = entry.get(name)
    if isinstance(value, str) and kind in (int, float, bool) and len(value) < 30:  # as YAML is read
        try:
            value = json.loads(value)
        except ValueError:
            raise _damaged(name) from None
    if kind is float and type(value) is int and value < 2**63:
        value = float(value)
    if type(value) is not kind or (isinstance(value, (int, float)) and not 0 <= value < 2**63):
        raise _damaged(name)
    return value


def _items(entry: dict[str, Any], name: str, kind: type) -> list[Any]:
    items: list[Any] = _field(entry, name, list)
    if not all(isinstance(item, kind) for item in items):
        raise _damaged(name)
    return items


def _damaged(name: str) -> PlacementError:
    return PlacementError(f"the plan's field {name!r} is missing or damaged. Make the plan again.")
