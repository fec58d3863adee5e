"""Where to cut a model, from the sizes of its weights alone. The model is never run to find out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from autoplace.interop.quantised import stored_bytes
from autoplace.planning.solve.partition import Floats, partition
from autoplace.planning.units import find_units, tie_groups
from autoplace.runtime import adapters
from autoplace.structure.device_map import DeviceMap

WITH_GRADIENT, WITH_STATE = 2, 4  # a trained weight's bytes, in multiples of its own; the state is AdamW's
_WHOLE = 0.7  # a model moves in one piece to a card of which it takes at most this share
_LEAST_ROOM = 0.05  # of the largest room, for a card that other models fill already


def need_of(weights: Iterable[Tensor], trained: int) -> int:
    """The bytes of some weights, with each trained one counted `trained` times."""
    return sum(stored_bytes(x) * (trained if x.requires_grad else 1) for x in {id(x): x for x in weights}.values())


def choose(model: nn.Module, rooms: Mapping[torch.device, int], trained: int, may_move_whole: bool) -> DeviceMap:
    """A map that fills `rooms` evenly, in their order. Tied weights stay together."""
    units, devices = find_units({"": model}, None), list(rooms)
    beside: dict[int, list[Tensor]] = {}
    for adapter in adapters.find(model):
        beside.setdefault(id(adapter.layer), []).extend(adapters.tensors([adapter]))
    leaders = tie_groups(units)
    weights: list[list[Tensor]] = [[] for _ in units]
    for unit, leader in zip(units, leaders, strict=True):
        layers = [] if unit.module is None else unit.module.modules()
        weights[leader] += [*unit.tensors, *(x for layer in layers for x in beside.get(id(layer), ()))]
    ends = np.cumsum([0, *(need_of(each, trained) for each in weights)], dtype=np.float64)

    emptiest = max(devices[1:], key=rooms.__getitem__)
    if may_move_whole and ends[-1] <= _WHOLE * rooms[emptiest]:
        return {"": emptiest}

    def costs(device: int, start: int) -> tuple[Floats, Floats]:
        return ends[start:] - ends[start], np.zeros(len(ends) - start)

    least = int(_LEAST_ROOM * max(*rooms.values(), 1))
    bounds = partition(len(units), [max(room, least) for room in rooms.values()], costs)
    places = [
        device for device, start, end in zip(devices, bounds, bounds[1:], strict=False) for _ in range(start, end)
    ]
    return {unit.path: places[leader] for unit, leader in zip(units, leaders, strict=True)}
