"""What paging needs to know about an operator. It is read from the schema once, since the mode asks at every call."""

from __future__ import annotations

import enum
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autoplace._torch import operator_api
from autoplace.paging.schedule.costs import flop_counter
from autoplace.paging.views import ONLY_GEOMETRY


class OperatorKind(enum.Enum):
    VIEW = enum.auto()  # it reads no bytes
    KERNEL = enum.auto()  # one of torch's own, or a raw kernel
    LISTS = enum.auto()  # it does the same to each tensor of its lists, so it can run in pieces
    COMPOSITE = enum.auto()  # torch builds it from other operators
    CUSTOM = enum.auto()  # a library's, whose body may run other operators
    COLLECTIVE = enum.auto()  # it goes on after it has returned


_COLLECTIVES = re.compile(r"_?c10d.*|symm_mem|_dtensor")
_LISTS = re.compile(r"_foreach_.*|_fused_(adamw?|sgd|adagrad)_|_amp_foreach_.*_")
_NO_BYTES = re.compile(r"_unsafe_view|is_pinned|is_same_size|sym_.*|is_contiguous|size|stride|numel|dim|storage_offset")
PLAIN_VALUES = frozenset({int, float, bool, type(None), torch.dtype, torch.device, torch.layout, str})
# cuDNN's recurrent layers keep weights and random state in buffers of their own. An embedding's gradient belongs with
# its table, which is no operand. The others make no ordinary tensor.
_STAY_AT_HOME = re.compile(
    r".*(cudnn|miopen)_(rnn|init_dropout).*|.*embedding.*backward|record_stream|_efficientzerotensor|.*nested.*"
)
_COPIES = {"_to_copy": 0, "copy_": 1}
_STATISTICS = ("running_mean", "running_var")  # batch norm writes them, whatever its schema says


class Operator:
    """An operator, or anything else that is run as one. Without a schema, all of its tensors count as written."""

    def __init__(self, name: str, kind: OperatorKind = OperatorKind.KERNEL) -> None:
        self.name, self.kind = name, kind
        self.op: Any = None
        self.call: Any = None  # a quicker way to call it
        self.code = hash(name)
        self.is_view = kind is OperatorKind.VIEW
        self.written: list[tuple[int, str]] | None = None  # the position and name of each argument that it writes
        self.statistics: list[int] = []  # the positions of those that a second try would update twice
        self.training: int | None = None  # the position of the flag without which it does not update them
        self.makes_tensors = True
        self.may_resize = self.is_random = self.is_convolution = self.takes_storage = self.needs_autocast = False
        self.source: int | None = None  # for a copy, the position of what it reads
        self.is_cast = False  # it may give a tensor another type
        self.may_repeat = False  # after running out of memory
        self.is_simple = False  # while memory is plentiful, it is just called
        self.is_modest = False  # it may take the shortcut; that ends once it has made a large result of small operands
        self.leaves_young = False  # its operands and results need not be pages
        self.loses_versions = False  # its inner operators raise the versions of what it writes, but not under a mode
        self.needs_tensors: list[int] = []  # the positions at which a number will not do
        self.is_geometry = False  # it is a view that `views.py` can work out
        self.is_torchs = False  # it is in ATen, and so no library's own code gets addresses
        self.may_travel = False  # to a borrowed card
        self.only_looks = False  # it makes no tensor and writes none, as `item` does
        self.has_only_read: set[object] = set()  # for a custom operator: see `undeclared.py`
        self.expected_bytes: int | None = None  # the least room to make for it
        self.count_flops = flop_counter(name)

    def written_tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        written = self.written or ()
        return argument_tensors([args[index] if index < len(args) else kwargs.get(name) for index, name in written])

    def flops(self, args: Sequence[Any]) -> int:
        try:
            return 0 if self.count_flops is None else self.count_flops(args)
        except (IndexError, RuntimeError, ZeroDivisionError):  # the operator itself will say what is wrong
            return 0

    def guess_bytes(self, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: Sequence[Tensor]) -> int:
        """The bytes that it will probably allocate, for an operator that the schedule has not seen."""
        if not tensors and "device" in kwargs:
            shape = args[0] if args and isinstance(args[0], (list, tuple)) else ()
            return int(math.prod(shape)) * int((kwargs.get("dtype") or torch.get_default_dtype()).itemsize)
        if not self.makes_tensors or not tensors:
            return 0
        if self.name in ("mm", "bmm", "addmm", "baddbmm") and not any(tensor.is_nested for tensor in tensors):
            left, right = tensors[-2], tensors[-1]
            return math.prod(left.shape[:-1]) * math.prod(right.shape[-1:]) * left.element_size()
        sizes = [tensor.numel() * tensor.element_size() for tensor in tensors]
        if self.kind is OperatorKind.LISTS or self.name == "cat":
            return sum(sizes)
        return max(sizes) if self.op is not None else 0


known: dict[int, Operator] = {}  # by the operator's id, which is quicker to hash


def describe(op: Any) -> Operator:
    operator = Operator(op.name()) if operator_api.is_higher_order(op) else _from_schema(op)
    operator.op = op  # which also keeps its id from being given to another object
    operator.call = operator_api.direct_call(op)
    operator.leaves_young = operator.kind is OperatorKind.KERNEL and not operator.may_resize
    operator.may_repeat |= operator_api.is_higher_order(op) and "flex_attention" in operator.name
    known[id(op)] = operator
    return operator


def _from_schema(op: Any) -> Operator:
    schema = operator_api.schema_of(op)
    name, parameters = schema.name, list(enumerate(schema.parameters))
    operator = Operator(name if schema.namespace == "aten" else f"{schema.namespace}::{name}", _kind_of(op, schema))
    operator.code = hash(str(op))
    operator.makes_tensors = schema.makes_tensors and name != "_efficientzerotensor"  # that has no memory
    # Collectives declare no writes. Nor may a custom operator, but one that returns nothing has no other purpose.
    is_silent = operator.kind is OperatorKind.CUSTOM and not schema.has_results
    if operator.kind is not OperatorKind.COLLECTIVE and not (
        is_silent and not any(x.is_written for _, x in parameters)
    ):
        operator.written = [(index, x.name) for index, x in parameters if x.is_written or x.name in _STATISTICS]
    if "backward" not in name and "no_training" not in name and "no_update" not in name:
        operator.statistics = [index for index, x in parameters if x.name in _STATISTICS]
        operator.training = next((index for index, x in parameters if x.name == "training"), None)
    operator.may_resize = name.startswith(("resize", "_resize", "set_")) or any(x.is_out for _, x in parameters)
    operator.takes_storage = any(x.is_storage for _, x in parameters)
    operator.is_random = torch.Tag.nondeterministic_seeded in op.tags
    operator.source, operator.is_cast = _COPIES.get(operator.name), operator.name == "_to_copy"
    operator.is_convolution = "convolution" in name
    runs_others = operator.kind in (OperatorKind.COMPOSITE, OperatorKind.CUSTOM) or "linalg" in name
    operator.needs_autocast = runs_others and not operator_api.has_autocast_rule(op)
    operator.may_repeat = operator.kind is OperatorKind.KERNEL or operator.written == []
    needs_care = operator.is_random or operator.statistics or operator.is_convolution or operator.takes_storage
    is_ordinary = (
        operator.kind in (OperatorKind.KERNEL, OperatorKind.LISTS) and not operator.needs_autocast and name != "empty"
    )
    operator.is_simple = is_ordinary and not needs_care
    operator.is_torchs = schema.namespace == "aten"
    operator.is_geometry = operator.is_view and ONLY_GEOMETRY.fullmatch(name) is not None
    operator.loses_versions = name.startswith("_foreach_") and bool(operator.written)
    operator.needs_tensors = operator_api.slots_that_refuse_numbers(op)
    operator.only_looks = not operator.makes_tensors and not operator.written
    changes_geometry = operator.may_resize or operator.takes_storage or torch.Tag.inplace_view in op.tags
    is_kernel = operator.kind in (OperatorKind.KERNEL, OperatorKind.LISTS)
    operator.may_travel = is_kernel and not changes_geometry and not _STAY_AT_HOME.fullmatch(name)
    operator.is_modest = operator.is_simple and operator.may_travel
    return operator


def _kind_of(op: Any, schema: operator_api.Schema) -> OperatorKind:
    if _COLLECTIVES.fullmatch(schema.namespace):
        return OperatorKind.COLLECTIVE
    if schema.namespace in ("aten", "prim") and _NO_BYTES.fullmatch(schema.name):
        return OperatorKind.VIEW
    built_for = torch.accelerator.current_accelerator()  # asking whether it is there would start its driver
    if operator_api.is_composite(
        op, "cpu" if built_for is None else built_for.type
    ):  # before views, since `to` claims to be one
        return OperatorKind.COMPOSITE
    if schema.namespace != "aten":
        return OperatorKind.CUSTOM
    if op.is_view:
        return OperatorKind.VIEW
    return OperatorKind.LISTS if _LISTS.fullmatch(schema.name) else OperatorKind.KERNEL


def argument_tensors(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among `values`, and in their lists, tuples and dicts."""
    found = []
    for value in values:
        if type(value) is Tensor:
            found.append(value)
        elif type(value) in PLAIN_VALUES:  # `isinstance` is slow to say no about a tensor
            continue
        elif isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += argument_tensors(value)
        elif type(value) is dict:
            found += argument_tensors(value.values())
    return found
