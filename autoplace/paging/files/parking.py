"""Gives a weight that goes back to the host a private mapping of its file, which takes no RAM until it is written."""

from __future__ import annotations

import os
import weakref

import torch
from torch import Tensor, UntypedStorage

from autoplace.errors import PlacementError
from autoplace.paging.files.file_copy import FileCopy, OpenFile

_FILE = "_autoplace_mapped_from"  # an attribute of parked storages


class Mappings:
    """Maps each file once for many weights, since a process may have only so many mappings."""

    def __init__(self) -> None:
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
        setattr(part, _FILE, file)
        file.parked.add(part)
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(part)


def _map(file: OpenFile) -> UntypedStorage | None:
    try:
        if os.path.samestat(os.stat(file.path), file.status):
            return UntypedStorage.from_file(file.path, False, file.status.st_size)  # type: ignore[return-value]
    except (OSError, RuntimeError):
        pass
    return None


def check_unchanged(storage: UntypedStorage) -> None:
    """A mapping shows what another program writes to its file, so a parked weight is checked before it is used."""
    file = vars(storage).get(_FILE)
    if file is not None and not file.is_unchanged():
        raise PlacementError(
            f"{file.path} has been overwritten since it was loaded, and weights that were moved to the CPU rest in it. "
            "Start again, and save new files under another name while the script runs."
        )
