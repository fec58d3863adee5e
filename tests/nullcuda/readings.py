"""What the null cards have done, and what the process would take of the RAM."""

import ctypes
from typing import NamedTuple


class Counts(NamedTuple):
    """Totals since the start. The first three are one card's, and the others the process's."""

    busy: float  # seconds of compute
    uploaded: float
    downloaded: float
    host_waited: float
    launches: float
    frees: float


class _Heap(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in ("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "ford", "keep")
    )


def counts(card):
    values = (ctypes.c_double * len(Counts._fields))()
    ctypes.CDLL(None).nullcuda_counts(card, values)
    return Counts(*values)


def host_bytes():
    """The heap and the pinned memory, as if their large buffers were really written."""
    library = ctypes.CDLL(None)
    library.mallinfo2.restype, library.nullcuda_pinned.restype = _Heap, ctypes.c_size_t
    heap = library.mallinfo2()
    return heap.hblkhd + heap.uordblks + library.nullcuda_pinned()
