"""Copies one device's pages out and back, on an upload stream and a download stream.

The host never waits for a pinned page. Streams wait for each other instead:

- A copy first waits for compute, which may still use the memory at either end.
- Compute waits for an upload before it uses the page, and for both kinds of copy before it writes or frees it.

"Compute" is every stream on which the program has run an operator. Most programs have one.

Ctrl-C can arrive between any two lines here. Each step may be repeated, and `_recover` brings the storage in line with
the state of its page.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from autoplace._torch import operator_api, storage_api
from autoplace.paging import mirror
from autoplace.paging.files.file_copy import FileCopy
from autoplace.paging.files.reader import Reader
from autoplace.paging.host import HostPool
from autoplace.paging.page import OUT, Backing, Page
from autoplace.transfer.uploads import Uploader


class Copier:
    def __init__(self, device: torch.device, pool: HostPool) -> None:
        self.device, self.pool = device, pool
        self.is_moving = False  # meanwhile the guards on storages step aside
        self.shows_sizes = False  # a page that is out has its true size even without a mirror, at a null address
        self.uploaded = self.downloaded = 0  # bytes
        self._backend = torch.get_device_module(device.type)
        self._uploader = Uploader(device)
        self._up, self._down = self._uploader.stream, self._backend.Stream(device)
        self._read_stream = storage_api.stream_reader(device)
        self._compute: dict[object, Any] = {}
        self.note_stream()
        self.home = self._read_stream(device.index)  # names the stream on which weights are allocated
        self.moves = 0  # of the home
        self.has_reader = False
        self._mirrors = mirror.works(device)

    def open_reader(self) -> None:
        self.reader = Reader(self.pool.host, self.pool.device_bytes)
        self.has_reader = True

    @property
    def waited_for_files(self) -> float:
        return self.reader.waited if self.has_reader else 0.0

    def knows_stream(self) -> bool:
        return self._read_stream(self.device.index) in self._compute

    def move_home(self) -> None:
        self.note_stream()
        self.home, self.moves = self._read_stream(self.device.index), self.moves + 1

    def is_at_home(self) -> bool:
        return self._read_stream(self.device.index) == self.home

    @property
    def has_several_streams(self) -> bool:
        return len(self._compute) > 1

    def note_stream(self) -> None:
        """Count the thread's current stream as compute. A new one has missed all earlier waits, so it makes them up."""
        name = self._read_stream(self.device.index)
        if name not in self._compute:
            stream = self._backend.current_stream(self.device)
            for other in (self._up, self._down, *self._compute.values()):
                stream.wait_stream(other)
            self._compute = {**self._compute, name: stream}  # a dying page may be reading the old dict

    def save(self, page: Page, storage: UntypedStorage) -> None:
        """Start the download that gives a page its copy. The page stays on the device."""
        page.take_copy(self._move(self._download, page, storage))
        self.downloaded += page.nbytes

    def save_from_host(self, page: Page, source: Tensor, pins: bool) -> None:
        """Give a page a copy of `source`, which is contiguous and on the host."""
        copy = self.pool.allocate(page.nbytes) if pins else self.pool.allocate_unpinned(page.nbytes)
        if copy.is_pinned:  # copies of the page that was there before may still be under way
            self.finish()
        copy.read().copy_(source.detach().reshape(-1).view(torch.uint8))
        page.take_copy(copy)

    def replace_copy(self, page: Page, storage: UntypedStorage, copy: Backing) -> None:
        """A page that is out may be showing its old copy."""

        def replace(page: Page, storage: UntypedStorage) -> None:
            if page.state is OUT:
                self._empty(page, storage)
            page.replace_copy(copy)

        self._move(replace, page, storage)

    def show_again(self, page: Page, storage: UntypedStorage) -> None:
        """For a page that is out, after `shows_sizes` has changed."""
        self._move(self._empty, page, storage)
        self._move(self._mirror, page, storage)

    def cache(self, page: Page, storage: UntypedStorage, copy: FileCopy) -> None:
        """Start a download that spares a page the next read of its file."""
        copy.cached = self._move(self._download, page, storage)
        self.downloaded += page.nbytes

    def read_now(self, page: Page, storage: UntypedStorage) -> Tensor:
        """The bytes of a page that is on the device, in memory that nothing counts. The host waits for them."""

        def read(page: Page, storage: UntypedStorage) -> Tensor:
            self.await_arrival(page)
            self._follow_compute(self._down)
            return row_of(storage).cpu()

        row: Tensor = self._move(read, page, storage)
        return row

    def evict(self, page: Page, storage: UntypedStorage) -> None:
        """Free the device memory of a page that has its copy."""
        self._move(self._free, page, storage)

    def fetch(self, page: Page, storage: UntypedStorage) -> None:
        """Allocate the page again, and start its upload. If the device is full, the page stays out."""
        self._move(self._upload, page, storage)
        self.uploaded += page.nbytes

    def await_arrival(self, page: Page) -> None:
        event = page.arrival
        if event is not None:
            for stream in self._compute.values():
                stream.wait_event(event)
            page.note_arrived()

    def await_copies(self, page: Page) -> None:
        self.await_arrival(page)
        event = page.departure
        if event is not None:
            for stream in self._compute.values():
                stream.wait_event(event)
            page.note_departed()

    def before_freeing(self, page: Page) -> None:
        """The allocator hands freed memory out again at once, on the stream that allocated it, whichever that was."""
        self.await_copies(page)
        self._join()

    def join_streams(self) -> None:
        """Make each compute stream, with this thread's, wait for the others."""
        self.note_stream()
        self._join()

    def _join(self) -> None:
        streams = list(self._compute.values())
        for stream in streams[1:]:
            streams[0].wait_stream(stream)
        for stream in streams[1:]:
            stream.wait_stream(streams[0])

    def share_with_all_streams(self, tensor: Tensor) -> None:
        """For memory that the script takes to be older than it is, and so to belong to another stream."""
        for stream in self._compute.values() if self.has_several_streams else ():
            tensor.record_stream(stream)

    def discard(self, page: Page | None, storage: UntypedStorage) -> None:
        """Free the device memory of a storage whose bytes are no longer needed here."""
        if page is not None:
            self.await_copies(page)
        self.join_streams()
        if page is not None and page.shell is not None:
            self._move(self._empty, page, storage)
        self.resize(storage, 0)

    def resize(self, storage: UntypedStorage, nbytes: int) -> None:
        try:
            self.is_moving = True
            with operator_api.unobserved():
                storage.resize_(nbytes)
        finally:
            self.is_moving = False

    def bytes_on_host(self, copy: Backing) -> Tensor:
        """A copy's bytes, once they have arrived."""
        self._down.synchronize()
        return copy.read()

    def is_idle(self) -> bool:
        return bool(self._up.query() and self._down.query())

    def finish(self) -> None:
        """Wait on the host for every copy."""
        self._up.synchronize()
        self._down.synchronize()

    def close(self) -> None:
        self.finish()
        if self.has_reader:
            self.reader.close()

    def _move(self, step: Callable[[Page, UntypedStorage], Any], page: Page, storage: UntypedStorage) -> Any:
        current_stream = self._backend.current_stream(self.device)
        # A guard, since `set_device` would create a context on a first GPU that the script does not use.
        with self._backend.device(self.device.index):
            try:
                self.is_moving = True
                with operator_api.unobserved():
                    result = step(page, storage)
                self._backend.set_stream(current_stream)
                self.is_moving = False
            except BaseException:
                try:
                    self._backend.set_stream(current_stream)
                finally:
                    self._recover(page, storage)
                raise
        return result

    def _recover(self, page: Page, storage: UntypedStorage) -> None:
        """After an error in a move: compute waits for what was queued, and a page that is out takes no memory."""
        try:
            for stream in self._compute.values():
                stream.wait_stream(self._up)
                stream.wait_stream(self._down)
            if page.state is OUT:
                with operator_api.unobserved():
                    self._empty(page, storage)
                    self._mirror(page, storage)
        finally:
            self.is_moving = False

    def _download(self, page: Page, storage: UntypedStorage) -> Backing:
        self.await_arrival(page)
        copy = self.pool.allocate(page.nbytes)
        source = row_of(storage)
        self._follow_compute(self._down)
        copy.read().copy_(source, non_blocking=copy.is_pinned)
        page.note_download(self._down.record_event())
        return copy

    def _free(self, page: Page, storage: UntypedStorage) -> None:
        self.before_freeing(page)
        page.leave()
        self._empty(page, storage)
        self._mirror(page, storage)

    def _upload(self, page: Page, storage: UntypedStorage) -> None:
        assert page.copy is not None, "a page leaves only with its copy"
        copy = page.copy
        source = self.reader.take(copy) if isinstance(copy, FileCopy) and copy.cached is None else None
        source = copy.read() if source is None else source
        self._empty(page, storage)
        if page.is_weight and self.has_several_streams:  # the allocator lends a stream's memory to no other
            self._backend.set_stream(self._compute[self.home])
        storage.resize_(page.nbytes)
        arrival = self._uploader.start([row_of(storage)], [source], self._compute.values())
        if isinstance(copy, FileCopy) and copy.cached is None:
            self.reader.uploaded(copy, arrival)
        page.arrive(arrival)

    def _follow_compute(self, side: Any) -> None:
        """Make a side stream current, behind all that compute has been given."""
        for stream in self._compute.values():
            side.wait_stream(stream)
        self._backend.set_stream(side)

    def _empty(self, page: Page, storage: UntypedStorage) -> None:
        if page.shell is not None and not storage_api.size_of(page.shell):
            storage_api.swap_memory(storage, page.shell)
        page.note_mirrored(None)
        if storage_api.size_of(storage):
            storage.resize_(0)

    def _mirror(self, page: Page, storage: UntypedStorage) -> None:
        """Point the storage at its pinned copy, so that a kernel which no guard saw is slow and right."""
        address = page.copy.address() if self._mirrors and page.copy is not None and page.copy.is_pinned else None
        if address is not None or self.shows_sizes:
            shell = storage_api.shell_at(address or 0, self.device, page.nbytes)
            page.note_mirrored(shell)
            storage_api.swap_memory(storage, shell)


def row_of(storage: UntypedStorage) -> Tensor:
    """All of a storage's bytes, as a tensor."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
