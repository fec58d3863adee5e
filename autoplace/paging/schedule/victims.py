"""The pages on a device, in the order in which they should leave.

The page that is due last goes first, which makes the fewest copies. A page that is not due anywhere is expected to
rest for twice as long as it has rested so far.

A frozen weight that has no copy is *anchored*: it leaves only when it is idle, or nothing else can. A step reads
all weights, so as many bytes must cross whichever of them stay. If the same ones always do, those need no RAM.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterable

from autoplace.paging.page import FROZEN, HERE, Page


class Victims:
    def __init__(self) -> None:
        self._loose, self._anchored = _Queue(), _Queue()

    def add(self, page: Page) -> None:
        """Enter a page, or enter it again after its due has changed."""
        own, other = (self._anchored, self._loose) if _is_anchored(page) else (self._loose, self._anchored)
        other.discard(page)
        own.add(page)

    def discard(self, page: Page) -> None:
        self._loose.discard(page)
        self._anchored.discard(page)

    def rebuild(self, pages: Iterable[Page]) -> None:
        pages = sorted(pages, key=lambda page: page.last_use)
        self._loose.rebuild([page for page in pages if not _is_anchored(page)])
        self._anchored.rebuild(list(filter(_is_anchored, pages)))

    def __len__(self) -> int:
        return len(self._loose) + len(self._anchored)

    def best(self, held: Collection[int], taken: Collection[Page], cursor: int, now: int) -> list[Page | None]:
        """The loose and the anchored page that should leave first. Each stays listed until it is out, or `taken`."""
        return [queue.best(held, taken, cursor, now) for queue in (self._loose, self._anchored)]


def _is_anchored(page: Page) -> bool:
    return page.copy is None and page.role is FROZEN


class _Queue:
    def __init__(self) -> None:
        # A heap, latest first. An entry is void once its page's due differs.
        self._due: list[tuple[int, int, Page]] = []
        self._resting: dict[Page, None] = {}  # those that are not due, longest unused first

    def add(self, page: Page) -> None:
        self._resting.pop(page, None)
        if page.due is None:
            self._resting[page] = None
        else:
            heapq.heappush(self._due, (-page.due, page.number, page))

    def discard(self, page: Page) -> None:
        self._resting.pop(page, None)

    def rebuild(self, pages: list[Page]) -> None:
        """`pages` are in the order of their last use."""
        self._resting = {page: None for page in pages if page.due is None}
        self._due = [(-page.due, page.number, page) for page in pages if page.due is not None]
        heapq.heapify(self._due)

    def __len__(self) -> int:
        return len(self._due) + len(self._resting)

    def best(self, held: Collection[int], taken: Collection[Page], cursor: int, now: int) -> Page | None:
        """The page that is needed last."""
        due = self._latest_due(held, taken)
        resting = next((page for page in self._resting if page.key not in held), None)
        if due is None or resting is None:
            return resting if due is None else due
        return resting if distance(resting, cursor, now) > distance(due, cursor, now) else due

    def _latest_due(self, held: Collection[int], taken: Collection[Page]) -> Page | None:
        heap, set_aside, found = self._due, [], None
        while heap and found is None:
            negated_due, _, page = heap[0]
            if page.due != -negated_due or page.state is not HERE or page in taken:
                heapq.heappop(heap)
            elif page.key in held:
                set_aside.append(heapq.heappop(heap))
            else:
                found = page
        for entry in set_aside:
            heapq.heappush(heap, entry)
        return found


def distance(page: Page, cursor: int, now: int) -> int:
    """In how many operators the page is expected to be used."""
    return 2 * (now - page.last_use) if page.due is None else page.due - cursor
