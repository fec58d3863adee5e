"""Finds the page of any tensor, and the card of any device.

While every device has room, the ledger is *idle*: it knows no pages, and only counts down a credit of bytes for each
device. When a credit is spent it asks the allocator. Once a device is really short, the ledger *wakes*: it finds the
storages that exist among Python's objects, and from then on follows every operator.

One lock guards it. The lock is never held while an operator runs, because that may wait for another thread.
"""

from __future__ import annotations

import collections
import gc
import itertools
import math
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage, nn

from autoplace._torch import operator_api, storage_api
from autoplace.hardware.devices import has_own_memory, is_accelerator
from autoplace.paging import room
from autoplace.paging.card import Card
from autoplace.paging.files.parking import Mappings
from autoplace.paging.files.resting import Resting
from autoplace.paging.holds import Holds, Keys
from autoplace.paging.host import Host
from autoplace.paging.lending.twins import TwinTable
from autoplace.paging.operators import Operator
from autoplace.paging.origins import Origins
from autoplace.paging.page import FROZEN, OUT, Page
from autoplace.paging.readings import Listener
from autoplace.paging.training import Training

_KEPT = "_autoplace_kept"  # a storage that must stay has this attribute
_UNSEEN = 0.1  # of the budget, in no storage that Python lists, is worth thawing the frozen objects for
_SMALLEST_CREDIT = 1 / 64  # of the budget, so that a nearly full device is not asked at every operator


class Lending(Protocol):
    """What the rest of paging knows of `lending/lender.py`."""

    borrowed: dict[int, Card]
    kept_at_home: dict[str, None]
    home: Card

    def run(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], is_nested: bool) -> Any: ...

    def recall(self, operator: Operator, args: Sequence[Any], kwargs: Any) -> None: ...

    def recall_all(self) -> None: ...

    def join(self, stream: Any) -> None: ...


class Ledger:
    def __init__(self, limits: Mapping[int | None, int], speeds: Mapping[str, float]) -> None:
        """`limits` are by a device's index, and None stands for the host."""
        self.lock = threading.RLock()
        self.is_busy = False
        self.needs_recount = False  # an error may have interrupted the counting
        self.ended_by: str | None = None  # what the program has done that rules paging out
        self.credits: dict[int, float] = collections.defaultdict(
            int, {-1: math.inf}
        )  # by `get_device()`, which is -1 on the host
        self.pages: dict[int, Page] = {}  # by key
        self.cards: dict[int, Card] = {}
        self.dead: collections.deque[Page] = collections.deque()
        self.holds, self.host, self.origins = Holds(), Host(limits.get(None)), Origins()
        self.resting, self.mappings = Resting(self.pages), Mappings()
        self.training, self.listener = Training(), Listener()
        self.on_each_thread: Callable[[], None] = lambda: None
        self.deferred_limits: Callable[[], Mapping[int | None, int]] | None = None  # until a device is used
        self.twins = TwinTable()
        self.lender: Lending | None = None  # once another card has been borrowed
        self.limits, self._speeds = dict(limits), dict(speeds)
        self._has_run_a_collective = False
        self._numbers = itertools.count(1)

    # Cards

    def configure(self, limits: Mapping[int | None, int], speeds: Mapping[str, float]) -> None:
        """Replace the settings that are given."""
        with self.lock:
            self._speeds.update(speeds)
            if limits:
                self.limits = {**self.limits, **limits}
                self.host.limit = self.limits.get(None)
                for index, card in self.cards.items():
                    card.capacity.limit, self.credits[index] = self.limit_of(index), 0
                    card.capacity.read()
                    card.capacity.enforce()
                    card.measure()

    def limit_of(self, index: int) -> int | None:
        """A device that the user did not name, such as another rank's, gets the smallest limit."""
        smallest = min((nbytes for named, nbytes in self.limits.items() if named is not None), default=None)
        return self.limits.get(index, smallest)

    def card(self, device: torch.device) -> Card | None:
        """None for a device that cannot page, such as one that shares the host's memory and has no streams."""
        if not is_accelerator(device):
            return None
        backend = torch.get_device_module(device.type)
        if not hasattr(backend, "Stream"):
            return None
        index = backend.current_device() if device.index is None else device.index
        with self.lock:
            if self.deferred_limits is not None:
                self.configure({**self.deferred_limits(), **self.limits}, {})
                self.deferred_limits = None
            card = self.cards.get(index)
            if card is None and index < backend.device_count() and has_own_memory(device.type, index):
                card = Card(
                    torch.device(device.type, index), self.limit_of(index), self.host, self.resting, self._speeds
                )
                card.on_first_eviction = lambda reading: self.listener.on_first_eviction(reading)
                if self.is_busy:
                    card.start()
                self.cards[index] = card
        return card

    # Idle

    def spend(self, result: object) -> None:
        """Count an operator's new tensors. Asking for a storage also gives it the Python object that `wake` finds."""
        if type(result) is Tensor:
            index = result.get_device()
            if index >= 0:
                try:
                    self.credits[index] -= storage_api.size_of(storage_api.storage_of(result))
                except RuntimeError:  # it is sparse
                    self.spend(storage_api.inner_tensors(result))
                if self.credits[index] < 0:
                    self.expect(result.device, 0)
        elif isinstance(result, (tuple, list)):
            for each in result:
                self.spend(each)

    def expect(self, device: torch.device, nbytes: int) -> None:
        """Wake up unless the device has room for `nbytes` more."""
        if device.index is not None and self.credits[device.index] >= max(nbytes, 1):
            return
        with self.lock:
            card = None if self.ended_by else self.card(device)
            if card is None:
                self.credits[-1 if device.index is None else device.index] = math.inf
                return
            card.measure()
            self.credits[card.device.index] = max(card.room, _SMALLEST_CREDIT * card.budget)
            if card.room < nbytes:
                self.wake()

    def announce(self, card: Card, nbytes: int) -> None:
        """So many bytes of weights are about to be loaded onto the card. Wake up if they will not fit."""
        with self.lock:
            self.settle()
            card.measure()
            if nbytes > card.room and card.arrivals.announce(nbytes, card.room, card.budget, self.host.pinnable()):
                self.wake()
                card.gather_free_memory()

    def wake(self) -> None:
        with self.lock:
            if self.is_busy or self.ended_by:
                return
            for card in self.cards.values():
                card.start()
            self.is_busy = True
            self._adopt_all()

    def look_closer(self, cards: Iterable[Card], is_last_resort: bool = False) -> bool:
        """For cards that are full of what is in no page: small tensors, or ones from before `gc.freeze()`.

        False if no new page was found.
        """
        cluttered, has_found = [card for card in cards if is_last_resort or card.is_cluttered()], False
        while any([card.follow_smaller() for card in cluttered]):  # noqa: C419 - each card must be asked
            has_found |= self.find_pages()
            cluttered = [card for card in cluttered if card.is_cluttered()]
        if cluttered and gc.get_freeze_count() and any(map(self._has_unseen, cluttered)):
            gc.unfreeze()
            has_found |= self.find_pages()
        for card in cluttered:
            card.accept_clutter()
        return has_found

    def _has_unseen(self, card: Card) -> bool:
        own = {storage_api.key_of_storage(x): x for x in _storages() if x.device == card.device}
        followed = self.pages.keys() | card.nursery.members.keys()
        small = sum(storage_api.size_of(storage) for key, storage in own.items() if key not in followed)
        return card.other - small > _UNSEEN * card.budget

    def find_pages(self) -> bool:
        """Search again. False if no storage was new."""
        before = set(self.pages)
        self._adopt_all()
        found = Keys(set(self.pages) - before)
        self.holds.hold_for_other_kernels(found)
        return bool(found)

    def _adopt_all(self) -> None:
        """Every storage that Python knows of."""
        for storage in _storages():
            self.adopt(storage, is_new=False)
        for card in self.cards.values():
            card.measure()

    # Pages

    def adopt(self, storage: UntypedStorage, is_new: bool) -> Page | None:
        """The storage's page, which is made if it is large enough and may move."""
        key = storage_api.key_of_storage(storage)
        page = self.pages.get(key)
        if page is not None:
            return page
        device = storage.device
        card = self.cards.get(device.index) if device.index is not None else None
        card = card or self.card(device)
        if card is None:
            return None
        nbytes = storage_api.size_of(storage)
        if nbytes < card.smallest or not storage_api.has_memory(storage):
            if is_new:
                card.count_small(nbytes)
            card.nursery.remove(key)
            return None
        page = Page(storage, self._on_death, key, next(self._numbers), nbytes, card.device.index)
        if not storage.resizable() or self.is_kept(storage):
            page.keep()
        self.pages[key] = page
        was_young = key in card.nursery.members
        card.add(page, is_new)
        self.origins.note(page, card.budget, is_new or was_young)
        return page

    def named_cards(self) -> set[int]:
        """Those that the limits name."""
        return {index for index in self.limits if index is not None}

    def is_young(self, key: int) -> bool:
        return any([key in card.nursery.members for card in list(self.cards.values())])  # noqa: C419 - it is quicker

    def promote(self, card: Card, born_by: float = -math.inf) -> list[Page | None]:
        """Make pages of the young that were born by a position, and of more if the young take too much room."""
        return [self.adopt(storage, is_new=False) for storage in card.nursery.grown_up(born_by)]

    def tend(self, card: Card) -> None:
        """Get a card back within its budget, between two recorded operators."""
        with self.lock:
            try:
                if self.is_busy:
                    self.settle()
                    if card.until_reading < 0:
                        card.measure_and_adapt()
                        self.look_closer([card])
                    self.promote(card)
                    if card.room < 0:
                        room.make(card, card.nursery.largest, self.holds.keys())
            except BaseException:
                self.needs_recount = True
                raise

    def page_of(self, tensor: Tensor) -> Page | None:
        """For a dense tensor."""
        page = self.pages.get(storage_api.key_of(tensor))
        if page is None and not tensor.is_cpu:
            return self.adopt(storage_api.storage_of(tensor), is_new=False)
        return page

    def before_collective(self, held: Collection[int]) -> None:
        """The first one takes memory from the driver for its library, and cannot be tried twice."""
        with self.lock:
            if self.is_busy and not self._has_run_a_collective:
                for card in self.cards.values():
                    room.leave_to_driver(card, {*held, *self.holds.keys()})
            self._has_run_a_collective = True

    def note_weight(self, weight: Any) -> None:
        """An operator has been given this. If it is a parameter, its pages learn whether they are trained."""
        for part in storage_api.dense_parts([weight]) if isinstance(weight, nn.Parameter) else ():
            holder = self.twins.with_bytes(part) if self.lender is not None else part
            key = storage_api.key_of(holder)
            page = self.pages.get(key)
            if page is None and self.is_young(key):
                with self.lock:
                    page = self.page_of(holder) if self.is_busy else None
            if page is not None:
                self.training.note_use(page, weight)

    def vacate(self, card: Card, storage: UntypedStorage) -> None:
        """Free all that a storage has on its card and on the host, since another card has its bytes."""

        def free() -> None:
            page = self.pages.get(key)
            card.copier.discard(page, storage)
            card.nursery.remove(key)
            if page is not None:
                self.dead.append(page)
                del self.pages[key]

        key = storage_api.key_of_storage(storage)
        with self.lock:
            try:
                free()
            except BaseException:  # a page without memory must not stay on the card's lists
                free()
                raise
            finally:
                self.settle()

    def is_moving(self) -> bool:
        """Whether a copier is at work. Under the lock, it can only be this thread's."""
        return self.is_busy and any(card.copier.is_moving for card in self.cards.values())

    def is_kept(self, storage: UntypedStorage) -> bool:
        return hasattr(storage, _KEPT)

    def keep(self, storage: UntypedStorage) -> None:
        """Never page a storage again. It must be on its device."""
        with self.lock:
            setattr(storage, _KEPT, True)
            page = self.pages.get(storage_api.key_of_storage(storage))
            if page is not None:
                self.cards[page.index].keep(page)

    def follow_size(self, page: Page) -> None:
        """The page is on its device, and may have been resized."""
        storage = page()
        nbytes = page.nbytes if storage is None else storage_api.size_of(storage)
        if nbytes != page.nbytes:
            self.cards[page.index].resize(page, nbytes)

    def _on_death(self, page: Page) -> None:
        """This may run on any thread, and in the middle of anything, so it takes no lock."""
        if self.pages.get(page.key) is page:
            is_in_transit = page.arrival is not None or page.departure is not None
            if page.state is not OUT and (is_in_transit or (page.returns and page.is_weight)):
                self.cards[page.index].copier.before_freeing(page)
            self.dead.append(page)
            self.pages.pop(page.key, None)

    def note_missed_deaths(self) -> None:
        """Ctrl-C has cut short one of the calls that note a storage's death. Its memory has not been freed yet."""
        records: list[tuple[dict[int, Any], Any]] = [(self.pages, self._on_death)]
        records += [(self.twins.by_key, self.twins.on_death)]
        records += [(card.nursery.members, card.nursery.on_death) for card in list(self.cards.values())]
        for members, on_death in records:
            for member in [each for each in list(members.values()) if each() is None]:
                on_death(member)

    def settle(self) -> None:
        """Bring the cards' sums up to date."""
        bereaved = None
        while self.dead:
            page = self.dead[0]
            if page.role is FROZEN and page.copy is not None and page.wide is None:
                bereaved = self.cards[page.index]
            self.cards[page.index].bury(page)
            self.dead.popleft()
        if bereaved is not None:
            bereaved.return_empty_slabs(after_weights_died=True)
        if self.needs_recount:
            for card in self.cards.values():
                if card.is_started:
                    card.recount()
            self.needs_recount = False

    def count_new(self, storage: UntypedStorage) -> None:
        """A storage has been allocated without an operator."""
        with self.lock:
            if self.is_busy:
                self.adopt(storage, is_new=True)
            else:
                self.credits[storage.device.index] -= storage_api.size_of(storage)

    # Stopping

    def end(self, cause: str) -> None:
        """Forget all pages, and never wake again. Every page must be on its device."""
        with self.lock:
            self.is_busy, self.ended_by, self.lender = False, cause, None
            for card in self.cards.values():
                card.close()
            self.pages.clear()
            self.dead.clear()
            self.cards.clear()
            self.credits = collections.defaultdict(int, {-1: math.inf})
            self.host = Host(self.host.limit)


def _storages() -> list[UntypedStorage]:
    found, storages = gc.get_objects(), []
    kinds = {kind for kind in set(map(type, found)) if issubclass(kind, (Tensor, UntypedStorage))}
    with operator_api.unobserved():
        for each in [each for each in found if type(each) in kinds]:
            if isinstance(each, UntypedStorage):
                storages.append(each)
            elif storage_api.is_initialised(each):
                storages += map(storage_api.storage_of, storage_api.dense_parts([each, *storage_api.gradient_of(each)]))
    return storages
