"""Uploads from ordinary host memory, through a few pinned buffers.

A device can only overlap a copy with its compute if the host's end is pinned. So the host copies each piece into a
pinned buffer, and the device takes it from there.
"""

import collections
from types import ModuleType
from typing import Any

import torch

from autoplace.transfer import pinned

_LARGEST_BUFFER = 64 << 20


def as_bytes(tensor: torch.Tensor) -> torch.Tensor | None:
    """Its memory as one row, if that has no gaps or overlaps."""
    if not tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous():
        return None
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class Staging:
    def __init__(self, stream: Any, backend: ModuleType) -> None:
        self._stream, self._backend = stream, backend
        self._buffers = collections.deque[tuple[torch.Tensor, Any]]()  # each with the event after which it is free
        self._filled = 0  # of the last buffer

    def upload(self, copy: torch.Tensor, source: torch.Tensor, upload_bytes: int) -> bool:
        """Fill `copy` on the stream, which must be current. False if it has gaps, or if nothing can be pinned.

        `upload_bytes` is the size of the whole upload that this is part of, and sets the size of the buffers.
        """
        target, row = as_bytes(copy), as_bytes(source)
        if target is None or row is None:
            return False
        done = 0
        while done < len(row):
            is_full = not self._buffers or self._filled == len(self._buffers[-1][0])
            if is_full and not self._next_buffer(upload_bytes):
                return False
            buffer, freed = self._buffers[-1]
            piece = buffer[self._filled : self._filled + len(row) - done]
            self._filled += len(piece)
            try:
                target[done : done + len(piece)].copy_(piece.copy_(row[done : done + len(piece)]), non_blocking=True)
            finally:
                freed.record(self._stream)
            done += len(piece)
        return True

    def _next_buffer(self, upload_bytes: int) -> bool:
        """Add a buffer or wait for the oldest. With room for two uploads, the host fills one as the other crosses."""
        size = min(pinned.power_of_two(upload_bytes // 8), _LARGEST_BUFFER)
        held = sum(len(buffer) for buffer, _ in self._buffers)
        buffer = pinned.buffer(size) if held < 2 * upload_bytes else None
        if buffer is not None:
            self._buffers.append((buffer, self._backend.Event()))
        elif self._buffers:
            self._buffers[0][1].synchronize()
            self._buffers.rotate(-1)
        self._filled = 0
        return bool(self._buffers)
