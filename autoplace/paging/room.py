"""Making room on a card, and filling it ahead of need, as its schedule advises.

Room is made ahead, to a budget a little below the capacity, because an out-of-memory error is a poor signal: cuDNN
swallows it and keeps a slower algorithm, and each one empties torch's cache.

Room in sum may not be room in one piece. So a large page that returns takes the block of a page of its own size if it
can, and otherwise a row of neighbours leaves for it.

Whoever calls these functions holds the ledger's lock.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator

import torch

from autoplace.paging import segments
from autoplace.paging.card import Card
from autoplace.paging.host import HostIsFull
from autoplace.paging.page import HERE, Page

_PAUSE = 32  # operators without a prefetch after one has failed, since the same one would fail again
_SHORT_PAUSE = 4  # after no piece was found for one, since looking takes as long as several operators
_LEAD = 0.1  # of the budget: how much is copied out before its room is needed
_FOR_A_LIBRARY = 1 << 30
_BYTES_PER_LOOK = 128 << 10  # for each page

Held = Collection[int]  # the keys of the pages that must stay


def make(card: Card, nbytes: int, held: Held) -> None:
    """Evict until `nbytes` more are within the budget, or until the schedule offers no more pages."""
    while card.room < nbytes:
        page = card.schedule.victim(held)
        if page is None:
            return
        try:
            card.evict(page)
        except HostIsFull:
            card.schedule.is_stale = True
            if not _relieve_host(card):
                return  # the budget is soft, so the operator may still fit


def force(card: Card, nbytes: int, held: Held) -> bool:
    """Evict `nbytes`, or as much as can go, whatever the budget says. False if nothing could go.

    Raises:
        HostIsFull: Pages could have gone, but the host had no room for any.
    """
    before, host_was_full = card.resident, False
    for page in _all_victims(card, held):
        try:
            card.evict(page)
        except HostIsFull:
            host_was_full = True
        if before - card.resident >= nbytes:
            break
    if host_was_full and before == card.resident and not _relieve_host(card):
        raise HostIsFull
    return host_was_full or before > card.resident


def leave_to_driver(card: Card, held: Held) -> None:
    """Free memory for a library that allocates for itself."""
    nbytes = min(_FOR_A_LIBRARY, card.budget // 8)
    make(card, nbytes, held)
    card.capacity.empty_cache()
    if card.capacity.nbytes - card.capacity.reserved() < nbytes:  # it is in fragments
        clear(card, held)
        card.capacity.empty_cache()


def clear_a_piece(card: Card, nbytes: int, held: Held) -> bool:
    """Evict the pages that keep the allocator from having `nbytes` in one piece. False if none could be named."""
    in_the_way = segments.pages_in_the_way(card.device, nbytes, _movable(card, held))
    _evict_each(card, in_the_way)
    return bool(in_the_way)


def clear(card: Card, held: Held) -> None:
    """Evict every page that the host can take. One small tensor can keep a large segment in use."""
    _evict_each(card, _movable(card, held))


def fetch_now(card: Card, page: Page, held: Held) -> None:
    """An operator needs it. Room for it has not been made yet."""
    if card.room < page.nbytes and (twin := _twin_for(card, page, held)) is not None:
        card.evict(twin)
    else:
        make(card, page.nbytes, held)
        find_a_piece(card, page.nbytes, held)
    card.fetch(page)


def find_a_piece(card: Card, nbytes: int, held: Held, in_favour_of: Page | None = None) -> bool:
    """See that the allocator has `nbytes` in one piece, before it fails and empties its cache. False if not."""
    if not is_worth_a_look(card, nbytes):
        return True
    rows = card.stretches.rows_to_clear(nbytes, card.occupants(), held)
    if rows is None:
        return True
    row = card.schedule.best_to_clear(rows, in_favour_of)
    _evict_each(card, row)
    if not row and in_favour_of is not None:
        card.next_prefetch = card.schedule.recording.end + _SHORT_PAUSE
    return bool(row)


def is_worth_a_look(card: Card, nbytes: int) -> bool:
    """Looking for a piece takes a pass over the pages, so it is kept for what takes far longer to upload."""
    return card.stretches.is_known and nbytes >= _BYTES_PER_LOOK * len(card.pages)


def look_ahead(card: Card, expected: int, seconds: float, held: Callable[[], Held]) -> None:
    """Start the copies that should run beside an operator which takes `seconds` and makes `expected` bytes."""
    try:
        is_pausing = 0 < card.next_prefetch - card.schedule.recording.end <= _PAUSE
        while not is_pausing and (page := card.schedule.page_to_prefetch(seconds)) is not None:
            card.schedule.headroom = min(card.schedule.headroom, int(_LEAD * card.budget))
            if not _without_delay(card, page, expected + card.schedule.headroom, held()):
                break
            card.fetch(page)
            card.schedule.prefetched(page)
        wanted = expected + card.schedule.headroom + _LEAD * card.budget
        while card.evictions and card.room + card.schedule.leaving_bytes < wanted:
            page = card.schedule.page_to_save(held())
            if page is None:
                break
            card.save(page)
    except HostIsFull:
        card.schedule.is_stale = True
    except torch.OutOfMemoryError:
        card.note_setback()
        card.lower_budget()
        card.next_prefetch = card.schedule.recording.end + _PAUSE


def _without_delay(card: Card, wanted: Page, expected: int, held: Held) -> bool:
    if card.room < wanted.nbytes + expected and (twin := _twin_for(card, wanted, held)) is not None:
        card.evict(twin)
        return True
    while card.room < wanted.nbytes + expected:
        page = card.schedule.victim(held, in_favour_of=wanted)
        if page is None:
            return False
        card.evict(page)
    return find_a_piece(card, wanted.nbytes, held, in_favour_of=wanted)


def _twin_for(card: Card, wanted: Page, held: Held) -> Page | None:
    """A page of the same size, whose block `wanted` can take. It has its copy, and is needed much later."""
    if wanted.nbytes <= card.nursery.largest // 2:
        return None
    twins = (page for page in card.by_size.get(wanted.nbytes, ()) if page.copy is not None)
    twin = card.schedule.last_needed(twins, held)
    return twin if twin is not None and card.schedule.can_make_way(twin, wanted) else None


def _movable(card: Card, held: Held) -> list[Page]:
    return [page for page in card.pages.values() if page.state is HERE and page.key not in held]


def _evict_each(card: Card, pages: list[Page]) -> None:
    """It stops when the host is full."""
    with contextlib.suppress(HostIsFull):
        for page in pages:
            card.evict(page)


def _all_victims(card: Card, held: Held) -> Iterator[Page]:
    """The schedule's choices, and then every other page that may go, those that were used longest ago first."""
    while (page := card.schedule.victim(held)) is not None:
        yield page
        if page.state is HERE and page() is not None:  # the host had no room for it, so it would be offered again
            break
    yield from sorted(_movable(card, held), key=lambda page: page.last_use)


def _relieve_host(card: Card) -> bool:
    """Release host memory whose bytes are in a file or on the device too. False if there was none."""
    if card.resting.relieve_host():
        return True
    twice = [x for x in card.pages.values() if x.state is HERE and x.copy is not None and x.copy.takes_memory]
    for page in twice:
        card.drop_copy(page)
    card.schedule.is_stale = True
    return bool(twice)
