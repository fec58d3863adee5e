"""Stands in for values that come from weights, where a model needs them to choose a branch, an expert or a shape.

Each place in the code that asks has two answers: true or false, tokens spread over all experts or sent to the same
ones, and 1 or 0. The model runs with each, and the plan takes the largest peak.
"""

import collections
import inspect
import os
from collections.abc import Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoplace.errors import PlacementError

aten = torch.ops.aten
_NOT_THE_MODEL = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, __file__))
_MOST_ROUNDS = 512
# Those that choose along an axis, each with the position of that argument and its default.
_CHOOSING = {
    **dict.fromkeys((aten.argmax.default, aten.argmin.default, aten.max.dim, aten.min.dim), (1, None)),
    **dict.fromkeys((aten.sort.default, aten.sort.stable), (1, -1)),
    aten.topk.default: (2, -1),
    aten.multinomial.default: (9, -1),
}
_USUALLY_FALSE = (aten.isnan.default, aten.isinf.default)


class Site(NamedTuple):
    code: CodeType
    instruction: int
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.code.co_filename)}:{self.line}"


class Guesses:
    def __init__(self, flipped: frozenset[Site], unit_count: int) -> None:
        self.flipped = flipped
        self.asked: dict[Site, None] = {}  # the latest last
        self._rounds = collections.Counter[Site]()
        self._most_rounds = _MOST_ROUNDS * unit_count  # each block may ask once for each of its experts

    def scalar(self, dtype: torch.dtype) -> bool | int | float:
        first = self._first_answer()
        return first if dtype == torch.bool else float(first) if dtype.is_floating_point else int(first)

    def filled(self, like: Tensor) -> Tensor:
        return torch.full(like.shape, self._first_answer(), dtype=like.dtype, device="cpu")

    def for_result(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor) -> Tensor:
        """Values for a mask or for indices, from which the counts and shapes that follow are worked out."""
        if result.dtype == torch.bool and op is not aten.native_dropout.default:
            return ~self.filled(result) if op in _USUALLY_FALSE else self.filled(result)
        if result.dtype != torch.long or op not in _CHOOSING or not result.numel() or not args[0].dim():
            return result
        position, default = _CHOOSING[op]
        axis: Any = args[position] if len(args) > position else kwargs.get("dim", default)
        choices = args[0].numel() if axis is None else args[0].shape[axis]
        keeps_axis = axis is not None and result.dim() == args[0].dim()
        shape = result.movedim(axis, -1).shape if keeps_axis else (*result.shape, 1)
        rows = torch.arange(result.numel() // shape[-1]) * self._first_answer()
        stride = shape[-1] if shape[-1] < choices else 1
        indices: Tensor = ((rows[:, None] * stride + torch.arange(shape[-1])) % choices).view(shape)
        return indices.movedim(-1, axis).contiguous() if keeps_axis else indices[..., 0]

    def _first_answer(self) -> bool:
        frame = inspect.currentframe()
        while frame and frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_MODEL):
            frame = frame.f_back
        assert frame is not None
        site = Site(frame.f_code, frame.f_lasti, frame.f_lineno)
        self.asked.pop(site, None)
        self.asked[site] = None
        self._rounds[site] += 1
        if self._rounds[site] > self._most_rounds:
            raise PlacementError(f"the loop at {site} ends on a value that comes from the weights, and did not end")
        return site not in self.flipped
