"""All of autoplace's pinned host memory, from which a device can copy while it computes.

Pinned memory cannot be swapped out, and Windows pins at most half of the RAM. So streaming and paging draw on one
budget. *Slabs*, in which weights and pages rest, get a share of the RAM. The *buffers* through which everything else is
uploaded get a little more, so that they are still there when the slabs have taken all of theirs.
"""

import contextlib
import threading
import weakref
from typing import Any

import torch

from autoplace._torch.host_cache import empty_host_cache
from autoplace.hardware.devices import rank_variable
from autoplace.hardware.host_memory import total_bytes

ALIGNMENT = 256
LARGEST_SLAB = 1 << 30  # some kernels refuse to pin 2 GiB at once
USUAL_SHARE = 0.4  # of the RAM
_BUFFERS_SHARE = 0.05


class _Budget:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.slabs = self.buffers = 0  # bytes
        self.has_released = False
        self.readers: set[Any] = set()  # streams that have been given uploads


_budget = _Budget()


def pinned_bytes() -> int:
    return _budget.slabs + _budget.buffers


def room_for_slabs(share: float = USUAL_SHARE) -> float:
    return _own_part(share) - pinned_bytes()


def slab(nbytes: int, share: float = USUAL_SHARE) -> torch.Tensor | None:
    """A row of bytes. None if the processes of this node would then pin more than `share` of its RAM."""
    with _budget.lock:
        return _allocate(nbytes, is_buffer=False) if nbytes <= room_for_slabs(share) else None


def buffer(nbytes: int) -> torch.Tensor | None:
    """A row of bytes for copies to pass through. None if there are enough of those."""
    with _budget.lock:
        return _allocate(nbytes, is_buffer=True) if _budget.buffers + nbytes <= _own_part(_BUFFERS_SHARE) else None


def note_reader(stream: Any) -> None:
    """The stream has been given uploads, which may read from the slabs."""
    with _budget.lock:
        _budget.readers.add(stream)


def return_released() -> None:
    """Hand what has been freed back to the system. torch would keep it, although the budget no longer counts it."""
    if _budget.has_released:
        _budget.has_released = False
        with contextlib.suppress(RuntimeError):  # not every backend has such a cache
            empty_host_cache()


def power_of_two(nbytes: int) -> int:
    """What torch rounds a pinned allocation up to."""
    return 1 << max(nbytes - 1, 0).bit_length()


def padded(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def _own_part(share: float) -> float:
    return share * total_bytes() / max(rank_variable("LOCAL_WORLD_SIZE", default=1), 1)


def _allocate(nbytes: int, is_buffer: bool) -> torch.Tensor | None:
    """None if the backend or the system refuses."""
    return_released()
    try:
        try:
            row = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        except NotImplementedError:
            row = torch.empty(nbytes, dtype=torch.uint8, device="cpu").pin_memory()
    except RuntimeError:
        return None
    weakref.finalize(row.untyped_storage(), _release, nbytes, is_buffer).atexit = False
    _count(nbytes, is_buffer)
    return row


def _count(nbytes: int, is_buffer: bool) -> None:
    if is_buffer:
        _budget.buffers += nbytes
    else:
        _budget.slabs += nbytes


def _release(nbytes: int, is_buffer: bool) -> None:
    """Wait for uploads first. torch cannot trace one from a part of a slab to the slab, and would reuse it at once."""
    with _budget.lock:
        _count(-nbytes, is_buffer)
        _budget.has_released = True
        while _budget.readers:
            stream = _budget.readers.pop()
            if not stream.query():
                stream.synchronize()
