"""Translates one operator's arguments for a borrowed card, and its results for the script."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from autoplace._torch import storage_api
from autoplace._torch.storage_api import key_of, with_geometry
from autoplace.paging.ledger import Ledger
from autoplace.paging.lending.carrier import Carrier
from autoplace.paging.operators import PLAIN_VALUES


class Aliases:
    __slots__ = ("_carrier", "_far", "_home", "_ledger", "_pairs", "_written", "meets_the_host")

    def __init__(
        self, ledger: Ledger, carrier: Carrier, home: torch.device, far: torch.device, written: Collection[int]
    ) -> None:
        self._ledger, self._carrier, self._home, self._far, self._written = ledger, carrier, home, far, written
        self._pairs: list[tuple[Tensor, Tensor]] = []  # each tensor on the borrowed card, with the script's
        self.meets_the_host = False

    def lower(self, values: Iterable[Any]) -> list[Any]:
        lowered = []
        for value in values:
            kind = type(value)
            if kind is torch.device:
                self.meets_the_host |= value.type == "cpu"
                value = self._far if value.type == self._home.type else value
            elif kind in PLAIN_VALUES:
                pass
            elif kind is list or kind is tuple:
                value = self.lower(value)
            elif isinstance(value, Tensor):
                if value.get_device() < 0:
                    self.meets_the_host = True
                else:
                    value = self._alias(value)
            lowered.append(value)
        return lowered

    def lift(self, result: Any) -> Any:
        if type(result) is not Tensor:
            return type(result)(map(self.lift, result)) if isinstance(result, (list, tuple)) else result
        if result.get_device() != self._far.index:
            return result
        if not storage_api.is_ordinary(result):
            return self._carrier.copy_to(result, self._home.index)
        key, sharer = key_of(result), None
        for alias, own in self._pairs:
            if alias is result:
                return own
            if key_of(alias) == key:
                sharer = own
        if sharer is None:
            start = torch.empty(0, dtype=result.dtype, device=self._home)
            self._give_twin(start, result)
        else:
            start = storage_api.start_of(storage_api.storage_of(sharer), result.dtype)
        label = with_geometry(start, result.shape, result.stride(), result.storage_offset())
        self._pairs.append((result, label))
        return label

    def _alias(self, tensor: Tensor) -> Tensor:
        key, index = key_of(tensor), self._far.index
        twin, is_written = self._ledger.twins.by_key.get(key), key in self._written
        start = None if twin is None else twin.far.get(index)
        if twin is None or start is None or (is_written and (twin.is_home or len(twin.far) > 1)):
            start = self._sent(tensor, is_written)
        if start.dtype is not tensor.dtype:
            start = storage_api.start_of(storage_api.storage_of(start), tensor.dtype)
            if twin is not None and index in twin.far:
                twin.far[index] = start
        if type(tensor) is not Tensor:
            self._ledger.note_weight(tensor)
        alias = with_geometry(start, tensor.shape, tensor.stride(), tensor.storage_offset())
        self._pairs.append((alias, tensor))
        return alias

    def _sent(self, tensor: Tensor, is_written: bool) -> Tensor:
        """A fixed storage gets no twin. Its views must still share one copy, as they share their memory."""
        for alias, own in self._pairs:
            if key_of(own) == key_of(tensor):
                return with_geometry(alias, (0,), (1,), -alias.storage_offset())
        return self._carrier.send(storage_api.storage_of(tensor), self._far.index, is_written)

    def _give_twin(self, label: Tensor, result: Tensor) -> None:
        storage = storage_api.storage_of(result)
        page = self._ledger.pages.get(key_of(result))  # another thread may have evicted it already
        nbytes = storage_api.size_of(storage) if page is None else page.nbytes
        if nbytes:
            start = with_geometry(result, (0,), (1,), -result.storage_offset()) if result.storage_offset() else result
            self._ledger.twins.add(storage_api.storage_of(label), nbytes, {self._far.index: start}, is_home=False)
