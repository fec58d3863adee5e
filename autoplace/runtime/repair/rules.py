"""What each torch function asks of its arguments' devices."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

from autoplace._torch import dispatch_api

# An argument is named by its position or its keyword.
Slot = int | str


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They take tensors from any devices.
_MIXING = _names(
    """to type_as copy copy_ set_ new new_tensor tensor as_tensor asarray module_load _to_copy __deepcopy__ __set__
    expand_as view_as reshape_as resize_as resize_as_ is_same_size is_set_to result_type broadcast_tensors
    atleast_1d atleast_2d atleast_3d _has_compatible_shallow_copy_type _is_alias_of _foreach_copy_ backward grad"""
)
_PER_DEVICE_PREFIXES = ("_foreach_", "_fused_", "_amp_foreach_")
_INDEXING = _names("__getitem__ __setitem__ index index_put index_put_")
_ARITHMETIC = """add sub subtract rsub mul multiply div divide truediv true_divide floordiv floor_divide mod remainder
    pow and or xor eq ne lt le gt ge where"""
# Their kernels take a 0-d host tensor as a number.
_HOST_SCALARS = frozenset(
    form.format(name) for name in _names(_ARITHMETIC) for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
)
_IN_PLACE_DUNDER = re.compile(r"__(setitem|i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|lshift|rshift))__")

_HOST_ONLY: dict[str, tuple[Slot, ...]] = {
    "numpy": (0,),
    "__array__": (0,),
    "_pack_padded_sequence": (1, "lengths"),
    "_pad_packed_sequence": (1, "batch_sizes"),
    "tensor_split": (1, "tensor_indices_or_sections"),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), (1, "batch_sizes")),
}
# Their kernels fetch these from any device.
_ANYWHERE: dict[str, tuple[Slot, ...]] = {
    "ctc_loss": (2, 3, "input_lengths", "target_lengths"),
    "narrow": (2, "start"),
    "fill_": (1, "value"),
    **dict.fromkeys(("masked_fill", "masked_fill_"), (2, "value")),
    **dict.fromkeys(("index_fill", "index_fill_"), (3, "value")),
}
# They read or change a tensor's place in autograd, which for a copy must be its source's.
_AUTOGRAD_METHODS = _names("requires_grad_ register_post_accumulate_grad_hook")
_AUTOGRAD_PROPERTIES = {("__set__", "requires_grad"), ("__get__", "is_leaf"), ("__get__", "grad"), ("__set__", "grad")}
_ADDRESSES = _names("data_ptr untyped_storage storage __cuda_array_interface__ __dlpack__")
_STATISTICS = ("running_mean", "running_var")
_UPDATES_STATISTICS = ("training", "use_input_stats")


@dataclasses.dataclass(frozen=True, slots=True)
class Rule:
    name: str
    mixes: bool
    pairs_lists: bool
    indexes: bool
    takes_host_scalars: bool
    takes_host_integers: bool
    written: frozenset[Slot]
    host_only: frozenset[Slot]
    anywhere: frozenset[Slot]
    # Where a 0-d tensor is an operand, and not a size or a number. None if that is not known.
    tensor_slots: frozenset[Slot] | None
    # It may write these without raising their version, unless a switch is off. Normalisation and observers do.
    statistics: frozenset[Slot]
    statistics_switches: frozenset[Slot]
    asks_the_source: bool
    starts_backward: bool
    takes_hook: bool
    reaches_data: bool  # `.data`, through which a write raises no version
    reaches_memory: bool  # it gives an address away, or is a library's operator
    writes: bool
    # Whether it needs a look even when all its tensors share a device.
    special: bool


@functools.lru_cache(maxsize=4096)
def rule_for(function: Callable[..., Any]) -> Rule:
    name = getattr(function, "__name__", "").partition(".")[0]
    custom = dispatch_api.is_custom_operator(function)
    known_as = "" if custom else name
    overloads = _overloads(function, name)
    parameters: list[tuple[Any, str, bool, bool]]
    parameters = [(slot, *p) for overload in overloads for index, p in enumerate(overload) for slot in (index, p[0])]
    written: set[Slot] = {"out"}
    if custom:
        written |= {slot for slot, _, _, is_written in parameters if is_written}
    elif _IN_PLACE_DUNDER.fullmatch(name) or (name.endswith("_") and not name.endswith("__")):
        written |= {0, "self", "input", "tensor"}
    tensor_slots: list[Slot] = [0, "input", *(slot for slot, _, is_tensor, _ in parameters if is_tensor)]
    statistics = {slot for slot, called, _, _ in parameters if called in _STATISTICS}
    switches = [slot for slot, called, _, _ in parameters if statistics and called in _UPDATES_STATISTICS]
    if not known_as.startswith(_PER_DEVICE_PREFIXES):
        declared = {slot for slot, _, is_tensor, is_written in parameters if is_tensor and is_written}
        statistics |= declared if custom else declared - written - {0, "self"}
    accessed = getattr(getattr(function, "__self__", None), "__name__", "") if name in ("__get__", "__set__") else ""
    asks_the_source = known_as in _AUTOGRAD_METHODS or (name, accessed) in _AUTOGRAD_PROPERTIES
    starts_backward = known_as in ("backward", "grad")
    takes_hook = known_as in ("register_hook", "retain_grad")
    reaches_data = accessed == "data"
    reaches_memory = custom or known_as in _ADDRESSES or accessed in _ADDRESSES
    needs_a_look = statistics, starts_backward, takes_hook, reaches_data, reaches_memory, asks_the_source
    return Rule(
        reaches_memory=reaches_memory,
        takes_hook=takes_hook,
        reaches_data=reaches_data,
        writes=len(written) > 1,
        name=name,
        mixes=known_as in _MIXING or known_as.startswith(_PER_DEVICE_PREFIXES),
        pairs_lists=known_as.startswith("_foreach_") and known_as not in _MIXING,
        indexes=known_as in _INDEXING,
        takes_host_scalars=known_as in _HOST_SCALARS,
        takes_host_integers=custom,  # such operators often want their lengths there
        written=frozenset(written),
        host_only=frozenset(_HOST_ONLY.get(known_as, ())),
        anywhere=frozenset(_ANYWHERE.get(known_as, ())),
        tensor_slots=frozenset(tensor_slots) if overloads else None,
        statistics=frozenset(statistics),
        statistics_switches=frozenset(switches),
        asks_the_source=asks_the_source,
        starts_backward=starts_backward,
        special=known_as in _HOST_ONLY or any(needs_a_look),
    )


def _overloads(function: Callable[..., Any], name: str) -> list[list[tuple[str, bool, bool]]]:
    if not inspect.isfunction(function):
        return dispatch_api.schemas(function, name)
    parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())
    if any(p.kind is p.VAR_POSITIONAL for p in parameters) or any(p.annotation is p.empty for p in parameters[1:]):
        return []
    return [[(p.name, "Tensor" in str(p.annotation), False) for p in parameters]]
