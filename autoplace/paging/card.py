"""One device under paging: what is on it, and moving one page. `room.py` decides which pages move.

The allocator is slow to ask, so the card adds up its pages, and only now and then measures the rest.

Whoever calls these methods holds the ledger's lock, unless a method says otherwise.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping

import torch

from autoplace._torch import storage_api
from autoplace.paging import segments
from autoplace.paging.arrivals import Arrivals, Place
from autoplace.paging.capacity import Capacity
from autoplace.paging.copier import Copier
from autoplace.paging.files.file_copy import FileCopy
from autoplace.paging.files.finder import source_of
from autoplace.paging.files.resting import Resting
from autoplace.paging.host import Host, HostPool
from autoplace.paging.nursery import Nursery
from autoplace.paging.page import HERE, OUT, Page
from autoplace.paging.readings import Reading
from autoplace.paging.schedule.costs import rates_of
from autoplace.paging.schedule.schedule import Schedule
from autoplace.paging.stalls import Stalls
from autoplace.text.progress import Progress
from autoplace.transfer.speeds import Speeds

_FIRST_SHARE = 0.97  # of the capacity, as the budget
_SECOND_SHARE = 0.92  # once the allocator has failed, since it does so again at each smaller step on the way
_LOWEST_SHARE = 0.7
_SHARE_STEP = 0.02
_HOPELESS_SHARE = 0.89
_MOST_HOMES = 3
_READINGS = 64  # the allocator is asked this often while a budget's worth is allocated
_PAGE_DISCOUNT = 32  # and so many times less often for pages, whose bytes are known
_PAGES = 8192  # a storage below this part of the capacity is not worth moving
_FOLLOWING = 64
_CLUTTER, _FINER = 0.3, 16  # with so much of the budget in no page, storages become pages that are so much smaller
_SMALLEST_PAGE, _ALWAYS_A_PAGE = 512, 1 << 20


class Card:
    def __init__(
        self, device: torch.device, limit: int | None, host: Host, resting: Resting, speeds: Mapping[str, float]
    ) -> None:
        self.device = device
        self.capacity = Capacity(device, limit)
        self.pages: dict[int, Page] = {}  # by number
        self.by_size: dict[int, dict[Page, None]] = {}
        self.nbytes = self.resident = 0  # of all its pages, and of those that are on the device
        self.nursery = Nursery()
        self.other = 0  # bytes of all else, when last measured
        self.budget = self.until_reading = 0
        self.smallest = 0  # the bytes from which a storage is a page
        self._ceiling = _ALWAYS_A_PAGE  # for that, lowered when small tensors fill the card
        self._clutter = 0  # bytes outside all pages that a closer look could not explain
        self.pointed_at = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()  # small ones that stay for good
        self.latest_use_of_evicted = -1  # a position of the schedule
        self.evictions = self.flops = 0
        self.bytes_read = self.scripts_own = 0  # from files, and what the script itself has sent here
        self.stalls: Stalls | None = None  # while a step is measured
        self.stretches = segments.Stretches(device)
        self.lacks_large_segments = False  # a large tensor has found room in sum, and no segment to hold it
        self.next_prefetch = 0  # a position of the schedule
        self.on_first_eviction: Callable[[Reading], None] = lambda reading: None
        self._share, self._host, self.resting, self._speeds = _FIRST_SHARE, host, resting, speeds
        self.arrivals = Arrivals()
        self._first_reads: Progress | None = None
        self.is_started = self._has_read_again = False
        self.measure()

    @property
    def rates(self) -> Speeds:
        return rates_of(self.device, self._speeds, self.capacity.nbytes)

    def start(self) -> None:
        """Get ready to move pages. Work that was queued before now is on streams that the copier has not seen."""
        torch.accelerator.synchronize(self.device.index)
        if not self.is_started:
            self.copier = Copier(self.device, HostPool(self._host, self.capacity.nbytes))
            self.resting.copiers[self.device.index] = self.copier
            self.schedule = Schedule(self.pages, self.rates)
            self.is_started = True
        self.capacity.read()
        self.capacity.enforce()

    def close(self) -> None:
        """Stop paging. Every page is on the device."""
        if self.is_started:
            self.copier.close()
        for page in self.pages.values():
            page.release_copy()
            page.forget_casts()
        if self.is_started:
            self.return_empty_slabs(after_weights_died=True)
        self.capacity.close()

    # Counting

    @property
    def room(self) -> int:
        return self.budget - self.resident - self.nursery.nbytes - self.other

    def reading(self) -> Reading:
        sizes = self.device, self.capacity.nbytes, self.budget, self.nbytes, self.nursery.nbytes, max(self.other, 0)
        if not self.is_started:
            return Reading(*sizes)
        traffic, schedule = (self.copier.uploaded, self.copier.downloaded, self.evictions), self.schedule
        position, expected = schedule.recording.end, schedule.cursor.position
        positions = position, 0 if expected is None else position - expected, self.latest_use_of_evicted
        seconds = schedule.now + self.copier.waited_for_files
        return Reading(*sizes, *traffic, *positions, seconds, self.flops, self.bytes_read, self.scripts_own)

    def measure(self) -> None:
        self.budget = int(self._share * self.capacity.nbytes)
        self.smallest = min(max(self.capacity.nbytes // _PAGES, _SMALLEST_PAGE), _ALWAYS_A_PAGE, self._ceiling)
        self.nursery.fit(self.budget)
        self.other = self.capacity.allocated() - self.resident - self.nursery.nbytes
        self.until_reading = self.budget // _READINGS

    def measure_and_adapt(self) -> None:
        """The allocator may have emptied its cache, and then found the memory. A repeating program needs more slack."""
        flushes = self.capacity.flushes
        if not self._has_read_again and self.schedule.is_repeating:  # kernels and libraries have taken their share
            self._has_read_again = True
            self.capacity.read()
            self.capacity.enforce()
        self.measure()
        if self.capacity.flushes > flushes:
            self._read_stretches()
            if self.schedule.is_repeating:
                self.lower_budget()

    def recount(self) -> None:
        """Start again from the pages themselves, after an error may have left a sum half updated."""
        self.nbytes = sum(page.nbytes for page in self.pages.values())
        self.resident = sum(page.nbytes for page in self.pages.values() if page.state is not OUT)
        self.schedule.is_stale = True
        self.measure()

    def is_cluttered(self) -> bool:
        return self.other > self._clutter + _CLUTTER * self.budget

    def follow_smaller(self) -> bool:
        """Make pages of smaller storages too. False if the smallest are pages already."""
        before, self._ceiling = self.smallest, max(self.smallest // _FINER, _SMALLEST_PAGE)
        self.measure()
        return self.smallest < before

    def accept_clutter(self) -> None:
        self._clutter = self.other

    def needs_tending(self) -> bool:
        """It may be asked without the lock."""
        young = self.nursery.nbytes
        return self.resident + young + self.other > self.budget or self.until_reading < 0 or young > self.nursery.most

    def take_young(self, tensor: torch.Tensor) -> bool:
        """Count a new tensor that is no page. False if it is sparse, or too large to be young. It needs no lock."""
        try:
            storage = storage_api.storage_of(tensor)
        except RuntimeError:
            return False
        nbytes, nursery = storage_api.size_of(storage), self.nursery
        if nbytes < self.smallest:
            self.count_small(nbytes)
        elif nbytes > nursery.largest:
            return False
        elif (key := storage_api.key_of(tensor)) not in nursery.members:
            nursery.add(storage, key, nbytes, self.schedule.recording.end)
            self.until_reading -= nbytes // _PAGE_DISCOUNT
        nursery.made += nbytes
        return True

    def count_work(self, flops: int) -> float:
        """Returns its estimated seconds."""
        self.flops += flops
        return flops / self.schedule.rates.flops

    def count_small(self, nbytes: int) -> None:
        self.other += nbytes
        self.until_reading -= nbytes

    def add(self, page: Page, is_new: bool) -> None:
        """`is_new` says that its memory was allocated after the last measurement."""
        self.pages[page.number] = page
        self.by_size.setdefault(page.nbytes, {})[page] = None
        self.nbytes += page.nbytes
        self.resident += page.nbytes
        was_young = self.nursery.remove(page.key)
        if is_new:
            self.until_reading -= page.nbytes // _PAGE_DISCOUNT
        elif not was_young:
            self.until_reading = -1
            self.other = max(self.other - page.nbytes, 0)
        if self.is_started and page.state is HERE:
            self.schedule.add(page)

    def resize(self, page: Page, nbytes: int) -> None:
        """The page is on the device. One that was emptied is managed by someone else, so it stays."""
        self.nbytes += nbytes - page.nbytes
        self.resident += nbytes - page.nbytes
        self._unlist(page)
        page.resize(nbytes)
        if not nbytes:
            self.keep(page)

    def bury(self, page: Page) -> None:
        if self.pages.pop(page.number, None) is None:
            return
        self.nbytes -= page.nbytes
        self._unlist(page)
        if page.state is not OUT:
            self.resident -= page.nbytes
        if self.is_started:
            self.schedule.remove(page)
        page.bury()

    def _unlist(self, page: Page) -> None:
        twins = self.by_size.get(page.nbytes, {})
        twins.pop(page, None)
        if not twins:
            self.by_size.pop(page.nbytes, None)

    def note_setback(self) -> None:
        """The device ran out of memory. Other programs may have taken some, so read everything again."""
        self.capacity.read()
        self.capacity.enforce()
        self.recount()
        self._read_stretches()

    def occupants(self) -> list[segments.Occupant]:
        """The pages that are on the device, and the young."""
        here = [page for page in self.pages.values() if page.state is not OUT]
        return [*here, *list(self.nursery.members.values())]

    def _read_stretches(self) -> None:
        self.stretches.read(self.occupants(), self.capacity.nbytes, self.copier.home)

    def gather_free_memory(self) -> None:
        """Trade the allocator's free segments for a few large ones, which serve the current stream."""
        self.copier.move_home()
        self._share, self.lacks_large_segments = _FIRST_SHARE, False
        self.measure()
        self.capacity.empty_cache()
        segments.reserve(self.device, self.budget - self.capacity.reserved())
        self._read_stretches()

    def is_in_fragments(self) -> bool:
        """Whether lowering the budget has not helped, and gathering for the current stream has not been tried."""
        if self._share > _HOPELESS_SHARE and not self.lacks_large_segments:
            return False
        is_untried = not self.copier.moves or (not self.copier.is_at_home() and self.copier.moves < _MOST_HOMES)
        return is_untried and self._host.has_room_to_spare(self.resident)

    def lower_budget(self) -> None:
        self._share = max(min(self._share - _SHARE_STEP, _SECOND_SHARE), _LOWEST_SHARE)
        self.measure()

    # Moving

    def fetch(self, page: Page) -> None:
        storage = page()
        if storage is None:  # it has died since the pages were last settled, and must not be offered again
            self.schedule.forget(page)
        elif page.state is OUT:
            if isinstance(page.copy, FileCopy) and page.copy.cached is None:
                self.resting.open_reader(self.copier)
            self.copier.fetch(page, storage)
            self.resident += page.nbytes
            self.schedule.fetched(page, self.nbytes)
            if isinstance(page.copy, FileCopy) and page.copy.cached is None:
                self._after_reading(page, storage, page.copy)

    def evict(self, page: Page) -> None:
        storage = page()
        if storage is None or page.state is not HERE:
            self.schedule.forget(page)
            return
        self.save(page)
        self.copier.evict(page, storage)
        self.resident -= page.nbytes
        self.schedule.evicted(page)
        self.evictions += 1
        self.latest_use_of_evicted = max(self.latest_use_of_evicted, page.last_use)
        if self.evictions == 1:
            self.on_first_eviction(self.reading())

    def prepare(self, page: Page, is_written: bool) -> None:
        """Get a page that is on the device ready for a kernel."""
        if not page.keeps_copy_in_use(is_written) and page.copy is not None:
            self.drop_copy(page)
        elif page.arrival is not None:
            self.schedule.await_copy(page)
            self.copier.await_arrival(page)

    def drop_copy(self, page: Page) -> None:
        """The page is on the device, and may be about to change."""
        self.schedule.await_copy(page)
        self.copier.await_copies(page)
        page.release_copy()

    def keep(self, page: Page) -> None:
        """The page is on the device, and stays."""
        if self.is_started:
            self.drop_copy(page)
            self.schedule.forget(page)
        page.keep()

    def save(self, page: Page) -> None:
        storage = page()
        if page.copy is not None or storage is None:
            return
        if self.resting.prefers_file(page, storage):
            self.resting.rest_in_file(page, storage, self.copier.read_now(page, storage))
        if page.copy is None:
            self.copier.save(page, storage)
            self.schedule.saved(page)

    def rest_from_the_start(
        self, page: Page, storage: torch.UntypedStorage, source: torch.Tensor, place: Place
    ) -> None:
        """Evict a page that has not been filled yet, with the bytes of `source`, which is on the host."""
        self.resting.expect_reading(page, storage, self.arrivals.bytes_to_wait)
        if not (self.resting.prefers_file(page, storage) and self.resting.rest_in_file(page, storage, source)):
            # When RAM is short, a page keeps out of its file only for room in slabs that are pinned already.
            fills_a_slab = source_of(storage) is not None and not self._host.has_room_to_spare(page.nbytes)
            self.copier.save_from_host(page, source, pins=place is Place.PINNED or fills_a_slab)
        self.evict(page)

    def _after_reading(self, page: Page, storage: torch.UntypedStorage, copy: FileCopy) -> None:
        """Read on ahead. A page that is needed again and again also stays in RAM, if there is room."""
        self.bytes_read += page.nbytes
        upcoming = (each.copy for each in self.schedule.upcoming() or self._following(page))
        self.copier.reader.read_ahead(x for x in upcoming if isinstance(x, FileCopy) and x.cached is None)
        if not copy.reads:
            self._first_reads = self._first_reads or Progress("of weights in files have been read", self._unread())
            self._first_reads.advance(page.nbytes)
        if self.resting.cache_if_wanted(page, storage, copy):
            self.schedule.saved(page)

    def _following(self, page: Page) -> Iterator[Page]:
        """Until the program has repeated, weights are taken to be used in the order in which they were loaded."""
        numbers = range(page.number + 1, page.number + _FOLLOWING)
        return (each for each in map(self.pages.get, numbers) if each is not None and each.state is OUT)

    def _unread(self) -> int:
        return sum(x.nbytes for x in self.pages.values() if isinstance(x.copy, FileCopy) and not x.copy.reads)

    def return_empty_slabs(self, after_weights_died: bool = False) -> None:
        """Slabs that held a deleted model will not be missed, so they go at once. Others await a pause."""
        pool = self.copier.pool
        overdue = pool.overdue_slabs(self.schedule.recording.end, is_urgent=after_weights_died)
        if overdue and after_weights_died:
            self.copier.finish()
        if overdue and self.copier.is_idle():
            pool.return_slabs(overdue, may_be_missed=not after_weights_died)
