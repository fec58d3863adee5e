"""Frozen weights that wait on the host, and visit their device block by block.

`attach` asks `selection` which modules stream, and `setup` gives each a `Block`. When one is called:

1. Its device's `BlockOrder` hands over a `Visit`, the block's weights on the device, and starts the next upload.
2. `Twins` of the weights, built on that visit, take the weights' places in the module.
3. The hooks of `backward` keep the graph from holding the twins, and fetch the weights again when it needs them.
4. As the call ends the real weights return, with whatever was written to the twins.

`callers` makes threads take turns. Unlike paging, all this changes only the modules that it is given.

The runtime uses only the names below. It enters and leaves a module through `Passes`, and reports with `note_write`.
"""

from autoplace.streaming.block import Block, note_write, streamed_to
from autoplace.streaming.order import BlockOrder
from autoplace.streaming.passes import Passes, await_turn, end_turn
from autoplace.streaming.selection import Streamed, select
from autoplace.streaming.setup import make_blocks, pin

__all__ = [
    "Block",
    "BlockOrder",
    "Passes",
    "Streamed",
    "await_turn",
    "end_turn",
    "make_blocks",
    "note_write",
    "pin",
    "select",
    "streamed_to",
]
