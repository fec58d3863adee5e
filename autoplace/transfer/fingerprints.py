"""Shows a write that nothing declares, such as a raw kernel's, without a second copy of the values."""

import math

import torch
from torch import Tensor

from autoplace import transfer
from autoplace._torch import storage_api, tensor_api

_WORD = 8  # bytes
_HALF_A_WORD = 32  # bits
_MIXER = 0x2545F4914F6CDD1D  # odd, so that multiplying by it loses no bit


def fingerprint(tensor: Tensor) -> Tensor:
    """One number for the bytes that a dense tensor spans. It stays on the tensor's device.

    Rows and columns are both summed, so that values which change places show. Sums would miss an even number of
    changed signs, so each row's largest word counts too.
    """
    with transfer.outside_the_model(), tensor_api.ignoring_subclasses():
        start, end = (x * tensor.element_size() for x in (tensor_api.span_of(tensor) if tensor.numel() else (0, 0)))
        whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage_api.storage_of(tensor))
        row = whole[start - start % _WORD : end]
        side = math.isqrt(len(row) // _WORD)
        square = row[: side * side * _WORD].view(torch.int64).view(side, side)
        lines = (square.sum(0), square.sum(1), square.amax(1)) if side else ()
        parts = torch.cat([*lines, *_in_words(row[side * side * _WORD :])])
        parts += torch.arange(len(parts), device=row.device) * _MIXER
        for _ in range(2):  # so that changes in two parts do not cancel
            parts = (parts ^ (parts >> _HALF_A_WORD)) * _MIXER
        return parts.sum()


def has_changed(tensor: Tensor, earlier: Tensor) -> bool:
    """Since it had that fingerprint. The host waits for the device."""
    with transfer.outside_the_model():
        return not torch.equal(fingerprint(tensor), earlier)


def _in_words(row: Tensor) -> tuple[Tensor, Tensor]:
    whole = len(row) - len(row) % _WORD
    return row[:whole].view(torch.int64), row[whole:].long()


class Suspicion:
    """Says which calls of some code are checked: the first of each kind, and all once a check has been right."""

    def __init__(self) -> None:
        self._cleared: set[object] = set()
        self.is_proved = False

    def applies_to(self, kind: object) -> bool:
        return self.is_proved or kind not in self._cleared

    def note(self, kind: object, was_right: bool, has_failed: bool) -> None:
        """A call that has failed may not have come to the place."""
        if not has_failed:
            self._cleared.add(kind)
        self.is_proved |= was_right
