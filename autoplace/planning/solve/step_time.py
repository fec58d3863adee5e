"""How long a training step takes under a layout, on cards of known speeds."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from autoplace.hardware.devices import CPU, accelerators, rank_variable
from autoplace.planning.budgets import Budget
from autoplace.planning.profile.run import Profile
from autoplace.planning.profile.work import FLOPS_PER_BYTE, Effort, slowness
from autoplace.planning.settings import Settings
from autoplace.planning.solve.demand import Demand
from autoplace.planning.solve.layout import Layout
from autoplace.planning.solve.turns import Turn, turns_of
from autoplace.transfer import speeds

_KERNEL_SECONDS = 2e-6  # the least that one takes
_OPERATOR_SECONDS = 25e-6  # of Python's time, with the operator's share of the modules and of autograd
_TURN_SECONDS = 5e-4  # of Python's time, for the copies into a turn and out of it
_SLOW_PYTHON = 1.5
_KERNELS_IN_A_STRETCH = 2048  # a driver queues about 1,024, and a unit is in both passes
_SHARPNESS = 6
_ALIKE = 1.1  # measurements within this factor are taken for one, so that noise does not change a plan
_LARGER_THAN_A_CACHE = 128 << 20
_LARGE_SIDE = 4096


class CardSpeed(NamedTuple):
    flops: float  # a second, in 16 bits
    memory: float  # bytes a second, read and written

    def seconds(self, effort: Effort) -> float:
        return effort.flops / self.flops + effort.nbytes / self.memory + effort.kernels * _KERNEL_SECONDS


class MachineSpeeds(NamedTuple):
    cards: dict[torch.device, CardSpeed]
    crossing: float  # bytes a second from one card to another
    basis: str


_measured: dict[tuple[object, ...], MachineSpeeds] = {}  # once for the process, so that equal calls give equal plans


def machine_of(budgets: Mapping[torch.device, Budget], profile: Profile, settings: Settings) -> MachineSpeeds | None:
    """From the speeds that were given, or else measured. None if they cannot be known.

    Replicas never measure, since DistributedDataParallel needs all of them to choose the same map.
    """
    cards = [device for device in budgets if device != CPU]
    product = profile.main_product()
    if product is None:
        return None
    if settings.speeds is not None:
        link, flops = settings.speeds
        in_16_bits = flops * slowness(product.dtype)
        basis = f"given speeds: {link / 1e9:.3g} GB/s over the link, {flops / 1e12:.3g} TFLOPS"
        # Consumer cards have no peer access, so a copy between two goes up one link and down the other.
        return MachineSpeeds(dict.fromkeys(cards, CardSpeed(in_16_bits, in_16_bits / FLOPS_PER_BYTE)), link / 2, basis)
    key = (*cards, product.dtype)
    if not set(cards) <= set(accelerators()) or rank_variable("WORLD_SIZE", default=1) > 1:
        return None
    if key not in _measured:
        room = min(_LARGER_THAN_A_CACHE, *(budgets[card].nbytes // 4 for card in cards))
        with contextlib.suppress(torch.OutOfMemoryError):
            _measured[key] = _measure(cards, product.dtype, max(room, 1))
    return _measured.get(key)


def _measure(cards: list[torch.device], dtype: torch.dtype, room: int) -> MachineSpeeds:
    """On large samples. The model's own may be so small that they would only show the time of a launch."""
    product = speeds.Product(dtype, _LARGE_SIDE, _LARGE_SIDE, _LARGE_SIDE)
    flops = _levelled([speeds.flops_per_second(card, product, room) for card in cards])
    memory = _levelled([2 * speeds.bytes_per_second(card, card, room) for card in cards])
    pairs = itertools.permutations(cards, 2)
    crossing = min(speeds.bytes_per_second(source, target, max(room // 4, 1)) for source, target in pairs)
    rates = " and ".join(dict.fromkeys(f"{each / 1e12:.3g}" for each in flops))
    return MachineSpeeds(
        {card: CardSpeed(flops[i] * slowness(dtype), memory[i]) for i, card in enumerate(cards)},
        crossing,
        f"measured speeds: {crossing / 1e9:.3g} GB/s between the cards, {rates} TFLOPS",
    )


def _levelled(rates: list[float]) -> list[float]:
    return [min(rates)] * len(rates) if max(rates) < _ALIKE * min(rates) else rates


class Estimate(NamedTuple):
    seconds: float
    with_slow_python: float  # the same on a slower processor, which can hide any gain on the cards


def estimate_step(demand: Demand, layout: Layout, machine: MachineSpeeds) -> Estimate:
    """Forward, backward and the optimizer's step. `demand` must be exact for the layout.

    The cards work one at a time, but for early recomputation. Python queues their work, and may be the slower.
    """
    assert demand.profile is not None, "a step's time comes from its example"
    record = demand.profile.recordings[0]
    efforts = {unit: Effort() for unit in demand.order}
    for effort, unit in record.efforts_by_unit(layout.devices):
        efforts[unit].add(effort)
    stretches = _stretches(efforts, layout, machine)
    one_at_a_time = sum(on_cards for on_cards, _ in stretches)
    received = sum(demand.received([each == card for each in layout.devices]) for card in machine.cards)
    turns = turns_of(record.regions, layout.devices)
    pace = 1 + (received / machine.crossing - _overlap(turns, layout.ahead, machine)) / one_at_a_time
    for_turns = len(turns) * _TURN_SECONDS / len(stretches)

    def total(python: float) -> float:
        passes = sum(_slower_of(pace * on_cards, python * (on_host + for_turns)) for on_cards, on_host in stretches)
        return passes + _optimizer_seconds(demand, layout, machine)

    return Estimate(total(1), total(_SLOW_PYTHON))


def _stretches(efforts: dict[int, Effort], layout: Layout, machine: MachineSpeeds) -> list[tuple[float, float]]:
    """The cards' seconds and Python's, for stretches of units. Python cannot run further ahead than one of those."""
    stretches, kernels = [(0.0, 0.0)], 0
    for unit, effort in efforts.items():
        if kernels >= _KERNELS_IN_A_STRETCH:
            stretches.append((0.0, 0.0))
            kernels = 0
        if effort.operators:
            on_cards, on_host = stretches[-1]
            on_cards += machine.cards[layout.devices[unit]].seconds(effort)
            stretches[-1] = on_cards, on_host + effort.operators * _OPERATOR_SECONDS
            kernels += effort.kernels
    return stretches


def _slower_of(first: float, second: float) -> float:
    """A little more than the larger if they are close, since each is then the slower for a part of the time."""
    return float((first**_SHARPNESS + second**_SHARPNESS) ** (1 / _SHARPNESS))


def _overlap(turns: list[Turn], ahead: int, machine: MachineSpeeds) -> float:
    """The seconds in which one card recomputes while another runs backward."""
    seconds = 0.0
    for earlier, later in itertools.pairwise(turns):
        early = earlier.regions[-ahead:]
        if later.follows_previous and not any(region.stops_the_host for region in early):
            recomputing = _seconds(machine.cards[earlier.device], (region.recomputation for region in early))
            beside = _seconds(machine.cards[later.device], (region.backward for region in later.regions[:ahead]))
            seconds += min(recomputing, beside)
    return seconds


def _seconds(card: CardSpeed, efforts: Iterable[Effort]) -> float:
    return sum(map(card.seconds, efforts))


def _optimizer_seconds(demand: Demand, layout: Layout, machine: MachineSpeeds) -> float:
    """The cards step side by side, each bound by its memory."""
    seconds = dict.fromkeys(machine.cards, 0.0)
    for resident, device in zip(demand.residents, layout.devices, strict=True):
        # One pass reads the gradient, and reads and writes the weight and its state. Unfused, it takes about three.
        passes = 3 if resident.workspace else 1
        seconds[device] += passes * (3 * resident.gradients + 2 * resident.optimizer) / machine.cards[device].memory
    return max(seconds.values())
