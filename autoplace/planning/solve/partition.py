"""The best contiguous cuts: numbers in, cuts out."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
# (device, start) -> the bytes that the device needs and receives, if it takes 0, 1, 2, ... items from `start` on
Costs: TypeAlias = Callable[[int, int], tuple[Floats, Floats]]


def partition(count: int, budgets: Sequence[int], costs: Costs) -> list[int]:
    """Minimise the largest share of a budget, then the bytes received, then the unevenness of the shares.

    Device d takes the items from `bounds[d]` up to `bounds[d + 1]`, which may be none. Costs need not grow with the
    number of items.
    """

    sizes = [max(budget, 0.5) for budget in budgets]

    def steps(reached: Floats) -> Iterator[tuple[int, int, Floats, Floats]]:
        for start in range(count + 1):
            for device in range(len(budgets)):
                if np.isfinite(reached[device, start]):
                    yield device, start, *costs(device, start)

    fullest = _table(len(budgets), count)
    for device, start, need, _ in steps(fullest):
        after = fullest[device + 1, start:]
        np.minimum(after, np.maximum(need / sizes[device], fullest[device, start]), out=after)
    limit = fullest[-1, -1]

    traffic, spread = _table(len(budgets), count), _table(len(budgets), count)
    came_from = np.zeros(traffic.shape, dtype=np.int64)
    for device, start, need, received in steps(traffic):
        after_cut = (device + 1, slice(start, None))
        new_traffic = traffic[device, start] + received
        # Relative sizes, so that equal budgets round alike and give one cut whatever they are.
        new_spread = spread[device, start] + (need * (max(sizes) / sizes[device])) ** 2
        ties = (new_traffic == traffic[after_cut]) & (new_spread <= spread[after_cut])
        better = (need / sizes[device] <= limit) & ((new_traffic < traffic[after_cut]) | ties)
        traffic[after_cut][better], spread[after_cut][better] = new_traffic[better], new_spread[better]
        came_from[after_cut][better] = start

    bounds = [count]
    for device in range(len(budgets), 0, -1):
        bounds.insert(0, int(came_from[device, bounds[0]]))
    return bounds


def narrow_down(count: int, devices: int, best_among: Callable[[list[int]], list[int]]) -> list[int]:
    """Good cuts for many items: the best among a few evenly spaced ones, then among ever closer neighbours of those."""
    step = max(count // (8 * devices), 1)
    bounds = best_among([*range(0, count, step), count])
    for _ in range(count):
        step = max(step // 3, 1)
        near = {bound + step * offset for bound in bounds for offset in range(-3, 4)}
        before, bounds = bounds, best_among(sorted(cut for cut in near if 0 <= cut <= count))
        if step == 1 and bounds == before:
            break
    return bounds


def _table(devices: int, count: int) -> Floats:
    """The best value with which so many devices take so many items."""
    table = np.full((devices + 1, count + 1), np.inf)
    table[0, 0] = 0
    return table
