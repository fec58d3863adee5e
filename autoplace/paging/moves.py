"""The whole module that this thread is moving, of which paging sees one weight at a time."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from torch import Tensor, nn

from autoplace._torch import storage_api
from autoplace.paging import holds
from autoplace.paging.card import Card
from autoplace.paging.ledger import Ledger
from autoplace.text.progress import Progress


class _Move(threading.local):
    module: nn.Module | None = None
    _progress: Progress | None = None  # from the first weight that really crosses
    _card: Card | None = None
    _inside_parameters: holds.Keys | None = None

    @contextlib.contextmanager
    def of(self, module: nn.Module) -> Iterator[None]:
        try:
            self.module = module
            yield
        finally:
            if self._card is not None:
                self._card.arrivals.end()
            self.module = self._progress = self._card = self._inside_parameters = None

    def advance(self, nbytes: int) -> None:
        if self.module is not None:
            if self._progress is None:
                self._progress = Progress(f"of {type(self.module).__name__} have moved", _bytes(self._weights()))
            self._progress.advance(nbytes)

    def is_parameter(self, tensor: Tensor) -> bool:
        """A quantised parameter moves as the plain tensors inside it."""
        if isinstance(tensor, nn.Parameter):
            return True
        if self.module is not None and self._inside_parameters is None:
            self._inside_parameters = holds.keys_of(
                [x for x in self.module.parameters() if not nn.parameter.is_lazy(x)]
            )
        return storage_api.key_of(tensor) in (self._inside_parameters or ())

    def bytes_left(self) -> int:
        return 0 if self._progress is None else self._progress.total - self._progress.done

    def announce_to(self, ledger: Ledger, card: Card) -> None:
        """Tell the card, once, how much of the module is still on the host."""
        if self.module is not None and self._card is None:
            self._card = card
            ledger.announce(card, _bytes([weight for weight in self._weights() if weight.is_cpu]))

    def _weights(self) -> list[Tensor]:
        weights = [] if self.module is None else [*self.module.parameters(), *self.module.buffers()]
        return storage_api.dense_parts(weight for weight in weights if not nn.parameter.is_lazy(weight))


def _bytes(tensors: list[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


current_move = _Move()
