"""The memory that any set of units needs on one device."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Hashable, Sequence

import numpy as np
import torch

from autoplace.planning.budgets import Budget
from autoplace.planning.inventory import Resident, denoisers
from autoplace.planning.profile.run import Profile
from autoplace.planning.profile.timeline import HOST, Ints, Timeline
from autoplace.planning.result.details import DeviceLoad
from autoplace.planning.solve.partition import Floats
from autoplace.planning.solve.turns import Turn, held_early, turns_of
from autoplace.planning.units import Unit


class Demand:
    """Work between units follows the layout. Until `on` gives one, each tie group is taken to be on its own device."""

    def __init__(
        self, units: list[Unit], groups: list[int], residents: list[Resident], profile: Profile | None
    ) -> None:
        self.units, self.groups, self.residents, self.profile = units, groups, residents, profile
        self.order = _execution_order(units, profile.order if profile else [])
        self._bytes = dict(zip(Resident._fields, np.array(residents, dtype=np.float64).T, strict=True))
        self._elsewhere = np.zeros(len(units))
        self._follow(groups)

    def _follow(self, devices: Sequence[Hashable]) -> None:
        self._timelines: list[Timeline] = []
        self._at_step = self._bytes["weights"] + self._bytes["gradients"]
        for places, timeline, left, *_ in self.profile.recordings if self.profile else ():
            unit_of = places.units_of(devices)
            self._timelines.append(timeline.in_units(unit_of))
            held = np.bincount(unit_of[list(left)] - HOST, list(left.values()), len(self.units) + 1)[1:]
            self._at_step = np.maximum(self._at_step, held)

    def on(self, devices: Sequence[torch.device]) -> Demand:
        """Exact for the layout that puts the units on these devices."""
        exact = copy.copy(self)
        exact._follow(devices)
        return exact

    def recomputing_early(self, devices: Sequence[torch.device], ahead: int) -> Demand:
        """With what a card holds when it recomputes `ahead` regions before backward reaches them."""
        fuller = copy.copy(self)
        pairs = zip(self._timelines, self.profile.recordings if self.profile else (), strict=True)
        fuller._timelines = [line.with_more(held_early(turns_of(x.regions, devices), ahead)) for line, x in pairs]
        return fuller

    def peaks_during(self, turns: list[Turn], devices: Sequence[torch.device]) -> list[float]:
        """The most that each turn's card holds during that turn's backward."""
        peaks = {}
        for card in {turn.device for turn in turns}:
            present = [each == card for each in devices]
            always = (self._bytes["optimizer"] + self._bytes["buckets"])[present].sum()
            spans = [turn.span for turn in turns]
            peaks[card] = [peak + always for peak in self._timelines[0].peaks_within(np.where(present, 0, 1), spans)]
        return [peaks[turn.device][index] for index, turn in enumerate(turns)]

    def without(self, nbytes: list[int]) -> Demand:
        """As if so many bytes of each unit's weights were elsewhere."""
        lighter = copy.copy(self)
        lighter._elsewhere = np.array(nbytes, dtype=np.float64)
        return lighter

    def busy_components(self) -> set[str]:
        """Those that run at every step. The others, such as a text encoder, leave the accelerators first."""
        names = dict.fromkeys(unit.component for unit in self.units)
        return self.trained_components() or set(denoisers(names) or names)

    def trained_components(self) -> set[str]:
        return {unit.component for unit, each in zip(self.units, self.residents, strict=True) if each.trainable}

    def peak_by_prefix(self, joins: Ints, stages: int) -> tuple[Floats, Floats]:
        """Peak and received bytes at each stage, as in `Timeline.peak_by_prefix`."""

        def total(nbytes: Floats) -> Floats:
            return np.bincount(joins, nbytes, stages + 1).cumsum(dtype=np.float64)[:-1]

        always = total(self._bytes["optimizer"] + self._bytes["buckets"] - self._elsewhere)
        if self.profile is None:
            return total(self._at_step) + always, np.zeros(stages)
        running, received = self._running(joins, stages)
        return np.maximum(running, total(self._at_step + self._bytes["workspace"])) + always, received

    def _running(self, joins: Ints, stages: int) -> tuple[Floats, Floats]:
        running, received = np.max([timeline.peak_by_prefix(joins, stages) for timeline in self._timelines], axis=0)
        return running, received

    def received(self, present: list[bool]) -> float:
        """The bytes that a device with these units is sent in one step."""
        return float(self._running(np.where(present, 0, 1), 1)[1][0])

    def load(self, device: torch.device, present: list[bool], budget: Budget | None) -> DeviceLoad:
        joins = np.where(present, 0, 1)
        weights, adapters, gradients, buckets, optimizer = (
            int(self._bytes[kind][present].sum())
            for kind in ("weights", "adapters", "gradients", "buckets", "optimizer")
        )
        peak = int(self.peak_by_prefix(joins, 1)[0][0])
        running = int(self._running(joins, 1)[0][0]) if self.profile else 0
        # Activations are freed as gradients are made, and the optimizer's workspace takes their place in turn.
        activations = max(running - weights - gradients, 0)
        gradients += buckets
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
