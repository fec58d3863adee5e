"""A part of a file that holds a page's bytes."""

from __future__ import annotations

import os
import threading
import weakref
import zlib
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from autoplace.errors import PlacementError
from autoplace.paging.page import Backing

Bytes = NDArray[np.uint8]

_PIECE = 4 << 20
_ROW = 512  # words
_FACTORS = np.random.default_rng(0).integers(0, 1 << 63, _ROW, dtype=np.uint64) * np.uint64(2) + np.uint64(1)


class OpenFile:
    """It stays open while a page needs it, so that deleting or replacing its name loses nothing."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        self.status = os.fstat(self._file.fileno())
        self.parked = weakref.WeakSet[torch.UntypedStorage]()  # weights on the host that are mappings of it
        self.close = weakref.finalize(self, self._file.close)

    def stamp(self) -> tuple[int, int]:
        now = os.fstat(self._file.fileno())
        return now.st_size, now.st_mtime_ns

    def is_unchanged(self) -> bool:
        return self.stamp() == (self.status.st_size, self.status.st_mtime_ns)

    def read_into(self, target: Bytes, offset: int) -> bool:
        """False if the file ends first."""
        rest = target.data
        with self._lock:
            self._file.seek(offset)
            while len(rest) and (count := self._file.readinto(rest)):
                rest = rest[count:]
        return not len(rest)


class FilePart(NamedTuple):
    """A guess. It names the file and does not open it, so a script that needs no paging keeps no file open."""

    path: str
    offset: int


class FileCopy:
    """While there is room, the bytes are also `cached` in the host's memory."""

    is_in_a_file = True

    def __init__(self, file: OpenFile, offset: int, row: Bytes) -> None:
        self.file, self.offset, self.nbytes = file, offset, len(row)
        self._checksum = _checksum(row)
        self.cached: Backing | None = None
        self.reads = 0

    @classmethod
    def if_equal(cls, file: OpenFile, offset: int, row: Bytes) -> FileCopy | None:
        piece = np.empty(min(len(row), _PIECE), np.uint8)
        for start in range(0, len(row), _PIECE):
            own = row[start : start + _PIECE]
            if not file.read_into(piece[: len(own)], offset + start) or not np.array_equal(piece[: len(own)], own):
                return None
        return cls(file, offset, row)

    @property
    def is_pinned(self) -> bool:
        return self.cached is not None and self.cached.is_pinned

    @property
    def takes_memory(self) -> bool:
        return self.cached is not None

    def read(self) -> Tensor:
        if self.cached is not None:
            return self.cached.read()
        row = np.empty(self.nbytes, np.uint8)
        self.read_into(row)
        return torch.from_numpy(row)

    def read_into(self, row: Bytes) -> None:
        try:
            is_whole = self.file.read_into(row, self.offset)
        except OSError as error:
            raise PlacementError(f"Weights that rest in {self.file.path} cannot be read: {error.strerror}.") from error
        if not is_whole or _checksum(row) != self._checksum:
            raise PlacementError(
                f"{self.file.path} has been {'overwritten' if is_whole else 'cut short'} since it was loaded, and "
                "weights that were paged out rest in it. Put the old file's contents back, or start again. "
                "Save new files under another name while the script runs."
            )

    def address(self) -> None:
        """None, because a write to the cached bytes would be lost when they are dropped."""

    def release(self) -> None:
        cached, self.cached = self.cached, None
        if cached is not None:
            cached.release()


def _checksum(row: Bytes) -> int:
    """A CRC of weighted sums of its words. A CRC of the bytes themselves would be slower than a good disk."""
    whole = len(row) // (8 * _ROW) * (8 * _ROW)
    sums = np.einsum("ij,j->i", row[:whole].view(np.uint64).reshape(-1, _ROW), _FACTORS)
    return zlib.crc32(row[whole:].data, zlib.crc32(sums.data))
