"""Looking up torch's private names, and proving that a feature which rests on them works."""

import pkgutil
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from autoplace._torch import NEWEST, OLDEST
from autoplace.errors import PlacementError

_PROVING = "autoplace-proof"


def is_proving() -> bool:
    """Whether this thread runs a proof, whose modules and tensors are not the program's."""
    return threading.current_thread().name.startswith(_PROVING)


def find(name: str, fallback: Any = lambda *_: None) -> Any:
    """`name` is written "package.module:attribute"."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return fallback


def unsupported(feature: str, otherwise: str = "") -> PlacementError:
    return PlacementError(
        f"{feature} does not work with torch {torch.__version__}, whose internals are not what autoplace expects. "
        f"This release supports torch {OLDEST} to {NEWEST}. Install one of those, or upgrade autoplace."
        + (otherwise and f" {otherwise}")
    )


class Feature:
    """Something that must be seen to work on this torch before autoplace relies on it."""

    def __init__(self, name: str, proof: Callable[[], bool], otherwise: str = "") -> None:
        self.name, self._proof, self._otherwise = name, proof, otherwise
        self.proven = self._has_failed = False

    def works(self) -> bool:
        """For a feature that only saves time, and so can be left out."""
        try:
            if not self._has_failed:
                self.require()
        except PlacementError as error:
            self._has_failed = True
            warnings.warn(str(error), stacklevel=2)
        return self.proven

    def require(self, on_this_thread: bool = False) -> None:
        """A new thread has none of the caller's modes, hooks, autocast or gradient state.

        But while torch is being imported, its imports would wait for this thread.
        """
        if self.proven:
            return
        try:
            if on_this_thread:
                self.proven = self._proof()
            else:
                with ThreadPoolExecutor(1, _PROVING) as pool:
                    self.proven = pool.submit(self._proof).result()
        except Exception as error:
            raise unsupported(self.name, self._otherwise) from error
        if not self.proven:
            raise unsupported(self.name, self._otherwise)
