"""From a solution to the map and the details of its plan."""

import collections

import torch

from autoplace.hardware.devices import CPU
from autoplace.interop import checkpoint_switch
from autoplace.planning.budgets import ABOUT_MARGIN, RESERVE, with_margin
from autoplace.planning.inventory import Form
from autoplace.planning.profile.run import Profile
from autoplace.planning.profile.work import Work
from autoplace.planning.result.details import CpuEstimate, Details, OneCut, Place, PlannedUnit, StepTime, place_of
from autoplace.planning.result.verify import parameter_count
from autoplace.planning.solve.alternation import Timing
from autoplace.planning.solve.problem import Problem, Solution
from autoplace.planning.solve.streaming_cost import describe
from autoplace.structure.blocks import is_callable
from autoplace.structure.device_map import shortest_map
from autoplace.text.lists import abridge, listed
from autoplace.text.sizes import format_size
from autoplace.transfer.speeds import flops_per_second


def report(problem: Problem, solution: Solution, timing: Timing | None) -> tuple[dict[str, Place], Details]:
    units, residents, devices = problem.units, solution.demand.residents, solution.layout.devices
    order = solution.demand.order
    places = {units[index].path: place_of(devices[index]) for index in order}
    training = [index for index in order if residents[index].trainable]
    trained = {units[index].component for index in training}
    purpose = solution.inventory.settings.describe()
    if timing or any(checkpoint_switch.is_on(problem.components[name]) for name in trained):
        purpose += ", gradient checkpointing"
    details = Details(
        components={name: type(model).__name__ for name, model in problem.components.items()},
        purpose=purpose,
        trainable=sum(resident.trainable for resident in residents),
        trained_on_cpu=sorted({units[index].component for index in training if devices[index] == CPU}),
        blocks=[
            PlannedUnit(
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
        streaming=describe(solution.demand, solution.layout, solution.inventory.settings)
        if solution.layout.streamed
        else None,
        step_time=None if timing is None else _step_time(problem, solution, timing),
    )
    return shortest_map(places, keep_components="" not in problem.components), details


def _step_time(problem: Problem, solution: Solution, timing: Timing) -> StepTime:
    stages: dict[torch.device, str] = {}
    for index in solution.demand.order:
        if is_callable(problem.units[index].module):
            stages.setdefault(timing.one_cut.layout.devices[index], problem.units[index].path)
    one_cut = None if timing.chosen is timing.one_cut else OneCut(timing.one_cut.seconds, list(stages.values())[1:])
    return StepTime(timing.chosen.seconds, timing.basis, timing.chosen.layout.ahead, one_cut)


def _cpu_estimates(problem: Problem, solution: Solution) -> dict[str, CpuEstimate]:
    if solution.demand.profile is None:
        return {}
    work: dict[str, Work] = collections.defaultdict(collections.Counter)
    for unit, device, done in zip(problem.units, solution.layout.devices, solution.demand.profile.work, strict=True):
        if device == CPU:
            work[unit.component].update(done)
    # All the FLOPs, at the speed that this CPU shows on the product that has most of them.
    return {
        name: CpuEstimate(done.total(), done.total() / flops_per_second(CPU, done.most_common(1)[0][0]))
        for name, done in work.items()
        if done.total()
    }


def _assumptions(profile: Profile | None) -> list[str]:
    if profile is None:
        return []
    notes = [
        f"Attention is counted with the math kernel, whose memory grows with the square of the length: {reason}."
        for reason in profile.unfused
    ]
    if profile.guessed_at:
        notes.append(
            f"Values that come from the weights were assumed at {abridge(profile.guessed_at)}. The peak is the largest "
            "with each check true and false, each mask full and empty, tokens spread over the experts and sent to "
            "the same ones, and each number 1 and 0."
            + f" At {profile.untried} of those places only one answer was tried."
            * bool(profile.untried)
        )
    return notes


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
    if tight := [str(x.device) for x in loads if not x.reserve and with_margin(x.peak) > (x.budget or 0)]:
        notes.append(f"The plan nearly fills the budget of {listed(tight)}. Budgets should leave {ABOUT_MARGIN}.")
    accumulates = solution.inventory.settings.accumulation
    if problem.examples and not accumulates and any(load.gradients > 0.02 * load.peak for load in loads):
        notes.append("Gradient accumulation can add as much again as the gradients take.")
    parts = zip(problem.units, solution.demand.residents, strict=True)
    if untouched := [unit.path for unit, resident in parts if resident.trainable and not resident.gradients]:
        notes.append(f"The example does not train {abridge(untouched)}, so no gradients are counted there.")
    waiting = [problem.units[x] for x in solution.layout.streamed if solution.demand.residents[x].mapped]
    if any(tensor.is_meta for unit in waiting for tensor in unit.tensors):
        notes.append(
            "Weights that are not loaded yet are taken to stay mapped, as from_pretrained leaves them if the files "
            "hold safetensors of the same type. Loaded with a cast, they all need host memory."
        )
    notes += solution.inventory.notes + _assumptions(solution.demand.profile)
    for name in sorted(trained):
        model = problem.components[name]
        forms = (solution.inventory.weights[id(weight)].form for weight in model.parameters())
        if Form.CAST in forms and not checkpoint_switch.is_on(model):
            notes.append(
                f"Backward keeps a wide copy of each 8-bit weight of {name or 'the model'}. "
                "Use gradient checkpointing together with 8-bit weights."
            )
    return notes
