"""Makes the blocks of a model, and readies their weights on the host."""

import contextlib
import functools

import torch
from torch import Tensor

from autoplace import transfer
from autoplace._torch import module_api
from autoplace.interop.quantised import awaits_4bit_packing, hides_weight
from autoplace.streaming.block import Block
from autoplace.streaming.order import BlockOrder
from autoplace.streaming.selection import Streamed
from autoplace.streaming.slabs import pin_in_place


def make_blocks(chosen: list[Streamed]) -> list[Block]:
    """A `Block` for each chosen module. Those of one device share an order."""
    orders = {device: BlockOrder(device) for device in {each.device for each in chosen}}
    blocks = []
    for number, each in enumerate(chosen):
        for layer in filter(hides_weight, each.module.modules()):
            module_api.apply_to_own(layer, functools.partial(_packed, each.device))
        blocks.append(Block(each.module, orders[each.device], number, each.path))
        blocks[-1].streamed.update(map(id, each.weights))
    return blocks


def _packed(device: torch.device, weight: Tensor) -> Tensor:
    """The weight where it was, but packed.

    bitsandbytes packs a weight at its first move. Four bits are slow to pack on the CPU, so they visit `device`.
    """
    rests_on = weight.device
    if awaits_4bit_packing(weight):
        with contextlib.suppress(torch.OutOfMemoryError):
            weight = weight.to(device)
    return weight.to(rests_on)


def pin(blocks: list[Block], share: float) -> None:
    """Move the blocks' weights into pinned memory, up to this share of RAM, so that uploads overlap with compute."""
    for block in blocks:
        block.settle()
    overlapping = [block for block in blocks if block.order.uploader.overlaps]
    with transfer.outside_the_model():
        largest = max((sum(source.nbytes for source in block.sources()) for block in overlapping), default=0)
        pin_in_place([tensor for block in overlapping for tensor in block.tensors()], share, largest)
