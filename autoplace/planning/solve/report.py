"""From a problem to its plan."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import torch

from autoplace.devices import CPU
from autoplace.errors import DoesNotFitError
from autoplace.interop import checkpoint_switch
from autoplace.planning.budgets import RESERVE
from autoplace.planning.inventory import Form
from autoplace.planning.maps import shortest_map
from autoplace.planning.profile.cpu_speed import Work, estimate
from autoplace.planning.result.details import Block, CpuEstimate, Details, Place, place_of
from autoplace.planning.result.plan import Plan
from autoplace.planning.result.verify import parameter_count
from autoplace.planning.result.wording import listed
from autoplace.planning.settings import Settings
from autoplace.planning.solve.problem import Problem, Solution
from autoplace.planning.solve.remedies import explain
from autoplace.planning.units import is_callable
from autoplace.sizes import format_size


def best_plan(problem: Problem, settings: Settings, shell: bool = False, notes: Sequence[str] = ()) -> Plan:
    """`shell` words any advice as flags of the command."""
    solution = problem.solve(settings, problem.pins)
    if not solution.layout.fits:
        raise DoesNotFitError(explain(problem, settings, solution, shell))
    device_map, details = _summarise(problem, solution)
    return Plan(device_map, details._replace(notes=[*notes, *details.notes]))


def _summarise(problem: Problem, solution: Solution) -> tuple[dict[str, Place], Details]:
    units, residents, devices = problem.units, solution.demand.residents, solution.layout.devices
    order = solution.demand.order
    places = {units[index].path: place_of(devices[index]) for index in order}
    training = [index for index in order if residents[index].trainable]
    trained = {units[index].component for index in training}
    purpose = solution.inventory.settings.describe()
    if any(checkpoint_switch.is_on(problem.components[name]) for name in trained):
        purpose += ", gradient checkpointing"
    details = Details(
        components={name: type(model).__name__ for name, model in problem.components.items()},
        purpose=purpose,
        trainable=sum(resident.trainable for resident in residents),
        trained_on_cpu=sorted({units[index].component for index in training if devices[index] == CPU}),
        blocks=[
            Block(
                units[index].path,
                parameter_count(units[index].tensors, solution.inventory.present_adapters),
                residents[index].weights,
                is_callable(units[index].module),
            )
            for index in order
        ],
        loads=solution.layout.loads,
        cpu_estimates=_cpu_estimates(problem, solution),
        notes=_notes(problem, solution, trained),
    )
    return shortest_map(places, keep_components="" not in problem.components), details


def _cpu_estimates(problem: Problem, solution: Solution) -> dict[str, CpuEstimate]:
    if solution.demand.profile is None:
        return {}
    work: dict[str, Work] = collections.defaultdict(collections.Counter)
    for unit, device, done in zip(problem.units, solution.layout.devices, solution.demand.profile.work, strict=True):
        if device == CPU:
            work[unit.component].update(done)
    with torch.autocast("cpu", enabled=False):
        return {name: estimate(done) for name, done in work.items() if done.total()}


def _notes(problem: Problem, solution: Solution, trained: set[str]) -> list[str]:
    notes = []
    loads = [load for load in solution.layout.loads if load.device != CPU]
    if not problem.examples:
        notes.append("Activations are not counted, as there were no example inputs. Leave room for them.")
    elif unseen := [name for name in problem.components if name not in problem.examples]:
        notes.append(f"Activations are not counted for {listed(unseen)}, which had no example inputs.")
    if reserves := [f"{format_size(load.reserve)} on {load.device}" for load in solution.layout.loads if load.reserve]:
        notes.append(
            f"Budgets are the free memory less a reserve of {RESERVE:.0%} for the runtime: {listed(reserves)}."
        )
    if problem.examples and any(load.gradients > 0.02 * load.peak for load in loads):
        notes.append("Gradient accumulation can add as much again as the gradients take.")
    for name in sorted(trained):
        model = problem.components[name]
        forms = (solution.inventory.weights[id(weight)].form for weight in model.parameters())
        if Form.CAST in forms and not checkpoint_switch.is_on(model):
            notes.append(
                f"Backward keeps a wide copy of each 8-bit weight of {name or 'the model'}. "
                "Use gradient checkpointing together with 8-bit weights."
            )
    return notes
