"""Copies pages out of a file before the script itself overwrites it, as a trainer does with its last checkpoint."""

from __future__ import annotations

import builtins
import functools
import io
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from autoplace._torch import storage_api
from autoplace.errors import OutOfRoomError
from autoplace.paging.files.file_copy import FileCopy
from autoplace.paging.guards.patches import Patches
from autoplace.paging.host import HostIsFull
from autoplace.paging.ledger import Ledger
from autoplace.paging.mode import MODE
from autoplace.paging.page import OUT

Original = Callable[..., Any]


def install(patches: Patches) -> None:
    assert MODE.ledger is not None
    MODE.ledger.resting.files.on_first_file = functools.partial(_guard_writers, patches)
    if sys.platform == "win32":  # where the open files cannot be listed safely
        _guard_open(patches)


def _guard_writers(patches: Patches) -> None:
    """Not before a page rests in a file, since every `open` then goes through a guard."""
    if sys.platform != "win32":
        _guard_open(patches)
    patches.guard(os, "truncate", functools.partial(_change, 0))
    patches.guard(torch.serialization, storage_api.OPENS_FOR_SAVE, functools.partial(_change, 0))
    patches.when_imported(
        "safetensors.torch", lambda module: patches.guard(module, "serialize_file", functools.partial(_change, 1))
    )
    if sys.platform == "win32":  # it refuses to delete or replace a file that is open
        for name, position in (("remove", 0), ("unlink", 0), ("rename", 0), ("replace", 0), ("replace", 1)):
            patches.guard(os, name, functools.partial(_change, position))


def _guard_open(patches: Patches) -> None:
    for owner in (builtins, io):
        patches.guard(owner, "open", _open)


def _open(ledger: Ledger, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    mode = args[1] if len(args) > 1 else kwargs.get("mode", "r")
    path = args[0] if args else kwargs.get("file")
    if isinstance(mode, str) and ("w" in mode or "+" in mode):
        _copy_out(ledger, path)
    elif isinstance(path, (str, os.PathLike)):
        ledger.resting.files.note_reading(path)
    return original(*args, **kwargs)


def _change(position: int, ledger: Ledger, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    _copy_out(ledger, args[position] if len(args) > position else kwargs.get("filename"))
    return original(*args, **kwargs)


def _copy_out(ledger: Ledger, path: Any) -> None:
    try:
        status = os.stat(path)
    except (OSError, TypeError, ValueError):
        return
    file = ledger.resting.files.open_files.get((status.st_dev, status.st_ino))
    if file is None:
        return
    with ledger.lock:
        ledger.settle()
        try:
            if file.parked:  # RAM was too short for them, and a mapping cannot be taken from under a tensor
                raise HostIsFull
            for page in list(ledger.pages.values()):
                page.forget_casts()
                if isinstance(page.copy, FileCopy) and page.copy.file is file:
                    ledger.resting.leave_file(page) if page.state is OUT else ledger.cards[page.index].drop_copy(page)
        except HostIsFull:
            raise OutOfRoomError(
                f"The host is out of memory. Weights that were paged out rest in {file.path}, and would have to move "
                "to RAM before it is overwritten. The file is unchanged. Save under another name."
            ) from None
        del ledger.resting.files.open_files[status.st_dev, status.st_ino]
        file.close()
