"""Where the bytes of a home storage are, once it has met a borrowed card.

Every place that a `Twin` lists has the current bytes. So before a write, all places but one are given up.
"""

from __future__ import annotations

import threading
import weakref

from torch import Tensor, UntypedStorage

from autoplace._torch import storage_api


class Twin(weakref.ref[UntypedStorage]):
    __slots__ = ("far", "has_crossed", "is_home", "key", "nbytes")
    key: int
    nbytes: int
    is_home: bool  # the storage itself has the bytes, or its page has
    far: dict[int, Tensor]  # by card: a tensor that starts where its storage does
    has_crossed: bool


class TwinTable:
    def __init__(self) -> None:
        # Held from the choice of an operator's card until it has been launched. Take it before the ledger's lock.
        self.lock = threading.RLock()
        self.by_key: dict[int, Twin] = {}

    def add(self, storage: UntypedStorage, nbytes: int, far: dict[int, Tensor], is_home: bool) -> Twin:
        twin = Twin(storage, self.on_death)
        twin.key, twin.nbytes = storage_api.key_of_storage(storage), nbytes
        twin.far, twin.is_home, twin.has_crossed = far, is_home, False
        self.by_key[twin.key] = twin
        return twin

    def away(self, key: int) -> Twin | None:
        """The twin of a storage that has no bytes at home."""
        twin = self.by_key.get(key)
        return None if twin is None or twin.is_home else twin

    def with_bytes(self, tensor: Tensor) -> Tensor:
        """A tensor in the storage that has this one's bytes. A borrowed card comes before home."""
        twin = self.by_key.get(storage_api.key_of(tensor))
        return tensor if twin is None else next(iter(twin.far.values()), tensor)

    def bytes_away(self) -> int:
        return sum(twin.nbytes for twin in list(self.by_key.values()) if not twin.is_home)

    def on_death(self, twin: Twin) -> None:
        if self.by_key.get(twin.key) is twin:
            del self.by_key[twin.key]
