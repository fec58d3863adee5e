"""What one outermost call, or one recomputation, has to do with streamed blocks."""

import contextlib
from collections.abc import Collection

from torch import nn

from autoplace._torch import autograd_api
from autoplace.streaming.block import Block
from autoplace.streaming.order import BlockOrder


class Passes:
    """The call is one pass through the blocks of each device that it uses."""

    def __init__(self) -> None:
        self._orders: list[BlockOrder] = []

    def begin(self, order: BlockOrder, entry: str | None = None) -> None:
        """`entry` names a call that is only beginning, and whose first block can be fetched now."""
        if order not in self._orders and autograd_api.backward_pass() == -1:
            self._orders.append(order)
            order.begin_call(entry)

    def enter(self, block: Block, module: nn.Module | None) -> contextlib.AbstractContextManager[None]:
        """Inside, the block's weights are on its device. `module` is the block or the part of it that is called."""
        self.begin(block.order)
        return block.on_device(is_whole=module is not None and block.module() is module)

    def end(self, result: object) -> None:
        for order in self._orders:
            order.end_call(result)


def await_turn(orders: Collection[BlockOrder]) -> None:
    """Wait for other threads' calls of these blocks. Every thread queues in the same order, so none can deadlock."""
    for order in sorted(orders, key=id):
        order.callers.await_turn()


def end_turn(orders: Collection[BlockOrder]) -> None:
    for order in orders:
        order.callers.leave()
