"""Finds out whether a custom operator writes weights although its schema says that it only reads them.

A weight that is only read keeps its copy on the host, so such a write would be lost when it leaves. But to distrust
every custom operator would download all quantised weights at every step. So the first time that an operator gets a
weight, the weight is compared with its copy afterwards. An operator that has changed one is never trusted again.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from autoplace._torch import operator_api, storage_api
from autoplace.paging.ledger import Ledger
from autoplace.paging.operators import Operator, argument_tensors
from autoplace.paging.page import HERE

_WORD = 8  # bytes


def look_for_writes(ledger: Ledger, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """The operator has just run, and its operands are still held."""
    flags = tuple(value for value in (*args, *kwargs.values()) if isinstance(value, (bool, str)))
    with ledger.lock, operator_api.unobserved():
        for tensor in storage_api.dense_parts(argument_tensors((args, kwargs))):
            page = ledger.pages.get(storage_api.key_of(tensor))
            if (
                page is None
                or page.state is not HERE
                or page.copy is None
                or (page.name, flags) in operator.has_only_read
            ):
                continue
            card = ledger.cards[page.index]
            now = card.copier.read_now(page, storage_api.storage_of(tensor))
            if _are_equal(now, card.copier.bytes_on_host(page.copy)):
                operator.has_only_read.add((page.name, flags))
            else:
                operator.written = None
                card.prepare(page, is_written=True)


def _are_equal(left: torch.Tensor, right: torch.Tensor) -> bool:
    """For rows of bytes. torch compares one element at a time, so whole words are eight times as quick."""
    if len(left) % _WORD == right.storage_offset() % _WORD == 0:
        left, right = left.view(torch.int64), right.view(torch.int64)
    return torch.equal(left, right)
