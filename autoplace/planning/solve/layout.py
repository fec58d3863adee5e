"""Which device each unit goes to, and what each device then holds."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch

from autoplace.hardware.devices import CPU
from autoplace.planning.budgets import Budget
from autoplace.planning.result.details import DeviceLoad
from autoplace.planning.solve.demand import Demand
from autoplace.planning.solve.partition import Floats, narrow_down, partition

_MOST_CPU_CANDIDATES = 8  # every subset of them is tried
_MOST_SEARCHES = 3
_MOST_EXACT = 200  # units. With an example, trying every cut takes time that grows with their cube.


class Layout(NamedTuple):
    devices: list[torch.device]  # for each unit
    loads: list[DeviceLoad]
    streamed: tuple[int, ...] = ()  # units
    ahead: int = 1  # how many checkpointed regions a card may recompute before backward reaches them

    @property
    def fits(self) -> bool:
        return all(load.budget is None or load.peak <= load.budget for load in self.loads)

    @property
    def fullest(self) -> float:
        """The largest share of an accelerator's budget."""
        return max((load.peak / max(load.budget or 0, 0.5) for load in self.loads if load.device != CPU), default=0)

    @property
    def fits_accelerators(self) -> bool:
        return self.fullest <= 1


def lay_out(demand: Demand, budgets: Mapping[torch.device, Budget], pins: Mapping[int, torch.device]) -> Layout:
    """The best layout, with as little on the CPU as will do. If none fits, the closest.

    `pins` is keyed by tie group.
    """

    def without(evicted: Iterable[int]) -> Layout:
        return _cut(demand, budgets, {**dict.fromkeys(evicted, CPU), **pins})

    if set(budgets) == {CPU}:
        return without(demand.groups)
    tried = [without(())]
    if CPU in budgets and not tried[0].fits:
        for evicted in _whole_components(demand, pins):
            tried.append(without(evicted))
            if tried[-1].fits:
                return tried[-1]
        if movable := _last_first(demand, pins):
            counts = range(1, len(movable))
            count = 1 + bisect.bisect_left(counts, True, key=lambda count: without(movable[:count]).fits_accelerators)
            tried.append(without(movable[:count]))
    return min(tried, key=lambda layout: sum(max(-(load.free or 0), 0) for load in layout.loads))


def _whole_components(demand: Demand, pins: Mapping[int, torch.device]) -> list[set[int]]:
    """Sets of frozen components that could go to the CPU and leave the main work behind, the lightest first."""
    members: dict[str, set[int]] = {}
    weights, trained = dict.fromkeys(demand.groups, 0), set()
    for unit, group, resident in zip(demand.units, demand.groups, demand.residents, strict=True):
        members.setdefault(unit.component, set()).add(group)
        weights[group] += resident.weights
        if resident.trainable:
            trained.add(group)

    def weight(groups: set[int]) -> int:
        return sum(weights[group] for group in groups)

    free = [
        groups for groups in members.values() if not groups & trained and all(pins.get(g, CPU) == CPU for g in groups)
    ]
    frozen = sorted((groups for groups in free if not groups <= set(pins)), key=weight)[-_MOST_CPU_CANDIDATES:]
    choices = (choice for count in range(len(frozen)) for choice in itertools.combinations(frozen, count + 1))
    busy = set[int]().union(*(members[name] for name in demand.busy_components())) - set(pins)
    evictions = (set[int]().union(*choice) for choice in choices)
    return sorted((evicted for evicted in evictions if not busy or not busy <= evicted), key=weight)


def _last_first(demand: Demand, pins: Mapping[int, torch.device]) -> list[int]:
    """The tie groups of frozen components, in the order in which they leave the accelerators."""
    trained, busy = demand.trained_components(), demand.busy_components()
    staying = {group for unit, group in zip(demand.units, demand.groups, strict=True) if unit.component in trained}
    order = sorted(demand.order, key=lambda unit: demand.units[unit].component not in busy)
    groups = dict.fromkeys(demand.groups[unit] for unit in order)
    return [group for group in reversed(groups) if group not in staying and group not in pins]


def _cut(demand: Demand, budgets: Mapping[torch.device, Budget], pins: Mapping[int, torch.device]) -> Layout:
    """Work between units moves with the cuts, so the search is repeated with that work where the last cuts put it."""
    accelerators = [device for device in budgets if device != CPU]
    found: list[Layout] = []
    for _ in range(_MOST_SEARCHES if demand.profile else 1):
        devices = _search(demand, {device: budgets[device].nbytes for device in accelerators}, pins)
        if any(devices == layout.devices for layout in found):
            break
        demand = demand.on(devices)
        shown = [*accelerators, CPU] if CPU in devices else accelerators
        found.append(Layout(devices, [demand.load(x, [x == each for each in devices], budgets.get(x)) for x in shown]))
    return min(found, key=lambda layout: layout.fullest)


def _search(
    demand: Demand, budgets: Mapping[torch.device, int], pins: Mapping[int, torch.device]
) -> list[torch.device]:
    chain = list(dict.fromkeys(demand.groups[unit] for unit in demand.order if demand.groups[unit] not in pins))
    position = dict(zip(chain, itertools.count()))
    positions = np.array([position.get(group, -1) for group in demand.groups])
    pinned = {device: np.array([pins.get(group) == device for group in demand.groups]) for device in set(pins.values())}
    accelerators = list(budgets)

    def best_among(cuts: list[int]) -> list[int]:
        stretches = np.searchsorted(cuts, positions, side="right") - 1

        @functools.cache
        def costs_beside(pinned_to: torch.device | None, start: int) -> tuple[Floats, Floats]:
            stages = len(cuts) - start
            joins = np.where(stretches >= start, stretches - start + 1, stages)
            if pinned_to is not None:
                joins[pinned[pinned_to]] = 0
            return demand.peak_by_prefix(joins, stages)

        def costs(index: int, start: int) -> tuple[Floats, Floats]:
            return costs_beside(accelerators[index] if accelerators[index] in pinned else None, start)

        return [cuts[bound] for bound in partition(len(cuts) - 1, list(budgets.values()), costs)]

    device_of = dict(pins)
    if chain:
        is_exact = demand.profile is None or len(chain) <= _MOST_EXACT
        bounds = (
            best_among(list(range(len(chain) + 1))) if is_exact else narrow_down(len(chain), len(budgets), best_among)
        )
        for device, (start, end) in zip(accelerators, itertools.pairwise(bounds), strict=True):
            device_of.update(dict.fromkeys(chain[start:end], device))
    return [device_of[group] for group in demand.groups]
