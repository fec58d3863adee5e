"""Shows a write that nothing declares, such as a raw kernel's, without a second copy of the values."""

import math

import torch
from torch import Tensor

from autoplace import transfer
from autoplace._torch import storage_api, tensor_api

_WORD = 8  # bytes


class Fingerprint:
    """Of the whole storage of a dense tensor. It stays on that device."""

    def __init__(self, tensor: Tensor) -> None:
        self._storage = storage_api.storage_of(tensor)
        self._sum = self._take()

    def has_changed(self) -> bool:
        """The host waits for the device."""
        with transfer.outside_the_model():
            return not torch.equal(self._sum, self._take())

    def _take(self) -> Tensor:
        """A weighted sum of the sums of rows and of columns, so that values which change places show too."""
        with transfer.outside_the_model(), tensor_api.ignoring_subclasses():
            row = torch.empty(0, dtype=torch.uint8, device=self._storage.device).set_(self._storage)
            side = math.isqrt(len(row) // _WORD)
            square = row[: side * side * _WORD].view(torch.int64).view(side, side)
            parts = torch.cat([square.sum(0), square.sum(1), *_in_words(row[side * side * _WORD :])])
            return parts.mul_(torch.arange(1, 2 * len(parts) + 1, 2, device=row.device)).sum()


def _in_words(row: Tensor) -> tuple[Tensor, Tensor]:
    whole = len(row) - len(row) % _WORD
    return row[:whole].view(torch.int64), row[whole:].long()


class Suspicion:
    """Says which calls of some code are checked: the first of each kind, and all once a check has been right."""

    def __init__(self) -> None:
        self._cleared: set[object] = set()
        self._is_proved = False

    def applies_to(self, kind: object) -> bool:
        return self._is_proved or kind not in self._cleared

    def note(self, kind: object, was_right: bool) -> None:
        self._cleared.add(kind)
        self._is_proved |= was_right
