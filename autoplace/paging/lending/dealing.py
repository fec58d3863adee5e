"""Deals a model's blocks to the cards, by an estimate of a step's time. The first card is home.

Blocks go either in runs, so that little crosses, or in turns. Turns let one card recompute while another runs backward,
and keep all links busy when each card still has to page.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from autoplace.transfer.speeds import Speeds

_SHARES = 16  # the home card's share is tried in so many steps
_FIXED_COST = 1e-3  # seconds of Python, for a turn and for paging a block
_PER_MODULE = 1e-4  # seconds of Python for one pass, on a fast host
_EXPOSED = 0.1  # of the copies from the host, is taken to delay the step although compute could hide them


class Load(NamedTuple):
    """One block."""

    flops: float  # of its forward
    nbytes: float  # that it keeps on its card
    modules: int = 1


class Work(NamedTuple):
    blocks: Sequence[Load]
    crossing: int  # the bytes that pass from one block to the next
    backward: float  # in multiples of forward; 0 for inference
    recomputes: bool

    @property
    def passes(self) -> float:
        return 1 + self.backward + self.recomputes


class Offer(NamedTuple):
    room: float  # bytes, for these blocks
    speeds: Speeds


def best_deal(work: Work, offers: Sequence[Offer]) -> list[int]:
    """For each block, a position in `offers`. Later offers are the first to be left out."""

    def cost(deal: list[int]) -> tuple[float, float]:
        """Of those that take as long, the one whose fullest card has most to spare."""
        fullest = max(load - offer.room for load, offer in zip(_loads(deal, work, offers), offers, strict=True))
        return float(f"{seconds_of(deal, work, offers):.9g}"), fullest

    return min(_deals(work, offers), key=cost)


def is_bound_by_python(work: Work, home: Offer) -> bool:
    """Whether one card would wait for Python, copies and all. An operator on a borrowed card takes Python longer."""
    python = _PER_MODULE * work.passes * sum(block.modules for block in work.blocks)
    return seconds_of([0] * len(work.blocks), work, [home]) < python


def seconds_of(deal: Sequence[int], work: Work, offers: Sequence[Offer]) -> float:
    forward = [block.flops / offers[card].speeds.flops for block, card in zip(work.blocks, deal, strict=True)]
    trips, compute = 2 if work.backward else 1, work.passes * sum(forward)
    cuts = [(offers[a], offers[b]) for a, b in itertools.pairwise([0, *deal, 0]) if a != b]
    compute += trips * sum(work.crossing / a.speeds.link + work.crossing / b.speeds.link for a, b in cuts)
    turns = max(len(cuts) - len({0, *deal}), 0)
    compute += trips * turns * _FIXED_COST
    if work.recomputes:
        neighbours = zip(itertools.pairwise(deal), itertools.pairwise(forward), strict=True)
        compute -= sum(min(own, work.backward * later) for (a, b), (own, later) in neighbours if a != b)
    missing = [max(load - x.room, 0) for load, x in zip(_loads(deal, work, offers), offers, strict=True)]
    copies = [trips * nbytes / offer.speeds.link for nbytes, offer in zip(missing, offers, strict=True)]
    paged_blocks = len(deal) * sum(missing) / max(sum(block.nbytes for block in work.blocks), 1)
    exposed = _EXPOSED * sum(copies) + trips * paged_blocks * _FIXED_COST
    return max(compute, max(copies) if turns else sum(copies)) + exposed


def _loads(deal: Sequence[int], work: Work, offers: Sequence[Offer]) -> list[float]:
    loads = [0.0] * len(offers)
    for block, card in zip(work.blocks, deal, strict=True):
        loads[card] += block.nbytes
    return loads


def _deals(work: Work, offers: Sequence[Offer]) -> Iterator[list[int]]:
    sizes = [max(block.nbytes, 1) for block in work.blocks]
    yield [0] * len(sizes)
    for count in range(2, len(offers) + 1):
        rooms = [max(offer.room, 1) for offer in offers[1:count]]
        for home in (*(step / _SHARES for step in range(_SHARES)), 1 / count):
            shares = [home, *((1 - home) * room / sum(rooms) for room in rooms)]
            yield _in_runs(sizes, shares)
            yield _in_turns(sizes, shares)


def _in_runs(sizes: Sequence[float], shares: Sequence[float]) -> list[int]:
    total = sum(sizes)
    bounds = [total * share for share in itertools.accumulate(shares[:-1])]
    middles = (end - size / 2 for end, size in zip(itertools.accumulate(sizes), sizes, strict=True))
    return [sum(middle > bound for bound in bounds) for middle in middles]


def _in_turns(sizes: Sequence[float], shares: Sequence[float]) -> list[int]:
    """Each block goes to the card that is furthest behind its share."""
    deal, credits = [], [0.0] * len(shares)
    for size in sizes:
        credits = [credit + share * size for credit, share in zip(credits, shares, strict=True)]
        deal.append(credits.index(max(credits)))
        credits[deal[-1]] -= size
    return deal
