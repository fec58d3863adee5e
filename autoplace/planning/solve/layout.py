"""Which device each unit goes to, and what each device then holds."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from autoplace.devices import CPU
from autoplace.planning.budgets import Budget
from autoplace.planning.inventory import Resident
from autoplace.planning.profile.run import Profile
from autoplace.planning.profile.timeline import Ints
from autoplace.planning.result.details import DeviceLoad
from autoplace.planning.solve.partition import Floats, partition
from autoplace.planning.units import Unit

_MOST_CPU_CANDIDATES = 8  # every subset of them is tried


class Layout(NamedTuple):
    devices: list[torch.device]  # for each unit
    loads: list[DeviceLoad]
    streamed: tuple[int, ...] = ()  # units

    @property
    def fits(self) -> bool:
        return all(load.budget is None or load.peak <= load.budget for load in self.loads)


class Demand:
    """The memory that any set of units needs on one device."""

    def __init__(
        self, units: list[Unit], groups: list[int], residents: list[Resident], profile: Profile | None
    ) -> None:
        self.units, self.groups, self.residents, self.profile = units, groups, residents, profile
        self.order = _execution_order(units, profile.order if profile else [])
        self._bytes = dict(zip(Resident._fields, np.array(residents, dtype=np.float64).T, strict=True))
        self._at_step = self._bytes["weights"] + self._bytes["gradients"]
        self._elsewhere = np.zeros(len(units))
        if profile is not None:
            self._at_step = np.maximum(self._at_step, profile.left)

    def without(self, nbytes: list[int]) -> Demand:
        """As if so many bytes of each unit's weights were elsewhere."""
        lighter = copy.copy(self)
        lighter._elsewhere = np.array(nbytes, dtype=np.float64)
        return lighter

    def peak_by_prefix(self, joins: Ints, stages: int) -> tuple[Floats, Floats]:
        """Peak and received bytes at each stage, as in `Timeline.peak_by_prefix`."""

        def total(nbytes: Floats) -> Floats:
            return np.bincount(joins, nbytes, stages + 1).cumsum(dtype=np.float64)[:-1]

        if self.profile is None:
            return total(self._at_step + self._bytes["optimizer"] - self._elsewhere), np.zeros(stages)
        running, received = self.profile.timeline.peak_by_prefix(joins, stages)
        stepping = total(self._at_step + self._bytes["workspace"])
        return np.maximum(running, stepping) + total(self._bytes["optimizer"] - self._elsewhere), received

    def load(self, device: torch.device, present: list[bool], budget: Budget | None) -> DeviceLoad:
        joins = np.where(present, 0, 1)
        weights, adapters, gradients, optimizer = (
            int(self._bytes[kind][present].sum()) for kind in ("weights", "adapters", "gradients", "optimizer")
        )
        peak = int(self.peak_by_prefix(joins, 1)[0][0])
        running = int(self.profile.timeline.peak_by_prefix(joins, 1)[0][0]) if self.profile else 0
        # Activations are freed as gradients are made, and the optimizer's workspace takes their place in turn.
        activations = max(running - weights - gradients, 0)
        return DeviceLoad(
            device=device,
            budget=budget and budget.nbytes,
            reserve=budget.reserve if budget else 0,
            weights=weights,
            adapters=adapters,
            gradients=gradients,
            optimizer=peak - weights - gradients - activations if optimizer else 0,
            activations=activations if optimizer else peak - weights - gradients,
        )


def lay_out(demand: Demand, budgets: Mapping[torch.device, Budget], pins: Mapping[int, torch.device]) -> Layout:
    """The best layout, with as little on the CPU as will do. If none fits, the closest.

    `pins` is keyed by tie group.
    """
    tried = []
    for evicted in _evictions(demand, budgets, pins):
        layout = _cut(demand, budgets, {**dict.fromkeys(evicted, CPU), **pins})
        if layout.fits:
            return layout
        tried.append(layout)
    return min(tried, key=lambda layout: sum(max(-(load.free or 0), 0) for load in layout.loads))


def _evictions(
    demand: Demand, budgets: Mapping[torch.device, Budget], pins: Mapping[int, torch.device]
) -> Iterator[set[int]]:
    """Sets of frozen components that could go to the CPU, as tie groups, the lightest first."""
    if set(budgets) == {CPU}:
        yield set(demand.groups)
        return
    yield set()
    if CPU not in budgets:
        return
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
    yield from sorted((set[int]().union(*choice) for choice in choices), key=weight)


def _cut(demand: Demand, budgets: Mapping[torch.device, Budget], pins: Mapping[int, torch.device]) -> Layout:
    accelerators = [device for device in budgets if device != CPU]
    chain = list(dict.fromkeys(demand.groups[unit] for unit in demand.order if demand.groups[unit] not in pins))
    position = dict(zip(chain, itertools.count()))
    positions = np.array([position.get(group, -1) for group in demand.groups])
    pinned_devices = set(pins.values())

    @functools.lru_cache(maxsize=2048)
    def costs_beside(pinned_to: torch.device | None, start: int) -> tuple[Floats, Floats]:
        stages = len(chain) - start + 1
        joins = np.where(positions >= start, positions - start + 1, stages)
        if pinned_to is not None:
            joins[[pins.get(group) == pinned_to for group in demand.groups]] = 0
        return demand.peak_by_prefix(joins, stages)

    def costs(index: int, start: int) -> tuple[Floats, Floats]:
        return costs_beside(accelerators[index] if accelerators[index] in pinned_devices else None, start)

    device_of = dict(pins)
    if chain:
        bounds = partition(len(chain), [budgets[device].nbytes for device in accelerators], costs)
        for device, (start, end) in zip(accelerators, itertools.pairwise(bounds), strict=True):
            device_of.update(dict.fromkeys(chain[start:end], device))
    devices = [device_of[group] for group in demand.groups]
    shown = [*accelerators, CPU] if CPU in devices else accelerators
    return Layout(devices, [demand.load(x, [x == device for device in devices], budgets.get(x)) for x in shown])


def _execution_order(units: list[Unit], ran: list[int]) -> list[int]:
    """A unit that did not run stays behind the one registered before it."""
    rank = dict(zip(ran, itertools.count()))
    keys = []
    for component, (_, members) in enumerate(itertools.groupby(range(len(units)), lambda i: units[i].component)):
        latest = -1
        for index in members:
            latest = rank.get(index, latest)
            keys.append((component, latest, index))
    return [index for *_, index in sorted(keys)]
