"""Reads pages from their files on a thread, into one reusable buffer from which the device uploads them."""

from __future__ import annotations

import collections
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch
from torch import Tensor

from autoplace.paging.files.file_copy import FileCopy
from autoplace.paging.host import Host
from autoplace.transfer import pinned
from autoplace.transfer.extents import Extent, Extents

_THREADS = 2  # one checks what it has read while the other reads


def buffer_bytes(host: Host, device_bytes: int) -> int:
    return min(pinned.power_of_two(min(device_bytes, host.limit or device_bytes) // 8), pinned.LARGEST_SLAB)


class Reader:
    def __init__(self, host: Host, device_bytes: int) -> None:
        nbytes = buffer_bytes(host, device_bytes)
        buffer = host.pin(nbytes)
        if buffer is None:
            buffer = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
            host.take(nbytes)
        self._buffer = buffer
        self.waited = 0.0  # seconds, for reads that had not ended when they were needed
        self._free = Extents()
        self._free.give(Extent(nbytes, 0, 0))
        self._bytes = self._buffer.numpy()
        self._ahead: dict[FileCopy, tuple[Extent, Future[None]]] = {}
        self._uploading: collections.deque[tuple[Extent, Any]] = collections.deque()  # with the event that ends it
        self._pool = ThreadPoolExecutor(_THREADS, "autoplace-reader")

    def read_ahead(self, copies: Iterable[FileCopy]) -> None:
        """Start on these, in their order, for as long as the buffer has room."""
        for copy in copies:
            fits = copy.nbytes <= len(self._bytes)
            if fits and copy not in self._ahead and not self._start(copy, uploads_to_leave=2):
                return

    def take(self, copy: FileCopy) -> Tensor | None:
        """Its bytes, which stay valid until `uploaded`. None if it is larger than the buffer."""
        if copy not in self._ahead and not self._start(copy, uploads_to_leave=0):
            if copy.nbytes > len(self._bytes):
                return None
            self._drop_ahead()  # the guess was wrong
            if not self._start(copy, uploads_to_leave=0):
                return None
        extent, reading = self._ahead[copy]
        began, error = time.perf_counter(), reading.exception()
        self.waited += time.perf_counter() - began
        if error is not None:
            self._drop_ahead()
            reading.result()
        return self._buffer[extent.offset : extent.offset + copy.nbytes]

    def uploaded(self, copy: FileCopy, event: Any) -> None:
        if copy in self._ahead:
            self._uploading.append((self._ahead.pop(copy)[0], event))

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _start(self, copy: FileCopy, uploads_to_leave: int) -> bool:
        """To make room, the host waits for old uploads, but not for the latest few."""
        padded = pinned.padded(copy.nbytes)
        while (extent := self._free.take(padded)) is None:
            if not self._uploading or (len(self._uploading) <= uploads_to_leave and not self._uploading[0][1].query()):
                return False
            self._uploading[0][1].synchronize()
            self._free.give(self._uploading.popleft()[0])
        target = self._bytes[extent.offset : extent.offset + copy.nbytes]
        try:
            reading = self._pool.submit(copy.read_into, target)
        except RuntimeError:  # the interpreter is shutting down, and starts no more work on threads
            self._free.give(extent)
            return False
        self._ahead[copy] = extent, reading
        return True

    def _drop_ahead(self) -> None:
        wait([reading for _, reading in self._ahead.values() if not reading.cancel()])
        while self._ahead:
            self._free.give(self._ahead.popitem()[1][0])
