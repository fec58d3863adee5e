import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import autoplace
from autoplace.planning.profile.timeline import Allocation, Timeline
from autoplace.planning.solve.partition import partition
from tests.planning.support import slabs

SIZES = st.lists(st.integers(1, 50), min_size=1, max_size=8)
BUDGETS = st.lists(st.integers(1, 150), min_size=1, max_size=4)


def every_cut(count, devices):
    for cuts in itertools.combinations_with_replacement(range(count + 1), devices - 1):
        yield list(itertools.pairwise([0, *cuts, count]))


@settings(max_examples=150)
@given(SIZES, BUDGETS)
def test_plan_equals_brute_force_and_fits_whenever_a_cut_does(sizes, budgets):
    best = min(
        max(sum(sizes[start:end]) / budget for (start, end), budget in zip(ranges, budgets, strict=True))
        for ranges in every_cut(len(sizes), len(budgets))
    )
    if best > 1:
        with pytest.raises(autoplace.DoesNotFitError):
            autoplace.plan(slabs(*sizes), dict(enumerate(budgets)))
    else:
        peaks = autoplace.plan(slabs(*sizes), dict(enumerate(budgets))).peak_bytes
        assert max(peaks[torch.device("sim", index)] / budget for index, budget in enumerate(budgets)) == best
        assert sum(peaks.values()) == sum(sizes)


@settings(max_examples=150)
@given(st.integers(1, 6), BUDGETS, st.integers(0, 2**32 - 1))
def test_any_costs_give_the_least_share_and_then_the_least_traffic(count, budgets, seed):
    need, received = np.random.default_rng(seed).integers(0, 4, (2, len(budgets), count + 1, count + 1)).astype(float)

    def score(ranges):
        cells = [(device, *bounds) for device, bounds in enumerate(ranges)]
        return max(need[cell] / budgets[cell[0]] for cell in cells), sum(received[cell] for cell in cells)

    bounds = partition(count, budgets, lambda device, i: (need[device, i, i:], received[device, i, i:]))
    assert score(itertools.pairwise(bounds)) == min(map(score, every_cut(count, len(budgets))))


def test_devices_that_do_not_decide_the_optimum_share_evenly():
    peaks = autoplace.plan(slabs(60, *[10] * 6), dict.fromkeys(range(4), 100)).peak_bytes
    assert list(peaks.values()) == [60, 20, 20, 20]


@pytest.mark.parametrize("seed", range(2))
def test_narrowing_down_many_units_finds_the_best_cuts(seed, monkeypatch):
    widths = np.random.default_rng(seed).integers(4, 40, 81).tolist()
    model = torch.nn.Sequential(*itertools.starmap(torch.nn.Linear, itertools.pairwise(widths)))

    def fullest():
        plan = autoplace.plan(model, dict.fromkeys(range(3), "1GiB"), example=torch.ones(16, widths[0]), train=True)
        return max(plan.peak_bytes.values())

    best = fullest()
    monkeypatch.setattr("autoplace.planning.solve.layout._MOST_EXACT", 10)
    assert fullest() == best


UNITS = st.integers(0, 3)
ALLOCATIONS = st.builds(
    lambda nbytes, owner, born, span, readers, source: Allocation(
        nbytes, owner, born, born + span, readers - {owner}, source
    ),
    *(st.integers(1, 9), UNITS, st.integers(0, 9), st.integers(1, 9), st.sets(UNITS), st.integers(-1, 3)),
)


@given(st.lists(ALLOCATIONS, min_size=1), st.lists(UNITS, min_size=12, max_size=12), st.tuples(*[UNITS] * 4))
def test_timeline_equals_counting_by_hand(allocations, working, joins):
    peaks, received = Timeline(allocations, list(enumerate(working))).peak_by_prefix(np.array(joins), 3)
    for stage in range(3):
        present = {unit for unit in range(4) if joins[unit] <= stage}
        held = [x for x in allocations if present & {x.owner, *x.readers} and x.copy_of not in present]
        times = [time for time, unit in enumerate(working) if unit in present]
        assert peaks[stage] == max((sum(x.nbytes for x in held if x.born <= t < x.died) for t in times), default=0)
        assert received[stage] == sum(x.nbytes for x in held if x.owner not in present or x.copy_of >= 0)
