"""Runs an operator that uses no page, which is most of them, without the lock and without the schedule.

The caller holds the arguments before it calls. So if another thread makes one of them a page meanwhile, that stays.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from autoplace._torch import storage_api
from autoplace._torch.storage_api import key_of
from autoplace.paging import attempts
from autoplace.paging.ledger import Ledger
from autoplace.paging.operators import Operator, argument_tensors

DECLINED = object()
_LONGEST_RUN = 256  # operators; the next is recorded, so that the young come of age and empty slabs go back


def run(ledger: Ledger, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The operator's result, or `DECLINED` if it needs the long way. It has then had no effect."""
    if kwargs and ("device" in kwargs or argument_tensors(kwargs.values())):
        return DECLINED
    index, pages = -1, ledger.pages
    try:
        for tensor in argument_tensors(args):
            key = key_of(tensor)
            # A young parameter counts too, since its page must learn whether it is trained.
            if key in pages or (type(tensor) is not Tensor and ledger.is_young(key)):
                return DECLINED
            if index < 0:
                index = tensor.get_device()
    except RuntimeError:  # it is sparse, and its parts may be pages
        return DECLINED
    if index < 0:
        return operator.call(*args, **kwargs)
    card = ledger.cards.get(index)
    if card is None or card.nursery.operators >= _LONGEST_RUN or not card.copier.knows_stream():
        return DECLINED
    if ledger.dead or card.needs_tending():
        ledger.tend(card)
    try:
        result = operator.call(*args, **kwargs)
    except RuntimeError as error:
        if operator.may_repeat and attempts.is_out_of_memory(error):
            return DECLINED
        raise
    card.nursery.operators += 1
    if operator.count_flops is not None:
        card.nursery.seconds += card.count_work(operator.flops(args))
    if operator.makes_tensors:
        for tensor in (result,) if type(result) is Tensor else argument_tensors((result,)):
            if not (tensor.get_device() == index and card.take_young(tensor)) and not tensor.is_cpu:
                _adopt(ledger, operator, tensor)
    return result


def _adopt(ledger: Ledger, operator: Operator, tensor: Tensor) -> None:
    """For a result that is large, sparse or on another device."""
    operator.is_modest = False
    with ledger.lock:
        for part in storage_api.dense_parts([tensor]) if ledger.is_busy else ():
            ledger.adopt(storage_api.storage_of(part), is_new=True)
