"""From a solution to the map and the details of its plan."""

import collections

import torch

from autoplace.blocks import is_callable
from autoplace.device_map import shortest_map
from autoplace.devices import CPU
from autoplace.interop import checkpoint_switch
from autoplace.planning.budgets import RESERVE
from autoplace.planning.inventory import Form
from autoplace.planning.profile.cpu_speed import Work, estimate
from autoplace.planning.result.details import Block, CpuEstimate, Details, Place, place_of
from autoplace.planning.result.verify import parameter_count
from autoplace.planning.solve.problem import Problem, Solution
from autoplace.planning.solve.streaming_cost import describe
from autoplace.sizes import format_size
from autoplace.text import listed


def report(problem: Problem, solution: Solution) -> tuple[dict[str, Place], Details]:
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
        streaming=describe(solution.demand, solution.layout, solution.inventory.settings.speeds)
        if solution.layout.streamed
        else None,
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
