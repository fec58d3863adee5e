"""Deals checkpointed blocks out to the cards in turns, where that makes a training step faster than one cut.

With turns, one card recomputes while another runs backward. Short turns send more bytes between the cards, and long
ones hold more activations. So each length is tried, and the fastest layout that fits is kept.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch

from autoplace.hardware.devices import CPU
from autoplace.planning.budgets import Budget
from autoplace.planning.settings import Settings
from autoplace.planning.solve.demand import Demand
from autoplace.planning.solve.layout import Layout
from autoplace.planning.solve.step_time import Estimate, MachineSpeeds, estimate_step, machine_of
from autoplace.planning.solve.turns import Turn, turns_of

_TURN_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)  # in pieces
_WORTH_IT = 0.95  # of one cut's time; a smaller gain is within the estimate's error
_AS_FAST = 1.01  # of the best time, within which the layout that needs least memory wins
_TOWARD_THE_FASTEST = (0.2, 0.4, 0.6, 0.8)  # parts of the slower cards' shares
_MOST_TRIES = 4

Piece = list[int]  # units that stay together, since a region or a tie joins them
Shares = dict[torch.device, float]  # of the pieces' weights, in the order in which the cards take turns


class Timed(NamedTuple):
    layout: Layout
    estimate: Estimate

    @property
    def seconds(self) -> float:
        return self.estimate.seconds


class Timing(NamedTuple):
    chosen: Timed
    one_cut: Timed
    basis: str


def may_alternate(demand: Demand, one_cut: Layout) -> bool:
    """Whether this is a checkpointed training step that runs wholly on cards, of which there are several."""
    if demand.profile is None or one_cut.streamed or not one_cut.fits:
        return False
    on_host = any(one_cut.devices[unit] == CPU for unit in demand.profile.order)
    cards = sum(load.device != CPU for load in one_cut.loads)
    return cards > 1 and not on_host and bool(turns_of(demand.profile.regions, one_cut.devices))


def time_layouts(
    demand: Demand, one_cut: Layout, budgets: Mapping[torch.device, Budget], pins: Collection[int], settings: Settings
) -> Timing | None:
    """`pins` are the tie groups that must stay where they are. None if the speeds cannot be known."""
    assert demand.profile is not None, "`may_alternate` comes first"
    machine = machine_of(budgets, demand.profile, settings)
    if machine is None:
        return None
    plain = Timed(one_cut, estimate_step(demand.on(one_cut.devices), one_cut, machine))
    found = list(_Dealer(demand, one_cut, budgets, pins, machine).layouts()) if settings.alternate else []
    faster = [each for each in found if _is_surely_faster(each.estimate, plain.estimate)]
    if not faster:
        return Timing(plain, plain, machine.basis)
    best = min(each.seconds for each in faster)
    as_fast = [each for each in faster if each.seconds <= _AS_FAST * best]
    return Timing(min(as_fast, key=lambda each: (each.layout.ahead, each.seconds)), plain, machine.basis)


def _is_surely_faster(one: Estimate, other: Estimate) -> bool:
    return one.seconds < _WORTH_IT * other.seconds and one.with_slow_python < _WORTH_IT * other.with_slow_python


class _Dealer:
    def __init__(
        self,
        demand: Demand,
        one_cut: Layout,
        budgets: Mapping[torch.device, Budget],
        pins: Collection[int],
        machine: MachineSpeeds,
    ) -> None:
        self._demand, self._one_cut, self._budgets, self._machine = demand, one_cut, budgets, machine
        self._regions = demand.profile.regions if demand.profile else []
        self._pieces = _pieces(demand, pins)
        self._piece_of = {unit: index for index, piece in enumerate(self._pieces) for unit in piece}
        self._tried: set[tuple[torch.device, ...]] = set()
        self._sizes = [max(sum(demand.residents[unit].weights for unit in piece), 1) for piece in self._pieces]

    def layouts(self) -> Iterator[Timed]:
        """Those that fit, for each way to share the pieces and each length of a turn."""
        for shares in self._ways_to_share():
            for length in _TURN_LENGTHS:
                if len(shares) > 1 and length * len(shares) < len(self._pieces):
                    yield from self._shortened_to_fit(shares, length)

    def _ways_to_share(self) -> Iterator[Shares]:
        """One cut's shares, which fill the cards evenly; equal ones; and then ever more for the fastest card."""
        cards = self._machine.cards
        as_in_one_cut = dict.fromkeys(cards, 0.0)
        for piece, size in zip(self._pieces, self._sizes, strict=True):
            as_in_one_cut[self._one_cut.devices[piece[0]]] += size / sum(self._sizes)
        equal = dict.fromkeys(cards, 1 / len(cards))
        yield from ({card: share for card, share in as_in_one_cut.items() if share}, equal)
        fastest = max(cards, key=lambda card: cards[card].flops)
        slower = [card for card in cards if cards[card].flops < cards[fastest].flops]
        for part in _TOWARD_THE_FASTEST if slower else ():
            shifted = equal | {card: (1 - part) * equal[card] for card in slower}
            yield shifted | {fastest: equal[fastest] + part * len(slower) / len(cards)}

    def _shortened_to_fit(self, shares: Shares, length: int) -> Iterator[Timed]:
        """Shorten the turns that overfill their card, and try again.

        Backward frees each region's input as it goes, so the first blocks have room for longer turns than the last.
        """
        lengths = [length] * len(self._pieces)
        for _ in range(_MOST_TRIES):
            devices = self._deal(shares, lengths)
            if tuple(devices) in self._tried:
                return
            self._tried.add(tuple(devices))
            exact, turns = self._demand.on(devices), turns_of(self._regions, devices)
            longest = max((len(turn.regions) for turn in turns), default=1)
            ahead = self._most_ahead(exact, devices, longest)
            if ahead:
                layout = self._layout(exact, devices, ahead)
                yield Timed(layout, estimate_step(exact, layout, self._machine))
            if ahead == longest:
                return
            peaks = exact.recomputing_early(devices, longest).peaks_during(turns, devices)
            for turn, peak in zip(turns, peaks, strict=True):
                if peak > self._budgets[turn.device].nbytes:
                    for index in self._pieces_of(turn):
                        lengths[index] = max(min(lengths[index], len(self._pieces_of(turn))) - 1, 1)

    def _most_ahead(self, exact: Demand, devices: list[torch.device], longest: int) -> int:
        """A card that lacks the room for a whole turn may still recompute a part of it early. 0 if nothing fits."""
        counts = range(1, longest + 1)
        return bisect.bisect(counts, False, key=lambda ahead: not self._layout(exact, devices, ahead).fits)

    def _pieces_of(self, turn: Turn) -> set[int]:
        return {self._piece_of[unit] for region in turn.regions for unit in region.units if unit in self._piece_of}

    def _deal(self, shares: Shares, lengths: list[int]) -> list[torch.device]:
        """Each card has one turn in a round, and takes pieces until it has its share of all that have been dealt.

        `lengths` gives, for each piece, how long the turns of its round may be. Other units stay as in one cut.
        """
        devices, taken = list(self._one_cut.devices), dict.fromkeys(shares, 0)
        last_card, start = list(shares)[-1], 0
        while start < len(self._pieces):
            length = min(lengths[start : start + lengths[start] * len(shares)])
            end = min(start + length * len(shares), len(self._pieces))
            dealt = sum(taken.values()) + sum(self._sizes[start:end])
            for card, share in shares.items():
                while start < end and (card == last_card or taken[card] + self._sizes[start] / 2 <= share * dealt):
                    taken[card] += self._sizes[start]
                    for unit in self._pieces[start]:
                        devices[unit] = card
                    start += 1
        return devices

    def _layout(self, exact: Demand, devices: list[torch.device], ahead: int) -> Layout:
        early = exact.recomputing_early(devices, ahead)
        loads = [
            early.load(load.device, [each == load.device for each in devices], self._budgets.get(load.device))
            for load in self._one_cut.loads
        ]
        return Layout(devices, loads, ahead=ahead)


def _pieces(demand: Demand, pins: Collection[int]) -> list[Piece]:
    """The stretch from the first recomputed region to the last, cut wherever that parts no region and no tie.

    A unit between two regions goes with the one before it.
    """
    assert demand.profile is not None
    chain = list(dict.fromkeys(demand.groups[unit] for unit in demand.order if demand.groups[unit] not in pins))
    position = dict(zip(chain, itertools.count()))
    spans = []
    for region in demand.profile.regions:
        positions = [position[demand.groups[unit]] for unit in region.units if demand.groups[unit] in position]
        if region.begins is not None and positions:
            spans.append((min(positions), max(positions)))
    starts, end = [], -1
    for first, last in sorted(spans):
        if first > end:
            starts.append(first)
        end = max(end, last)
    members: dict[int, list[int]] = {}
    for unit, group in enumerate(demand.groups):
        members.setdefault(group, []).append(unit)
    bounds = itertools.pairwise([*starts, end + 1])
    return [[unit for group in chain[start:stop] for unit in members[group]] for start, stop in bounds]
