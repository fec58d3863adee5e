"""Runs a command that is not a Python script. Its arguments, signals and exit code are those of a direct start."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from typing import NoReturn

from autoplace.launch import receipt

_PYTHON = (".py", ".pyw", ".pyc", ".pyz", ".zip")
_NOT_PYTHON = (".sh", ".bash", ".bat", ".cmd", ".exe", ".com")
_LONGEST_LINE = 512


def is_python(target: str) -> bool:
    """Whether it names what `python` would run."""
    if os.path.isdir(target):
        return os.path.isfile(os.path.join(target, "__main__.py"))
    if not os.path.isfile(target) or target.lower().endswith(_NOT_PYTHON):
        return False
    return target.lower().endswith(_PYTHON) or not (os.access(target, os.X_OK) or _interpreter_of(target))


def find(target: str) -> list[str] | None:
    """The words that start it. An environment that has not been activated still has its own commands."""
    if os.path.isfile(target):
        path = os.path.abspath(target)
        if sys.platform == "win32":
            return ["bash", path] if target.endswith((".sh", ".bash")) else [path]
        if interpreter := _interpreter_of(path):
            return [*interpreter, path]
        is_a_program = os.access(path, os.X_OK) and b"\0" in _first_line(path)
        return [path] if is_a_program else [shutil.which("bash") or "sh", path]
    found = shutil.which(target) or shutil.which(target, path=sysconfig.get_path("scripts"))
    return None if found is None else [found]


def run(words: Sequence[str], waiting: str) -> int:
    """`waiting` is the receipt's file."""
    if sys.platform != "win32":
        _become(words, waiting)
    signal.signal(signal.SIGINT, lambda *_: None)  # the console sends Ctrl-C to the command too
    code = subprocess.call(words)
    receipt.complain_if_missing(waiting)
    return code


def _become(words: Sequence[str], waiting: str) -> NoReturn:
    """The command takes this process over. A watcher, which is not its child, waits for it to close a pipe."""
    ended, running = os.pipe()
    os.set_inheritable(running, True)
    sys.stdout.flush()
    if not (child := os.fork()):
        try:
            if not os.fork():
                os.setsid()
                for descriptor in (running, 0, 1):
                    os.close(descriptor)
                os.read(ended, 1)
                receipt.complain_if_missing(waiting)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execvp(words[0], list(words))


def has_windows_line_ends(words: Sequence[str]) -> bool:
    """A shell would take the carriage returns for parts of its commands."""
    is_for_a_shell = sys.platform != "win32" and len(words) > 1 and words[-2].endswith("sh")
    return is_for_a_shell and _first_line(words[-1]).endswith(b"\r\n")


def _interpreter_of(path: str) -> list[str]:
    """As the system reads it: a program, and at most one argument."""
    line = os.fsdecode(_first_line(path))
    return line[2:].strip().split(None, 1) if line.startswith("#!") else []


def _first_line(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.readline(_LONGEST_LINE)
