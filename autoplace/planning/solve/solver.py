"""From a problem to its plan."""

from collections.abc import Sequence

from autoplace.errors import DoesNotFitError
from autoplace.planning.result.plan import Plan
from autoplace.planning.settings import Settings
from autoplace.planning.solve.problem import Problem
from autoplace.planning.solve.remedies import explain
from autoplace.planning.solve.report import report


def best_plan(problem: Problem, settings: Settings, shell: bool = False, notes: Sequence[str] = ()) -> Plan:
    """`shell` words any advice as flags of the command."""
    solution = problem.solve(settings, problem.pins)
    if not solution.layout.fits:
        raise DoesNotFitError(explain(problem, settings, solution, shell))
    device_map, details = report(problem, solution)
    return Plan(device_map, details._replace(notes=[*notes, *details.notes]))
