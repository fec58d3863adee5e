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
from autoplace.planning.solve.turns import turns_of
from autoplace.transfer import speeds

_KERNEL_SECONDS = 2e-6  # the least that one takes
_OPERATOR_SECONDS = 12e-6  # of Python's time, with the operator's share of the modules and of autograd
_TURN_SECONDS = 5e-4  # of Python's time, for the copies into a turn and out of it
_ALIKE = 1.1  # measurements within this factor are taken for one, so that noise does not change a plan
_LARGER_THAN_A_CACHE = 128 << 20
_LARGE_SIDE = 4096


class CardSpeed(NamedTuple):
    flops: float  # a second, in 16 bits
    memory: float  # bytes a second, read and written

    def seconds(self, effort: Effort) -> float:
        return effort.flops / self.flops + effort.nbytes / self.memory + effort.kernels * _KERNEL_SECONDS


class Machine(NamedTuple):
    cards: dict[torch.device, CardSpeed]
    crossing: float  # bytes a second from one card to another
    basis: str


_measured: dict[tuple[object, ...], Machine] = {}  # once for the process, so that equal calls give equal plans


def machine_of(budgets: Mapping[torch.device, Budget], profile: Profile, settings: Settings) -> Machine | None:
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
        return Machine(dict.fromkeys(cards, CardSpeed(in_16_bits, in_16_bits / FLOPS_PER_BYTE)), link / 2, basis)
    key = (*cards, product.dtype)
    if not set(cards) <= set(accelerators()) or rank_variable("WORLD_SIZE", default=1) > 1:
        return None
    if key not in _measured:
        room = min(_LARGER_THAN_A_CACHE, *(budgets[card].nbytes // 4 for card in cards))
        with contextlib.suppress(torch.OutOfMemoryError):
            _measured[key] = _measure(cards, product.dtype, max(room, 1))
    return _measured.get(key)


def _measure(cards: list[torch.device], dtype: torch.dtype, room: int) -> Machine:
    """On large samples. The model's own may be so small that they would only show the time of a launch."""
    product = speeds.Product(dtype, _LARGE_SIDE, _LARGE_SIDE, _LARGE_SIDE)
    flops = _levelled([speeds.flops_per_second(card, product, room) for card in cards])
    memory = _levelled([2 * speeds.bytes_per_second(card, card, room) for card in cards])
    pairs = itertools.permutations(cards, 2)
    crossing = min(speeds.bytes_per_second(source, target, max(room // 4, 1)) for source, target in pairs)
    rates = " and ".join(dict.fromkeys(f"{each / 1e12:.3g}" for each in flops))
    return Machine(
        {card: CardSpeed(flops[i] * slowness(dtype), memory[i]) for i, card in enumerate(cards)},
        crossing,
        f"measured speeds: {crossing / 1e9:.3g} GB/s between the cards, {rates} TFLOPS",
    )


def _levelled(rates: list[float]) -> list[float]:
    return [min(rates)] * len(rates) if max(rates) < _ALIKE * min(rates) else rates


def step_seconds(demand: Demand, layout: Layout, machine: Machine) -> float:
    """Forward, backward and the optimizer's step. `demand` must be exact for the layout.

    The cards work one at a time, but for early recomputation. Python queues their work, and may be the slower.
    """
    assert demand.profile is not None, "a step's time comes from its example"
    recording = demand.profile.recordings[0]
    on_cards, on_host = 0.0, 0.0
    for effort, unit in recording.efforts_by_unit(layout.devices):
        on_cards += machine.cards[layout.devices[unit]].seconds(effort)
        on_host += effort.operators * _OPERATOR_SECONDS
    for card in machine.cards:
        on_cards += demand.received([each == card for each in layout.devices]) / machine.crossing

    turns = turns_of(recording.regions, layout.devices)
    on_host += len(turns) * _TURN_SECONDS
    for earlier, later in itertools.pairwise(turns):
        early = earlier.regions[-layout.ahead :]
        if later.follows_previous and not any(region.stops_the_host for region in early):
            recomputing = _seconds(machine.cards[earlier.device], (region.recomputation for region in early))
            beside = _seconds(machine.cards[later.device], (x.backward for x in later.regions[: layout.ahead]))
            on_cards -= min(recomputing, beside)
    return max(on_cards, on_host) + _optimizer_seconds(demand, layout, machine)


def _seconds(card: CardSpeed, efforts: Iterable[Effort]) -> float:
    return sum(map(card.seconds, efforts))


def _optimizer_seconds(demand: Demand, layout: Layout, machine: Machine) -> float:
    """The cards step side by side, each bound by its memory."""
    seconds = dict.fromkeys(machine.cards, 0.0)
    for resident, device in zip(demand.residents, layout.devices, strict=True):
        # One pass reads the gradient, and reads and writes the weight and its state. Unfused, it takes about three.
        passes = 3 if resident.workspace else 1
        seconds[device] += passes * (3 * resident.gradients + 2 * resident.optimizer) / machine.cards[device].memory
    return max(seconds.values())
