"""Packs streamed weights into pinned slabs, in place, so that their uploads overlap with compute."""

import ctypes
import sys
from collections.abc import Iterable, Iterator

import torch

from autoplace.hardware.host_memory import mapped_files
from autoplace.transfer import pinned
from autoplace.transfer.pinned import LARGEST_SLAB, power_of_two
from autoplace.transfer.staging import as_bytes

_WORTH_RETURNING = 1 << 20


def pin_in_place(tensors: Iterable[torch.Tensor], share: float, block_bytes: int) -> None:
    """Move tensors into pinned slabs, until the processes of this node have pinned `share` of its RAM.

    torch rounds a pinned allocation up to a power of two, so tensors are packed into slabs of such sizes. What is
    mapped from a file stays there, since the system can drop those pages.
    """
    groups: dict[tuple[object, ...], list[torch.Tensor]] = {}
    for tensor in tensors:
        fits_a_slab = tensor.is_cpu and 0 < tensor.nbytes <= LARGEST_SLAB
        if fits_a_slab and not tensor.data.is_pinned() and as_bytes(tensor.data) is not None:
            groups.setdefault((tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()), []).append(tensor)
    foreign = any(not group[0].untyped_storage().resizable() for group in groups.values())
    mapped = mapped_files() if foreign else []
    private = [group for group in groups.values() if not any(group[0].data_ptr() in span for span in mapped)]
    for size, members in _slabs(private, block_bytes):
        slab = pinned.slab(size, share)
        if slab is None:
            return
        memory, offset = slab.numpy(), 0
        for group in members:
            old = group[0].data
            # A storage of its own: savers take views of one storage for tied weights, and drop all but one.
            row = torch.frombuffer(memory, dtype=torch.uint8, count=old.nbytes, offset=offset)
            new = row.view(old.dtype).as_strided(old.shape, old.stride()).copy_(old)
            for tensor in group:
                tensor.data = new
            offset += _padded(group)
        if size >= _WORTH_RETURNING:
            _return_freed_memory()


def _return_freed_memory() -> None:
    """glibc keeps freed allocations of up to 32 MiB, so that weights would take their room twice."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _padded(group: list[torch.Tensor]) -> int:
    return pinned.padded(group[0].nbytes)


def _slabs(groups: list[list[torch.Tensor]], block_bytes: int) -> Iterator[tuple[int, list[list[torch.Tensor]]]]:
    """Each slab takes the size that it fills best. It stays near a block's, as it exists beside what it replaces."""
    left = sorted(((_padded(group), group) for group in groups), key=lambda item: -item[0])
    while left:
        sizes = [power_of_two(left[0][0])]
        while 2 * sizes[-1] <= min(3 * block_bytes, LARGEST_SLAB):
            sizes.append(2 * sizes[-1])
        fills = []
        for size in sizes:
            room, chosen = size, set()
            for index, (nbytes, _) in enumerate(left):
                if nbytes <= room:
                    room -= nbytes
                    chosen.add(index)
            fills.append((room / size, size, chosen))
        _, size, chosen = min(fills, key=lambda fill: fill[:2])
        yield size, [left[index][1] for index in sorted(chosen)]
        left = [item for index, item in enumerate(left) if index not in chosen]
