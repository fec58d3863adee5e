"""From a problem to its plan."""

from collections.abc import Sequence

from autoplace.errors import DoesNotFitError
from autoplace.planning.result.plan import Plan
from autoplace.planning.settings import Settings
from autoplace.planning.solve import alternation
from autoplace.planning.solve.problem import Problem
from autoplace.planning.solve.remedies import explain
from autoplace.planning.solve.report import report

_WITHOUT_SPEEDS = (
    "Blocks that alternate between the cards may train faster, but the cards' speeds could not be measured. "
    "To have that tried, give {}."
)


def best_plan(problem: Problem, settings: Settings, shell: bool = False, notes: Sequence[str] = ()) -> Plan:
    """`shell` words any advice as flags of the command."""
    solution = problem.solve(settings, problem.pins)
    if not solution.layout.fits:
        raise DoesNotFitError(explain(problem, settings, solution, shell))
    timing = None
    if alternation.may_alternate(solution.demand, solution.layout):
        timing = alternation.time_layouts(solution.demand, solution.layout, problem.budgets, problem.pins, settings)
        if timing is not None:
            solution = solution._replace(layout=timing.chosen.layout)
        elif settings.alternate:
            notes = [*notes, _WITHOUT_SPEEDS.format("--speeds" if shell else "speeds=")]
    device_map, details = report(problem, solution, timing)
    return Plan(device_map, details._replace(notes=[*notes, *details.notes]))
