"""A model, its budgets and its example, checked once and solved under any settings."""

import collections
import copy
import functools
from collections.abc import Collection, Mapping
from typing import NamedTuple, Self

import torch

from autoplace._torch import proofs
from autoplace.errors import DoesNotFitError, PlacementError
from autoplace.hardware.amounts import plannable_device
from autoplace.hardware.devices import CPU
from autoplace.interop.quantised import stored_bytes
from autoplace.planning.budgets import host_budget, read_budgets
from autoplace.planning.inventory import Inventory
from autoplace.planning.mapped import mapped_weights
from autoplace.planning.profile.run import Example, Profile, examples_by_component, profile
from autoplace.planning.settings import Settings
from autoplace.planning.solve.demand import Demand
from autoplace.planning.solve.layout import Layout, lay_out
from autoplace.planning.solve.streaming import lay_out_streaming
from autoplace.planning.units import find_units, tie_groups
from autoplace.structure.components import components_of, relative
from autoplace.structure.device_map import lookup


class Solution(NamedTuple):
    inventory: Inventory
    demand: Demand
    layout: Layout


class Problem:
    def __init__(
        self,
        model: object,
        max_memory: object,
        example: object,
        no_split: object,
        fixed: object,
        cast_on_loading: Collection[str] = (),
    ) -> None:
        """The first five are `plan`'s. `cast_on_loading` names meta components whose files hold another type."""
        proofs.PLANNING.require()
        self._cast_on_loading = cast_on_loading
        self.components = components_of(model)
        self.units = find_units(self.components, no_split)
        self._groups = tie_groups(self.units)
        self.budgets = read_budgets(max_memory, self._held())
        self.examples = examples_by_component(example, self.components)
        self.pins = self._pins({} if fixed is None else fixed)
        self._profiles: dict[Settings, Profile] = {}

    def with_examples(self, examples: dict[str, Example]) -> Self:
        twin = copy.copy(self)
        twin.examples, twin._profiles = examples, {}
        return twin

    def solve(self, settings: Settings, pins: Mapping[int, torch.device], run: bool = True) -> Solution:
        """`run=False` leaves the example out."""
        inventory = Inventory(self.components, settings)
        residents = inventory.residents(self.units, self._mapped if settings.stream else ())
        training = [index for index, resident in enumerate(residents) if resident.trainable]
        if settings.train and not training:
            raise PlacementError(
                "train=True, but no parameter requires a gradient. Add the adapters first, or give lora_rank."
            )
        if set(self.budgets) == {CPU} and any(self._groups[index] not in pins for index in training):
            raise DoesNotFitError(
                "There is no accelerator to train on. Name the ones to plan for, as in max_memory={0: '32GiB'}, "
                f"or train on the CPU with fixed={{{self.units[training[0]].component!r}: 'cpu'}}."
            )
        recorded = None
        if run and self.examples:
            # The run ends before the optimizer steps, and is the same whether or not blocks stream.
            key = settings._replace(optimizer="sgd", stream=False, speeds=None, ddp=False, alternate=True)
            if key not in self._profiles:
                trained = {self.units[index].component for index in training}
                self._profiles[key] = profile(self.components, self.examples, self.units, inventory, trained)
            recorded = self._profiles[key]
            for index in self._untouched(training, recorded):
                residents[index] = residents[index]._replace(gradients=0, optimizer=0, workspace=0)
        demand = Demand(self.units, self._groups, residents, recorded)
        if settings.stream:
            host = host_budget(self.budgets, self._held(but=self._mapped).get(CPU, 0))  # cached files count as free
            return Solution(inventory, demand, lay_out_streaming(demand, self.budgets, pins, host))
        return Solution(inventory, demand, lay_out(demand, self.budgets, pins))

    def _untouched(self, training: list[int], recorded: Profile) -> list[int]:
        """Units that the example does not train, such as an idle image tower.

        A member of a list may only have been passed over this time, so it counts if another member trains.
        """

        def family(index: int) -> str:
            parent, _, name = self.units[index].path.rpartition(".")
            return parent if name.isdecimal() or self.units[index].is_block else self.units[index].path

        learning = set(map(family, recorded.learnt))
        return [x for x in training if self.units[x].component in self.examples and family(x) not in learning]

    @functools.cached_property
    def _mapped(self) -> set[int]:
        return mapped_weights(self.components, self._cast_on_loading)

    def _held(self, but: Collection[int] = ()) -> dict[torch.device, int]:
        """The bytes that the weights take on each device now, without those whose ids are in `but`."""
        held = collections.Counter[torch.device]()
        for tensor in {id(tensor): tensor for unit in self.units for tensor in unit.tensors}.values():
            if id(tensor) not in but:
                held[tensor.device] += stored_bytes(tensor)
        return held

    def _pins(self, fixed: object) -> dict[int, torch.device]:
        """The device of each tie group that `fixed` covers."""
        if not isinstance(fixed, Mapping) or not all(isinstance(key, str) for key in fixed):
            raise PlacementError(f"fixed={fixed!r} is not a dict of names, such as {{'text_encoder': 'cpu'}}.")
        devices = {key: self._pinned_device(key, device) for key, device in fixed.items()}
        pins: dict[int, torch.device] = {}
        pinned_as: dict[int, str] = {}
        for unit, group in zip(self.units, self._groups, strict=True):
            if (device := lookup(devices, unit.path)) is not None:
                first = pinned_as.setdefault(group, unit.path)
                if pins.setdefault(group, device) != device:
                    raise PlacementError(
                        f"fixed puts {first} on {pins[group]} and {unit.path} on {device}, but they share a weight. "
                        "Give them one device."
                    )
        return pins

    def _pinned_device(self, key: str, name: object) -> torch.device:
        if not any(relative(unit.path, key) is not None for unit in self.units):
            if whole := next((unit.path for unit in self.units if unit.path and relative(key, unit.path)), None):
                raise PlacementError(
                    f"fixed names {key!r}, but {whole} stays whole. Name that instead, or open it with no_split."
                )
            tops = dict.fromkeys(unit.path.partition(".")[0] for unit in self.units)
            raise PlacementError(
                f"fixed names {key!r}, but the model has no weights there. Its parts are: {', '.join(tops)}."
            )
        device = plannable_device(name)
        if device != CPU and device not in self.budgets:
            raise PlacementError(f"fixed puts {key!r} on {device}, which has no budget. Add it to max_memory.")
        return device
