"""Runs an operator that uses no page, which is most of them, without the lock and without the schedule.

The caller holds the arguments before it calls. So if another thread makes one of them a page meanwhile, that stays.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from autoplace._torch import storage_api
from autoplace.paging import attempts
from autoplace.paging.card import Card
from autoplace.paging.ledger import Ledger
from autoplace.paging.operators import Operator, argument_tensors
from autoplace.paging.schedule.costs import seconds_to_make

DECLINED = object()
_LONGEST_RUN = 256  # operators; the next is recorded, so that the young come of age and empty slabs go back


def run(ledger: Ledger, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The operator's result, or `DECLINED` if it needs the long way. It has then had no effect."""
    if kwargs and ("device" in kwargs or argument_tensors(kwargs.values())):
        return DECLINED
    tensors, index = argument_tensors(args), -1
    for tensor in tensors:
        if (index := tensor.get_device()) >= 0:
            break
    if index < 0:
        return operator.op(*args, **kwargs)
    card = ledger.cards.get(index)
    if card is None or card.nursery.operators >= _LONGEST_RUN or not card.copier.knows_stream():
        return DECLINED
    if ledger.dead or card.needs_tending():
        ledger.tend(card)
    if _uses_a_page(ledger, card, tensors):
        return DECLINED
    try:
        result = operator.op(*args, **kwargs)
    except RuntimeError as error:
        if attempts.is_out_of_memory(error):
            return DECLINED
        raise
    card.nursery.operators += 1
    if operator.count_flops is not None:
        card.nursery.seconds += card.count_work(operator.flops(args))
    if operator.makes_tensors:
        for tensor in (result,) if type(result) is Tensor else argument_tensors((result,)):
            _take_in(ledger, card, operator, tensor)
    return result


def _uses_a_page(ledger: Ledger, card: Card, tensors: list[Tensor]) -> bool:
    """A young parameter counts too, since its page must learn whether it is trained."""
    try:
        for tensor in tensors:
            key = storage_api.key_of(tensor)
            if key in ledger.pages or (type(tensor) is not Tensor and key in card.nursery.members):
                return True
    except RuntimeError:  # it is sparse, and its parts may be pages
        return True
    return False


def _take_in(ledger: Ledger, card: Card, operator: Operator, tensor: Tensor) -> None:
    try:
        storage = storage_api.storage_of(tensor)
    except RuntimeError:
        storage = None
    if storage is not None and tensor.get_device() == card.device.index and card.take_young(storage):
        card.nursery.seconds += seconds_to_make(storage_api.size_of(storage), card.schedule.rates)
    elif not tensor.is_cpu:
        operator.is_modest = False
        with ledger.lock:
            for part in storage_api.dense_parts([tensor]) if ledger.is_busy else ():
                ledger.adopt(storage_api.storage_of(part), is_new=True)
