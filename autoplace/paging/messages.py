"""The errors of paging. Their advice is for someone who runs another person's script."""

from __future__ import annotations

import re
import sys

from torch import Tensor

from autoplace.hardware import host_memory
from autoplace.paging import origins
from autoplace.paging.ledger import Ledger
from autoplace.paging.operation import Operation
from autoplace.paging.page import KEPT, OUT
from autoplace.text.lists import abridge
from autoplace.text.sizes import format_size, parse_size

_LINES_SHOWN = 3


def bytes_asked_for(complaint: str) -> int:
    """The size of the allocation that torch's error names, or 0."""
    match = re.search(r"Tried to allocate ([\d.,]+) ?(bytes|[KMG]?i?B)", complaint)
    return (parse_size(match[1].replace(",", "") + match[2].replace("bytes", "")) or 0) if match else 0


def does_not_fit(operation: Operation, complaint: str) -> str:
    card = operation.cards[0]
    pages = {page for page in operation.pages if page is not None}
    operands, asked = sum(page.nbytes for page in pages), bytes_asked_for(complaint)
    shapes = [_shape(tensor) for tensor in operation.tensors] or [
        str(x) for x in operation.args[:1] if isinstance(x, list)
    ]
    lines = [
        f"{card.device} is out of memory. One operator does not fit, even with everything else paged out.",
        f"  Operator: {operation.operator.name}({abridge(shapes)})",
        f"  Called at: {origins.scripts_line()}",
        f"  Its operands take {format_size(operands)}"
        + (f", and an allocation of {format_size(asked)} failed. " if asked else ". ")
        + f"The device offers {format_size(card.capacity.nbytes)}.",
    ]
    staying = max(card.other, 0) + sum(x.nbytes for x in card.pages.values() if x.state is not OUT and x not in pages)
    if staying > card.capacity.nbytes // 10:
        is_shared = any(page.state is KEPT for page in card.pages.values())
        what = "tensors that a library shares or manages itself" if is_shared else "small tensors and those in use"
        lines.append(f"  {format_size(staying)} of that cannot be paged: {what}.")
    if any(page.is_weight and 2 * page.nbytes > card.capacity.nbytes for page in pages):
        lines.append("One weight is most of the device. Load the model in 8 or 4 bits, or choose a smaller one.")
    else:
        lines.append("Shrink the largest of those shapes: lower the batch size, the resolution or the sequence length.")
    if card.capacity.limit is not None and card.capacity.limit <= card.capacity.nbytes:
        lines.append("Or raise the limit that --memory gives this device.")
    return "\n".join(lines)


def host_is_full(ledger: Ledger) -> str:
    host = ledger.host
    if host.limit is None or host.used < host.limit // 2:
        room = f"and {format_size(host_memory.free_bytes())} of its RAM is free"
    else:
        room = f"of the {format_size(host.limit)} that --memory allows it"
    lines = [f"The device is out of memory. So is the host: paged tensors take {format_size(host.used)}, {room}."]
    makers = origins.largest(list(ledger.pages.values()), _LINES_SHOWN)
    if makers:
        lines.append("Most of the tensors that are alive were made at:")
        lines += [f"  {line} (about {share:.0%})" for line, share in makers]
    lines.append(
        "If memory grows with every step, the script keeps results together with their graphs. "
        "It needs .detach() or .item() on what it keeps, or torch.no_grad() around evaluation."
    )
    more = "close other programs" if host.limit is None else "raise --memory cpu="
    more += ", or enlarge Windows' page file" if host.limit is None and sys.platform == "win32" else ""
    lines.append(f"Otherwise turn on gradient checkpointing, lower the batch size, use 8-bit weights, or {more}.")
    return "\n".join(lines)


def _shape(tensor: Tensor) -> str:
    sizes = "nested" if tensor.is_nested else ", ".join(map(str, tensor.shape))
    return f"{str(tensor.dtype).removeprefix('torch.')}[{sizes}]"
