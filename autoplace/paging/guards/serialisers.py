"""TorchScript's savers, which read each storage's size in C++ before they copy it with an operator."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from autoplace._torch import storage_api
from autoplace.paging import access
from autoplace.paging.guards.patches import Patches
from autoplace.paging.ledger import Ledger
from autoplace.paging.page import OUT


def install(patches: Patches) -> None:
    for owner, name in storage_api.SERIALISERS:
        patches.guard(owner, name, _save)


def _save(ledger: Ledger, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not ledger.is_busy:
        return original(*args, **kwargs)
    with ledger.twins.lock:
        if not storage_api.CAN_MIRROR:  # this torch cannot show a size without memory, so all must be on the device
            access.end_paging(ledger, f"With torch {torch.__version__}, saving TorchScript")
            return original(*args, **kwargs)
        if ledger.lender is not None:
            ledger.lender.recall_all()
        with _true_sizes(ledger), ledger.holds.holding():  # inside a hold, nothing goes to another card
            return original(*args, **kwargs)


@contextlib.contextmanager
def _true_sizes(ledger: Ledger) -> Iterator[None]:
    def show(is_on: bool) -> None:
        with ledger.lock:
            for card in ledger.cards.values():
                card.copier.shows_sizes = is_on
                for page in card.pages.values():
                    if page.state is OUT and (storage := page()) is not None:
                        card.copier.show_again(page, storage)

    try:
        show(True)
        yield
    finally:
        show(False)
