"""Guesses which part of which file a host tensor holds, and opens the files that pages come to rest in."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, UntypedStorage

from autoplace._torch import storage_api
from autoplace.hardware import host_memory
from autoplace.paging.files.file_copy import Bytes, FileCopy, FilePart, OpenFile

if sys.platform != "win32":
    import resource

_SOURCE = "_autoplace_source"  # an attribute of device storages
_MOST_OPEN_FILES, _SHARE_OF_DESCRIPTORS = 256, 1 / 4
_SAMPLE = 64  # bytes from the middle of a tensor, by which it is told from others of its size
_LONGEST_HEADER = 100 << 20  # safetensors' own limit
_SEARCH_SHARE = 0.01  # of the time may go into searches that find nothing


class Finder:
    def __init__(self) -> None:
        self.on_first_file: Callable[[], None] = lambda: None
        self.open_files: weakref.WeakValueDictionary[tuple[int, int], OpenFile] = weakref.WeakValueDictionary()
        self._mappings: dict[range, str] = {}
        self._contents: dict[tuple[int, bytes], FilePart] = {}  # of safetensors files, by a tensor's size and sample
        self._unread: dict[str, None] = {}  # safetensors files that the script has opened
        self._indexed: set[tuple[str, int]] = set()
        self._next_search = {False: 0.0, True: 0.0}  # for foreign memory, and for pinned memory

    def note_mapping(self, storage: UntypedStorage, path: str) -> None:
        start = storage_api.address_of(storage)
        span = range(start, start + storage_api.size_of(storage))
        others = {old: name for old, name in self._mappings.items() if old.stop <= span.start or span.stop <= old.start}
        self._mappings = others | {span: os.path.abspath(path)}
        self._next_search[True] = 0.0

    def note_reading(self, path: Any) -> None:
        if os.fsdecode(path).endswith(".safetensors"):
            self._unread[os.path.abspath(os.fsdecode(path))] = None

    def note_upload(self, source: Tensor, target: Tensor) -> FilePart | None:
        """`target` has just been filled from `source`. Its storage is given the guess."""
        storage = storage_api.storage_of(target)
        if source.dtype != target.dtype or source.nbytes != storage_api.size_of(storage):
            return None
        found = self.locate(source) if source.is_cpu else source_of(storage_api.storage_of(source))
        note_source(storage, found)
        return found

    def confirm(self, storage: UntypedStorage, row: Bytes) -> FileCopy | None:
        """The storage's part of a file, if that equals `row`, which holds its bytes. A guess is tried once."""
        source = vars(storage).pop(_SOURCE, None)
        try:
            file = None if source is None else self._open(source.path)
            copy = None if file is None else FileCopy.if_equal(file, source.offset, row)
        except OSError:
            return None
        if copy is not None:
            setattr(storage, _SOURCE, source)  # for a move to another device
        return copy

    def _open(self, path: str) -> OpenFile | None:
        status = os.stat(path)
        file = self.open_files.get((status.st_dev, status.st_ino))
        if file is None and len(self.open_files) < _most_open_files():
            file = self.open_files[status.st_dev, status.st_ino] = OpenFile(path)
            notify, self.on_first_file = self.on_first_file, lambda: None
            notify()
        return file

    def locate(self, tensor: Tensor) -> FilePart | None:
        """A guess at the part of a file that a tensor on the host shows."""
        storage = storage_api.storage_of(tensor)
        if source_of(storage) is not None and tensor.nbytes == storage_api.size_of(storage):  # it has been parked
            return source_of(storage)
        is_torchs = storage.resizable()  # torch allocated it, so it is no mapping
        if is_torchs and not tensor.is_pinned():  # safetensors reads into pinned memory on the way to a GPU
            return None
        address = storage_api.address_of(storage) + int(tensor.storage_offset()) * tensor.element_size()
        found = self._look_up(address, tensor)
        if found is None and self._unread:
            paths = list(self._unread)
            self._index_files(paths)
            self._unread = {path: None for path in self._unread if path not in paths}
            found = self._look_up(address, tensor)
        # On Windows, listing a process's files can deadlock, and listing its mappings can crash.
        if found is None and sys.platform != "win32" and time.monotonic() >= self._next_search[is_torchs]:
            start = time.monotonic()
            if not is_torchs:
                self._mappings = host_memory.whole_mappings()  # some were mapped before paging began
            self._index_files([*host_memory.open_files(), *(self._mappings.values() if is_torchs else ())])
            found = self._look_up(address, tensor)
            if found is None:
                self._next_search[is_torchs] = start + (time.monotonic() - start) / _SEARCH_SHARE
        return found

    def _look_up(self, address: int, tensor: Tensor) -> FilePart | None:
        if self._contents and tensor.is_contiguous() and tensor.nbytes >= 2 * _SAMPLE:
            sample = host_memory.bytes_at(address + tensor.nbytes // 2, _SAMPLE).tobytes()
            if (tensor.nbytes, sample) in self._contents:
                return self._contents[tensor.nbytes, sample]
        return next((FilePart(path, address - x.start) for x, path in self._mappings.items() if address in x), None)

    def _index_files(self, paths: list[str]) -> None:
        """For loaders that read in place of mapping. Their tensors are found by their bytes."""
        for path in paths:
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
                if (
                    path.endswith(".safetensors")
                    and (version := (path, os.stat(path).st_mtime_ns)) not in self._indexed
                ):
                    self._indexed.add(version)
                    self._index(OpenFile(path))

    def _index(self, file: OpenFile) -> None:
        def read(offset: int, count: int) -> bytes:
            file.read_into(row := np.zeros(count, np.uint8), offset)
            return row.tobytes()

        length = min(int.from_bytes(read(0, 8), "little"), _LONGEST_HEADER)
        for name, entry in json.loads(read(8, length)).items():
            if name != "__metadata__":
                start, end = (8 + length + each for each in entry["data_offsets"])
                self._contents[end - start, read(start + (end - start) // 2, _SAMPLE)] = FilePart(file.path, start)


def _most_open_files() -> float:
    """The script needs descriptors too, as for its DataLoader's workers."""
    if sys.platform == "win32":
        return _MOST_OPEN_FILES
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST_OPEN_FILES if limit < 0 else min(_MOST_OPEN_FILES, _SHARE_OF_DESCRIPTORS * limit)


def source_of(storage: UntypedStorage) -> FilePart | None:
    source: FilePart | None = vars(storage).get(_SOURCE)
    return source


def note_source(storage: UntypedStorage, source: FilePart | None) -> None:
    if source is not None:
        setattr(storage, _SOURCE, source)


def forget_source(storage: UntypedStorage) -> None:
    vars(storage).pop(_SOURCE, None)
