"""One device's schedule: it follows the program, and advises the card what to copy next.

Python runs ahead of the device, so the real time says nothing about when a copy will run. The schedule keeps a clock
of its own instead, from each operator's estimated cost, with the moments at which the two links become free.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable, Mapping, Sequence

from autoplace.paging.page import HERE, OUT, Page
from autoplace.paging.schedule.costs import seconds_to_make
from autoplace.paging.schedule.cursor import Cursor
from autoplace.paging.schedule.recording import Recording
from autoplace.paging.schedule.victims import Victims, distance
from autoplace.paging.schedule.wanted import Wanted
from autoplace.transfer.speeds import Speeds

_CAUTION = 0.8  # compute is taken to be this much shorter than estimated, so that uploads start early
_SOON = 3  # a page that is due within so many operators is not worth listing as a victim
_RENEWAL_CREDIT = 64  # the pages and slots that each operator earns for renewing the dues
_SAME_SIZES = 32  # operators of the recorded size, after which a batch is taken to be of that size
_HEADROOM_KEPT = 0.9  # after each lap
_EARLY_IN_TURN, _MOSTLY = 0.25, 0.7  # an upload may start in the first part of a turn, or if so much of it fits
_DOWNLOADED_FOR_A_PREFETCH = 1 / 8  # of its bytes
_LAPS = 2  # of uploads, each as large as all pages, after which an anchored weight that was not used counts as idle

Pages = list[Page | None]


class Schedule:
    def __init__(self, pages: Mapping[int, Page], rates: Speeds) -> None:
        self.rates, self._pages = rates, pages
        self.is_stale = True  # the dues must be worked out afresh
        self.leaving_bytes = self.copies_awaited = 0
        self.now = self.computing = 0.0  # the clock, and the part of it that was compute
        self.aftermath = 0.0  # the seconds of unrecorded operators that are expected to follow the current one
        self._up_free = self._down_free = 0.0
        self._turn = self._turn_began = self._computed_before_turn = 0.0  # the length of the last, if cards take turns
        self._pace = self.growth = 1.0  # this batch's seconds and bytes, over the recorded one's
        self._same_sizes = self._credit = self._renewed_at = 0
        self._victims, self._wanted = Victims(), Wanted()
        self._leaving: dict[Page, None] = {}  # chosen to leave and copied out, but still on the device
        self._early: set[Page] = set()  # prefetched, and not used yet
        self.headroom = 0  # the bytes that prefetches leave free, since new tensors have pushed earlier ones out again
        self._start_recording()

    def _start_recording(self) -> None:
        self.recording = Recording()
        self.cursor = Cursor(self.recording)
        self._renewed_at = self._lap_bytes = 0
        self._laps = collections.deque([0], maxlen=_LAPS + 1)  # the positions at which they began
        for page in self._pages.values():
            page.born = page.last_use = 0
            page.last_slot, page.due = -1, None

    # Following the program

    @property
    def is_repeating(self) -> bool:
        """Whether it has been through its pages at least once, and does again what it did before."""
        return len(self._laps) > 1 and not self.cursor.is_lost

    def begin(self, code: int, is_landmark: bool, seconds: float) -> tuple[int | None, int | None]:
        """An operator is about to run. Returns its recorded position, and the bytes that it made there."""
        if self.is_stale and not self.recording.is_whole():
            self._start_recording()
        recording, cursor = self.recording, self.cursor
        position = cursor.find(code, is_landmark)
        self._credit, self.aftermath = self._credit + _RENEWAL_CREDIT, 0.0
        if self.is_stale or cursor.has_jumped or len(self._victims) > 4 * len(self._pages) + 1024:
            self._renew()
        if position is None:
            return None, None
        if position >= self._renewed_at:
            self._renew()
        index = position - recording.start
        if seconds and (recorded := recording.seconds[index]) > 0:
            self._pace = seconds / recorded
        self.aftermath = self._pace * (recording.clock[index + 1] - recording.clock[index] - recording.seconds[index])
        return position, recording.made[index]

    def pass_time(self, seconds: float) -> None:
        """Operators that use no page have run since the last recorded one."""
        self.now += seconds
        self.computing += seconds
        self.recording.clock[-1] += seconds

    def begin_turn(self, idle: float) -> None:
        """Another card has sent a tensor, for which this one has waited so many seconds."""
        self.now += idle
        self.recording.clock[-1] += idle
        self._turn, self._turn_began = self.computing + idle - self._computed_before_turn, self.now
        self._computed_before_turn = self.computing
        self._up_free = min(self._up_free, self.now)  # the tensor came in behind all uploads

    def expect_wait(self, arrival: float) -> float:
        """The current operator's pages arrive then. Returns its wait, by which the next turn is late too."""
        wait = max(arrival - self.now, 0.0)
        self._turn_began += wait
        return wait

    def end(self, code: int, position: int | None, seconds: float, made: int, used: Pages, grown: Pages) -> None:
        """The operator has run, and `used` are its operands and results. Each is now due where its counterpart was.

        So are the pages that have `grown` up meanwhile, if as many did last time.
        """
        recording, pages = self.recording, used + grown
        recording.add(code, seconds, made, pages)
        self.now += seconds
        self.computing += seconds
        # Not among its own seconds, which set the pace: a product with little arithmetic would seem to have shrunk.
        self.pass_time(seconds_to_make(made, self.rates))
        next_uses: Sequence[int] = ()
        if position is not None and position >= recording.start:
            next_uses = recording.next_uses_at(position)
            self._note_growth(made, recording.made[position - recording.start])
        if len(next_uses) != len(pages):
            known = next_uses[: len(used)] if len(next_uses) >= len(used) else ()
            next_uses = [*known, *[0] * (len(pages) - len(known))]
        soon = (position or 0) + _SOON
        for page, next_use in zip(pages, next_uses, strict=True):
            if page is not None and page.state is HERE:
                self._early.discard(page)
                if page in self._leaving:
                    self._stays(page)
                if next_use:
                    page.due, page.is_needed = abs(next_use) - 1, next_use > 0
                    if page.due <= soon:
                        self._victims.discard(page)
                        continue
                else:
                    page.due = None
                self._victims.add(page)

    def _note_growth(self, made: int, recorded: int) -> None:
        if made == recorded:
            self._same_sizes += made > 0
            if self._same_sizes > _SAME_SIZES:
                self.growth = 1.0
        elif made and recorded:
            self.growth, self._same_sizes = max(made / recorded, 1.0), 0

    def _renew(self) -> None:
        """Predict each page's next use again. This scans all pages, so it waits until enough operators have paid."""
        recording, cursor = self.recording, self.cursor
        position = None if cursor.position is None else max(cursor.position - 1, recording.start)
        cost = len(self._pages) + (0 if position is None else recording.slots_from(position) // 8)
        if self._credit < cost and not self.is_stale:
            return
        self._credit = min(max(self._credit - cost, 0), 8 * cost)
        if position is not None:
            first_slots = recording.first_slots(position)
            for page in self._pages.values():
                self._renew_due(page, position, first_slots.get(page.name))
        cursor.jumped, cursor.has_jumped, self._renewed_at = 0, False, recording.end
        self._leaving = {page: None for page in self._leaving if page.state is HERE and page.copy is not None}
        self.leaving_bytes = sum(page.nbytes for page in self._leaving)
        self._victims.rebuild(x for x in self._pages.values() if x.state is HERE and x not in self._leaving)
        self._wanted = Wanted()
        for page in self._pages.values():
            if page.state is OUT:
                self._want(page)
        self.is_stale = False

    def _renew_due(self, page: Page, position: int, first_slot: int | None) -> None:
        """An old page is due where it was used itself. A young one, such as an activation, follows its counterpart."""
        if page.due is not None and (page.born >= position or not self.cursor.has_jumped):
            page.due = min(page.due + self.cursor.jumped, self.recording.end)
            if page.due >= position:
                return
        page.due = None if first_slot is None else self.recording.position_of(first_slot)
        page.is_needed = True

    # What the card has done

    def add(self, page: Page) -> None:
        page.born = page.last_use = self.recording.end
        self._victims.add(page)

    def relist(self, page: Page) -> None:
        """The page is on the device, and its role has changed."""
        self._victims.add(page)

    def remove(self, page: Page) -> None:
        self.recording.note_death(page)
        self.forget(page)

    def forget(self, page: Page) -> None:
        """The page will not be moved again."""
        if page.state is OUT:
            self._wanted.discard(page)
        if page in self._leaving:
            self._stays(page)
        self._victims.discard(page)
        self._early.discard(page)
        page.due = None

    def fetched(self, page: Page, lap: int) -> None:
        """`lap` is the bytes of all the device's pages."""
        self._lap_bytes += page.nbytes
        if self._lap_bytes >= lap:
            self._laps.append(self.recording.end)
            self._lap_bytes, self.headroom = 0, int(self.headroom * _HEADROOM_KEPT)
        self._wanted.discard(page)
        page.returns += 1
        page.ready_at = self._up_free = max(self._up_free, self.now) + page.nbytes / self.rates.link
        page.last_use = max(page.last_use, self.recording.end - 1)
        self._victims.add(page)

    def prefetched(self, page: Page) -> None:
        self._early.add(page)

    def saved(self, page: Page) -> None:
        page.ready_at = self._down_free = max(self._down_free, self.now) + page.nbytes / self.rates.link

    def evicted(self, page: Page) -> None:
        self.await_copy(page)
        if page in self._early:
            self._early.remove(page)
            self.headroom += page.nbytes // 4
        if page in self._leaving:
            self._stays(page)
        self._victims.discard(page)
        self._want(page)

    def await_copy(self, page: Page) -> None:
        """Compute waits for the page's latest upload or download."""
        self.copies_awaited += 1
        if page.ready_at > self.now:
            self.now = page.ready_at

    def _want(self, page: Page) -> None:
        if page.due is not None and page.is_needed:
            self._wanted.add(page, page.due, self.recording.time_at(page.due), page.nbytes / self.rates.link)

    def _stays(self, page: Page) -> None:
        del self._leaving[page]
        self.leaving_bytes -= page.nbytes

    # Advice

    def victim(self, held: Collection[int], in_favour_of: Page | None = None) -> Page | None:
        """The page to evict now. For the sake of a prefetch, only one that is needed later and delays nothing."""
        best = self._best(held, is_needed=in_favour_of is None)
        first = next((page for page in self._leaving if page.key not in held), None)
        ready = [page for page in (first, best) if page is not None and self._can_go_at_once(page)]
        if not ready:
            return None if in_favour_of is not None else best if first is None else first
        page = max(ready, key=self._distance)
        if in_favour_of is not None and not self.is_needed_after(page, in_favour_of):
            return None
        return page

    def last_needed(self, pages: Iterable[Page], held: Collection[int]) -> Page | None:
        """Of those among some pages that may be evicted, the one that is needed last."""
        return max((x for x in pages if x.state is HERE and x.key not in held), key=self._distance, default=None)

    def is_needed_after(self, page: Page, other: Page) -> bool:
        return self._distance(page) > self._distance(other)

    def best_to_clear(self, rows: Iterable[list[Page]], in_favour_of: Page | None) -> list[Page]:
        """The row of pages that will be missed least. A prefetch may clear only what is needed later."""

        def merit(row: list[Page]) -> tuple[bool, float]:
            return all(page.copy is not None for page in row), min(map(self._distance, row)) / len(row) ** 0.5

        if in_favour_of is not None:
            rows = [row for row in rows if _is_quick_to_clear(row, in_favour_of)]
            rows = [row for row in rows if all(self.can_make_way(page, in_favour_of) for page in row)]
        return max(rows, key=merit, default=[])

    def can_make_way(self, page: Page, other: Page) -> bool:
        return page.due is None or self._distance(page) > 2 * max(
            self._distance(other) * (other.due is not None), _SOON
        )

    def page_to_save(self, held: Collection[int]) -> Page | None:
        """The next victim, to be copied out ahead of need. None if it would be wanted back before that is done."""
        page = self._best(held, is_needed=False)
        if page is None or self._distance(page) <= 4 * _SOON:
            return None
        self._victims.discard(page)
        self._leaving[page] = None
        self.leaving_bytes += page.nbytes
        return page

    def page_to_prefetch(self, seconds: float) -> Page | None:
        """The page to upload now, if the link would be idle during the next `seconds` and cannot afford that."""
        position, is_in_turn = self.cursor.position, self.computing - self._computed_before_turn < 2 * self._turn
        if position is None or self.cursor.is_lost or (self._up_free > self.now + seconds and not is_in_turn):
            return None
        page = self._wanted.first(position)
        if page is None or (is_in_turn and not self._fits_in_turn(page)):
            return None
        lead = self._turn if is_in_turn else 0
        is_urgent = self._wanted.latest_start(_CAUTION * self._pace) <= self.recording.time_at(position) + lead
        return page if is_urgent else None

    def _fits_in_turn(self, page: Page) -> bool:
        """The next tensor from another card shares the link, and would wait behind an upload that ends too late."""
        start = max(self._up_free, self.now)
        is_first = start - self._turn_began < _EARLY_IN_TURN * self._turn
        return is_first or start + _MOSTLY * page.nbytes / self.rates.link <= self._turn_began + self._turn

    def upcoming(self) -> list[Page]:
        """The pages that are out, in the order in which they are expected to be used."""
        self._wanted.first(self.cursor.position or 0)
        return self._wanted.in_order()

    def _best(self, held: Collection[int], is_needed: bool) -> Page | None:
        """An anchored weight in use leaves only if its room `is_needed` now, and nothing has been chosen to leave."""
        cursor, now = self.cursor.position or 0, self.recording.end
        loose, anchored = self._victims.best(held, self._leaving, cursor, now)
        if anchored is None:
            return loose
        if anchored.due is None and anchored.last_use < self._laps[0]:  # such as an encoder's, after its work is done
            return anchored
        if not is_needed or self._leaving:
            return loose
        return anchored if loose is None or self._distance(loose) <= _SOON < self._distance(anchored) else loose

    def _can_go_at_once(self, page: Page) -> bool:
        return page.copy is not None and page.ready_at <= self.now

    def _distance(self, page: Page) -> int:
        return distance(page, self.cursor.position or 0, self.recording.end)


def _is_quick_to_clear(row: list[Page], in_favour_of: Page) -> bool:
    """Small activations settle in every gap, so a row without any may not exist."""
    return sum([page.nbytes for page in row if page.copy is None]) <= _DOWNLOADED_FOR_A_PREFETCH * in_favour_of.nbytes
