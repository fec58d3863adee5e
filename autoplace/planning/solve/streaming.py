"""Chooses the fewest bytes that must wait on the host, in evenly spaced blocks."""

from collections.abc import Iterator, Mapping

import torch

from autoplace.hardware.devices import CPU
from autoplace.planning.budgets import Budget
from autoplace.planning.result.details import DeviceLoad
from autoplace.planning.solve.demand import Demand
from autoplace.planning.solve.layout import Layout, lay_out

_MOST_SIZES = 4  # of blocks; leaving the largest out makes the copies in flight smaller


def lay_out_streaming(
    demand: Demand, budgets: Mapping[torch.device, Budget], pins: Mapping[int, torch.device], host: Budget | None
) -> Layout:
    accelerators = {device: budget for device, budget in budgets.items() if device != CPU}
    if not accelerators:
        return lay_out(demand, budgets, pins)
    candidates, busy = [unit for unit in demand.order if demand.residents[unit].frozen], demand.busy_components()
    idle = {unit for unit in candidates if demand.units[unit].component not in busy}
    layout = lay_out(demand, accelerators, pins)
    if idle and not layout.fits:
        lighter = demand.without([each.frozen * (unit in idle) for unit, each in enumerate(demand.residents)])
        layout = lay_out(lighter, accelerators, pins)
    loads, streamed, demand = [], list[int](), demand.on(layout.devices)
    for device in (*accelerators, CPU):
        load = demand.load(device, [each == device for each in layout.devices], budgets.get(device, host))
        if device == CPU:
            private = sum(demand.residents[unit].frozen - demand.residents[unit].mapped for unit in streamed)
            load = load._replace(weights=load.weights + private)
        else:
            here = [unit for unit in candidates if layout.devices[unit] == device]
            chosen = _choose(demand, load, [x for x in here if x in idle], [x for x in here if x not in idle])
            load = load._replace(weights=load.weights - _saving(demand, chosen))
            streamed += chosen
        loads += [load] if device != CPU or load.peak or streamed else []
    return Layout(layout.devices, loads, tuple(streamed))


def _choose(demand: Demand, load: DeviceLoad, idle: list[int], busy: list[int]) -> list[int]:
    """If nothing is enough, everything that helps."""
    if (short := -(load.free or 0)) <= 0:
        return []
    for base, pool in (([], idle), (idle, busy)):
        enough = []
        for largest in sorted({demand.residents[unit].frozen for unit in pool}, reverse=True)[:_MOST_SIZES]:
            spaced = _evenly_spaced([unit for unit in pool if demand.residents[unit].frozen <= largest])
            enough.append(next((base + each for each in spaced if _saving(demand, base + each) >= short), None))
        if fitting := [each for each in enough if each is not None]:
            return min(fitting, key=lambda each: sum(demand.residents[unit].frozen for unit in each))
    return idle + busy if _saving(demand, idle + busy) > 0 else []


def _evenly_spaced(units: list[int]) -> Iterator[list[int]]:
    """Resident blocks come before each streamed one, and hide its upload. The last stays for backward."""
    for count in range(1, len(units) + 1):
        yield [units[(step + 1) * len(units) // count - 1] for step in range(count)]


def _saving(demand: Demand, streamed: list[int]) -> int:
    """The streamed bytes, less the copies in flight: the blocks of one recomputation, and the next."""
    sizes = sorted((demand.residents[unit].frozen for unit in streamed), reverse=True)
    regions = demand.profile.recomputed_together if demand.profile else []
    in_use = max((len(region.intersection(streamed)) for region in regions if len(region) > 1), default=1)
    narrowed_again = sizes[:1] if any(demand.residents[unit].is_cast for unit in streamed) else []
    return sum(sizes) - sum(sizes[: max(in_use, 1) + 1]) - sum(narrowed_again)
