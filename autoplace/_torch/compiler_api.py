"""Talking to `torch.compile` while it traces. It is slow to import, so only code that is being traced imports this."""

from typing import Any

import torch
from torch._dynamo.comptime import comptime

never_compile_alone = torch._dynamo.eval_frame.skip_code
leave_graph = torch._dynamo.graph_break  # an error raised in a trace only makes it try without the graph


def _carry_write(source: torch.Tensor, copy: torch.Tensor) -> None:
    # An inference tensor has no version, and is never one of the compiler's fakes.
    if not torch.equal(copy.to(source.device), source) if copy.is_inference() else copy._version:
        source.copy_(copy)


def _note_origin(context: Any) -> None:
    _is_input[0] = context.get_local("copy").as_proxy().node.op == "placeholder"


_is_input = [False]
_read_origin = torch.compiler.assume_constant_result(lambda: _is_input[0])
_in_graph = torch.compiler.allow_in_graph(lambda source, copy: _carry_write(source, copy))
_between_graphs = torch.compiler.disable(_carry_write)


def carry_write(source: torch.Tensor, copy: torch.Tensor) -> None:
    """Write `copy` into `source` if it has been written. A graph cannot see what an earlier graph wrote."""
    comptime(_note_origin)
    (_between_graphs if _read_origin() else _in_graph)(source, copy)
