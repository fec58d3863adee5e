"""`Plan`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import nn

from autoplace.errors import PlacementError
from autoplace.planning.result import schema
from autoplace.planning.result.details import Details, Place, StepTime
from autoplace.planning.result.text_view import as_text
from autoplace.planning.result.verify import map_for, names_in
from autoplace.structure.components import relative
from autoplace.structure.device_map import MapSource, lookup, shortest_map

if TYPE_CHECKING:
    from torch.distributed.pipelining import SplitPoint


class Plan(MapSource):
    """A device map and the memory that it will take. Get one from `plan` or `Plan.load`."""

    def __init__(self, device_map: Mapping[str, Place], details: Details | None = None) -> None:
        self._map, self._details = dict(device_map), details

    @property
    def device_map(self) -> dict[str, Place]:
        """The map in accelerate's format. With several components, each key starts with a component's name."""
        if self._details and self._details.trained_on_cpu and set(self._map.values()) != {"cpu"}:
            warnings.warn(
                "This map puts trainable parameters on the CPU. autoplace.attach trains them there, but accelerate "
                "and from_pretrained treat them as offloaded and give them no gradients.",
                stacklevel=2,
            )
        if not self.streamed or self._details is None:
            return dict(self._map)
        warnings.warn(
            "This plan streams, and its map says 'cpu' for those modules, as a loader expects. Give attach the plan "
            "itself: with the map, they would compute on the CPU.",
            stacklevel=2,
        )
        places = {block.path: lookup(self._map, block.path) or 0 for block in self._details.blocks}
        return shortest_map(places | dict.fromkeys(self.streamed, "cpu"), "" not in self._details.components)

    @property
    def streamed(self) -> dict[str, Place]:
        """The modules whose frozen weights wait on the host, each with the device on which it computes."""
        return dict(self._details.streaming.modules) if self._details and self._details.streaming else {}

    @property
    def peak_bytes(self) -> dict[torch.device, int]:
        """The most memory that each device is expected to hold. Empty for a bare map."""
        return {load.device: load.peak for load in self._details.loads} if self._details else {}

    @property
    def step_seconds(self) -> float | None:
        """The expected time of a training step. Only a checkpointed step on several cards of known speed has one."""
        return self._details.step_time.seconds if self._details and self._details.step_time else None

    @property
    def split_spec(self) -> dict[str, SplitPoint]:
        """The cuts, for `torch.distributed.pipelining.pipeline`: the module with which each later stage begins."""
        from torch.distributed.pipelining import SplitPoint

        if self._details is None:
            raise PlacementError("A bare map does not say in which order its modules run. Use autoplace.plan().")
        if "" not in self._details.components:
            raise PlacementError(f"Stages are cut from one component. Choose one, as in {self._example()}.split_spec.")
        if self._details.step_time and self._details.step_time.one_cut:  # a stage cannot alternate
            return dict.fromkeys(self._details.step_time.one_cut.cuts, SplitPoint.BEGINNING)
        firsts: dict[Place | None, str] = {}
        for block in self._details.blocks:
            if block.is_callable:
                firsts.setdefault(lookup(self._map, block.path), block.path)
        return dict.fromkeys(list(firsts.values())[1:], SplitPoint.BEGINNING)

    def __getitem__(self, component: str) -> Plan:
        """The plan for one component, with keys relative to it. Its memory figures still cover all components."""
        if not component or component not in self._components():
            known = f"Try {self._example()}" if any(self._components()) else "It is for one module"
            raise KeyError(f"This plan has no component {component!r}. {known}.")
        inner = {key: place for path, place in self._map.items() if (key := relative(path, component)) is not None}
        if "" in self._map:
            inner = {"": self._map[""], **inner}
        if (details := self._details) is None:
            return Plan(inner)
        blocks = [(relative(block.path, component), block) for block in details.blocks]
        others = [name for name in details.components if name != component]
        streamed = {key: x for path, x in self.streamed.items() if (key := relative(path, component)) is not None}
        return Plan(
            inner,
            details._replace(
                streaming=details.streaming._replace(modules=streamed) if details.streaming and streamed else None,
                step_time=_step_time_of(component, details.step_time),
                components={"": details.components[component]},
                trained_on_cpu=[""] if component in details.trained_on_cpu else [],
                blocks=[block._replace(path=path) for path, block in blocks if path is not None],
                cpu_estimates={"": details.cpu_estimates[component]} if component in details.cpu_estimates else {},
                notes=details.notes + [f"The memory figures include {', '.join(others)}."] * bool(others),
            ),
        )

    __iter__ = None  # or Python would iterate with plan[0], plan[1], ...

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON. A failed write leaves an earlier file as it was."""
        from autoplace.planning.result import files  # YAML is slow to import

        files.write_atomically(path, schema.to_json(self._map, self._details))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        """Read a saved plan, or a bare device map in JSON or YAML."""
        from autoplace.planning.result import files

        try:
            return cls(*schema.from_document(files.read_document(path)))
        except PlacementError as error:
            raise PlacementError(f"{os.fspath(path)}: {error}") from error.__cause__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and (self._map, self._details) == (other._map, other._details)

    def __repr__(self) -> str:
        return as_text(self._map, self._details)

    def _repr_html_(self) -> str:
        from autoplace.planning.result.html_view import as_html

        return as_html(self._map, self._details)

    def _map_for(self, components: Mapping[str, nn.Module]) -> Mapping[str, Place]:
        return map_for(components, self._map, self._details)

    def _streamed_for(self, components: Mapping[str, nn.Module]) -> list[str]:
        return names_in(components, self.streamed)

    def _regions_ahead(self) -> int | None:
        step_time = self._details.step_time if self._details else None
        return step_time.ahead if step_time and step_time.one_cut else None

    def _components(self) -> list[str]:
        return list(self._details.components if self._details else {key.partition(".")[0]: None for key in self._map})

    def _example(self) -> str:
        return " or ".join(f"plan[{name!r}]" for name in self._components() if name)


def _step_time_of(component: str, whole: StepTime | None) -> StepTime | None:
    if whole is None or whole.one_cut is None:
        return whole
    cuts = [key for path in whole.one_cut.cuts if (key := relative(path, component))]
    return whole._replace(one_cut=whole.one_cut._replace(cuts=cuts))
