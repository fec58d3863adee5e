"""The script's waits and events cover the borrowed cards, so that its timings hold all the work that it has queued.

No value depends on this, since `lending/` itself orders every tensor that crosses, and every copy from and to the host.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from autoplace.paging.guards.patches import Patches
from autoplace.paging.ledger import Ledger

Original = Callable[..., Any]


def install(patches: Patches, home: torch.device) -> None:
    backend = torch.get_device_module(home.type)
    for owner in (backend, torch.accelerator):
        patches.guard(owner, "synchronize", functools.partial(_wait_for_device, home))
    for name in ("synchronize", "query"):
        patches.guard(backend.Stream, name, functools.partial(_wait_for_stream, home))
    patches.guard(backend.Event, "record", functools.partial(_record, home))


def _wait_for_device(home: torch.device, ledger: Ledger, original: Original, *args: Any, **kwargs: Any) -> Any:
    _join(home, ledger, None)
    for card in list(ledger.lender.borrowed.values()) if ledger.lender is not None else ():
        original(card.device)
    return original(*args, **kwargs)


def _wait_for_stream(home: torch.device, ledger: Ledger, original: Original, stream: Any) -> Any:
    _join(home, ledger, stream)
    return original(stream)


def _record(home: torch.device, ledger: Ledger, original: Original, event: Any, *args: Any, **kwargs: Any) -> Any:
    _join(home, ledger, args[0] if args else kwargs.get("stream"))
    return original(event, *args, **kwargs)


def _join(home: torch.device, ledger: Ledger, stream: Any) -> None:
    """Paging's own events are left as they are, or the cards could never work at once."""
    if ledger.lender is not None and ledger.holds.running.get(threading.get_ident()) is None and not ledger.is_moving():
        stream = torch.get_device_module(home.type).current_stream(home) if stream is None else stream
        if stream.device == home:
            ledger.lender.join(stream)
