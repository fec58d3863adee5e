"""Chooses between RAM and a file for the bytes of a weight that came from one.

Another program can overwrite a file, and a page that rests only there is then lost. So RAM comes first, for as long as
it has room to spare. When it runs short, the pages that have been idle longest give theirs up.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping

from torch import Tensor, UntypedStorage

from autoplace.hardware import host_memory
from autoplace.paging.copier import Copier
from autoplace.paging.files.file_copy import FileCopy
from autoplace.paging.files.finder import Finder, forget_source, source_of
from autoplace.paging.files.reader import buffer_bytes
from autoplace.paging.host import HostIsFull
from autoplace.paging.page import OUT, TRAINED, Page
from autoplace.text.console import say

_READS_BEFORE_CACHING = 2  # a training step reads a weight twice, and so the next step shows that it is in use
_RELIEF = 8  # one in so many pages give up their RAM at a time


class Resting:
    """It serves all devices, so that one device's idle weights make room for another's."""

    def __init__(self, pages: Mapping[int, Page]) -> None:
        self.files = Finder()
        self.copiers: dict[int, Copier] = {}  # by device
        self._pages = pages
        self._announced: set[str] = set()  # folders

    def prefers_file(self, page: Page, storage: UntypedStorage) -> bool:
        """Whether the page may be a part of a file, and RAM is too short for it."""
        may_be_in_file = source_of(storage) is not None and page.role is not TRAINED
        return may_be_in_file and not self.copiers[page.index].pool.has_room_to_spare(page.nbytes)

    def rest_in_file(self, page: Page, storage: UntypedStorage, on_host: Tensor) -> bool:
        """Take the page's file as its copy, if that equals `on_host`, which has the page's bytes."""
        copy = self.confirm(storage, on_host, page.nbytes)
        if copy is not None:
            page.replace_copy(copy)
        return copy is not None

    def confirm(self, storage: UntypedStorage, on_host: Tensor, nbytes: int) -> FileCopy | None:
        """The caller is about to rely on the file alone, so the user is told."""
        copy = self.files.confirm(storage, host_memory.bytes_at(on_host.data_ptr(), nbytes))
        if copy is not None and os.path.dirname(copy.file.path) not in self._announced:
            self._announced.add(os.path.dirname(copy.file.path))
            say(
                f"RAM is short, so weights rest only in their files. While this runs, leave {copy.file.path} and the "
                "other weights in its folder as they are."
            )
        return copy

    def cache_if_wanted(self, page: Page, storage: UntypedStorage, copy: FileCopy) -> bool:
        """A page that is read again and again stays in RAM too, if there is room. True if that began a download."""
        copy.reads += 1
        copier = self.copiers[page.index]
        if copy.reads > _READS_BEFORE_CACHING and (copier.pool.has_room_to_spare(page.nbytes) or self._oust(page)):
            with contextlib.suppress(HostIsFull):
                copier.cache(page, storage, copy)
                return True
        return False

    def relieve_host(self) -> bool:
        """Free some RAM whose bytes are in a file too. False if there was none."""
        candidates = self._in_ram_and_in_files()
        return any([self._give_up_ram(page) for page in candidates[: len(candidates) // _RELIEF + 1]]) or (  # noqa: C419
            bool(candidates) and self.relieve_host()
        )

    def expect_reading(self, page: Page, storage: UntypedStorage, bytes_to_come: float) -> None:
        """If RAM cannot hold a load, the buffer for reading is made first, while there is pinned memory for it."""
        copier = self.copiers[page.index]
        if source_of(storage) is not None and not copier.pool.host.has_room_to_spare(int(bytes_to_come)):
            self.open_reader(copier)

    def open_reader(self, copier: Copier) -> None:
        """Make the buffer through which a device's files are read, within the host's limit."""
        if not copier.has_reader:
            nbytes = buffer_bytes(copier.pool.host, copier.pool.device_bytes)
            while not copier.pool.host.has_room(nbytes) and self.relieve_host():
                pass
            copier.open_reader()

    def leave_file(self, page: Page) -> None:
        """Give a page that is out a copy in the host's memory, in place of its file."""
        storage, copy = page(), page.copy
        if storage is None or not isinstance(copy, FileCopy):
            return
        forget_source(storage)
        if copy.cached is None:
            own = self.copiers[page.index].pool.allocate_unpinned(page.nbytes)
            copy.read_into(host_memory.bytes_at(own.address(), page.nbytes))
            copy.cached = own
        page.take_copy(copy.cached)

    def _oust(self, wanted: Page) -> bool:
        """Make room in RAM from pages that the program no longer uses, such as an encoder's after its work is done."""
        for page in self._in_ram_and_in_files():
            if page.state is OUT and page.due is None and self._give_up_ram(page):  # noqa: SIM102
                if self.copiers[wanted.index].pool.has_room_to_spare(wanted.nbytes):
                    return True
        return False

    def _in_ram_and_in_files(self) -> list[Page]:
        """Longest idle first."""
        found = []
        for page in list(self._pages.values()):
            if page.copy is not None and page.copy.takes_memory and page.role is not TRAINED:
                storage = page()
                if storage is not None and (page.copy.is_in_a_file or source_of(storage) is not None):
                    found.append(page)
        return sorted(found, key=lambda page: page.last_use)

    def _give_up_ram(self, page: Page) -> bool:
        """False if the file no longer has the page's bytes. It is then not asked again."""
        storage, copy, copier = page(), page.copy, self.copiers[page.index]
        if storage is None or copy is None:
            return False
        copier.await_copies(page)
        if isinstance(copy, FileCopy):
            is_unchanged = copy.file.is_unchanged()
            copy.release() if is_unchanged else self.leave_file(page)
            return is_unchanged
        on_host = copier.bytes_on_host(copy)
        in_file = self.confirm(storage, on_host, page.nbytes)
        if in_file is None:
            return False
        copier.replace_copy(page, storage, in_file)
        return True
