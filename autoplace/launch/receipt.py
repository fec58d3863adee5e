"""Tells the launcher that some process below it has paging on. It is a file, which such a process deletes."""

import contextlib
import os
import sys
import tempfile

from autoplace.text.console import say

_VARIABLE = "AUTOPLACE_RECEIPT"
_PREFIX = "autoplace-waiting-"


def expect() -> str:
    descriptor, path = tempfile.mkstemp(prefix=_PREFIX)
    os.close(descriptor)
    os.environ[_VARIABLE] = path
    return path


def confirm() -> None:
    path = os.environ.get(_VARIABLE, "")
    if os.path.basename(path).startswith(_PREFIX):
        with contextlib.suppress(OSError):
            os.remove(path)


def complain_if_missing(path: str) -> None:
    try:
        os.remove(path)
    except OSError:
        return
    say(
        "No process of this command used a GPU through autoplace. If the trainer has an environment of its own, "
        f"install autoplace into that one too. This launcher's is {sys.prefix}."
    )
