"""A Ctrl-C that comes while a tensor dies. Python would print it and go on, and paging would miss the death."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable
from typing import Any

from autoplace.paging.guards.patches import Patches
from autoplace.paging.guards.signals import repeater
from autoplace.paging.ledger import Ledger


def install(patches: Patches) -> None:
    patches.guard(sys, "unraisablehook", _swallowed)


def _swallowed(ledger: Ledger, original: Callable[[Any], object], report: Any) -> object:
    """Its caller drops what it returns, and that raises the signal again."""
    if report.exc_type is not KeyboardInterrupt:
        return original(report)
    ledger.note_missed_deaths()
    return repeater(signal.SIGINT)()
