"""Gives a weight that goes back to the host a private mapping of its file, which takes no RAM until it is written."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from autoplace._torch import storage_api
from autoplace.paging.files.file_copy import FileCopy, OpenFile
from autoplace.paging.operators import argument_tensors

_PARKED = "_autoplace_mapped_from"  # an attribute of parked storages: the copy, and the file's stamp when last checked


class Mappings:
    """Maps each file once for many weights, since a process may have only so many mappings."""

    def __init__(self) -> None:
        self.is_used = False
        # A part is handed out once, or two tensors would see each other's writes.
        self._latest = weakref.WeakKeyDictionary[OpenFile, tuple[weakref.ref[UntypedStorage], set[int]]]()

    def row_of(self, copy: FileCopy) -> Tensor | None:
        """None if the file's name now stands for other bytes."""
        file = copy.file
        reference, handed_out = self._latest.get(file, (lambda: None, set()))
        whole = reference()
        if whole is None or copy.offset in handed_out:
            whole, handed_out = _map(file), set()
        if whole is None or not file.is_unchanged():
            return None
        handed_out.add(copy.offset)
        self._latest[file] = weakref.ref(whole), handed_out
        part = whole[copy.offset : copy.offset + copy.nbytes]
        setattr(part, _PARKED, (copy, file.stamp()))
        self.is_used = True
        file.parked.add(part)
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(part)

    def check(self, values: Iterable[Any]) -> None:
        """A mapping shows what another program writes to its file, so a parked weight is checked at each use.

        Raises:
            PlacementError: A tensor among `values` is parked in a part of a file that has changed.
        """
        for tensor in argument_tensors(values):
            if tensor.is_cpu and storage_api.has_own_memory(tensor):
                attributes = vars(storage_api.storage_of(tensor))
                copy, checked = attributes.get(_PARKED, (None, None))
                if copy is not None and (stamp := copy.file.stamp()) != checked:
                    copy.read_into(np.empty(copy.nbytes, np.uint8))
                    attributes[_PARKED] = copy, stamp


def _map(file: OpenFile) -> UntypedStorage | None:
    try:
        if os.path.samestat(os.stat(file.path), file.status):
            return UntypedStorage.from_file(file.path, False, file.status.st_size)  # type: ignore[return-value]
    except (OSError, RuntimeError):
        pass
    return None
