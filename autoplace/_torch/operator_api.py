"""What an operator's schema says, and the ways to call one from inside a dispatch mode."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from autoplace._torch.support import find

_C: Any = torch._C
_Key = _C.DispatchKey
_CONJUGATE, _NEGATIVE = _Key.Conjugate, _Key.Negative
_AUTOCAST = [getattr(_Key, name) for name in ("AutocastCPU", "AutocastCUDA", "AutocastXPU", "AutocastPrivateUse1")]
_set_excluded = find("torch._C:_dispatch_tls_set_dispatch_key_excluded")

NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
backward_pass_id: Callable[[], int] = find("torch._C:_current_graph_task_id")  # -1 outside backward


class Parameter(NamedTuple):
    name: str
    is_storage: bool
    is_written: bool
    is_out: bool  # it receives a result, and is resized to fit


class Schema(NamedTuple):
    namespace: str
    name: str
    parameters: list[Parameter]
    makes_tensors: bool  # some result is a tensor that is not an argument
    has_results: bool


def is_higher_order(op: object) -> bool:
    return isinstance(op, torch._ops.HigherOrderOperator)


def slots_that_refuse_numbers(op: Any) -> list[int]:
    """The positions of its tensors, unless it takes a Python number in their place, as `mul` does."""
    if _C._should_allow_numbers_as_tensors(op._schema.name.partition("::")[2]):
        return []
    return [index for index, argument in enumerate(op._schema.arguments) if str(argument.type) == "Tensor"]


def with_numbers_wrapped(args: Sequence[Any], slots: Sequence[int]) -> list[Any]:
    """torch keeps the 1 of `x + 1` in a tensor, and unwraps that for a mode. A trace runs other operators on it."""
    return [
        torch.tensor(value, dtype=NUMBERS[type(value)], device="cpu")
        if index in slots and type(value) in NUMBERS
        else value
        for index, value in enumerate(args)
    ]


def direct_call(op: Any) -> Callable[..., Any]:
    """What calling the operator comes to, without the Python frame on the way."""
    call: Callable[..., Any] = op._op if type(op) is torch._ops.OpOverload else op
    return call


def are_traced(types: Sequence[type]) -> bool:
    """Whether any of these classes is one of the compiler's stand-ins, which a mode below this one handles."""
    return any(kind.__module__.startswith("torch._subclasses") for kind in types)


def schema_of(op: Any) -> Schema:
    schema = op._schema
    namespace, _, name = schema.name.partition("::")
    parameters = [
        Parameter(x.name, "Storage" in str(x.type), bool(x.alias_info and x.is_write), x.is_out)
        for x in schema.arguments
    ]
    makes_tensors = any("Tensor" in str(x.type) and not x.alias_info for x in schema.returns)
    return Schema(namespace, name, parameters, makes_tensors, bool(schema.returns))


def is_composite(op: Any, device_type: str) -> bool:
    """Whether torch builds it from other operators. Only in inference mode does a dispatch mode see it whole."""
    return _has_kernel(op, "CompositeImplicitAutograd") and not _has_kernel(op, _backend_key(device_type))


def has_autocast_rule(op: Any) -> bool:
    return any(_has_kernel(op, key.name) for key in _AUTOCAST)


def _has_kernel(op: Any, key: str) -> bool:
    name = op.name()
    return bool(_C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, key))


def _backend_key(device_type: str) -> str:
    return str(_C._dispatch_key_for_device(device_type))


def call_composite(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run torch's own recipe. `decompose` would prefer a Python one, which may round differently."""
    return op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


def call_below_modes(op: Any, tensors: Sequence[torch.Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run the kernel for these tensors at once, so that a mode on the stack sees only the operators inside it."""
    keys = functools.reduce(operator.or_, map(_C._dispatch_keys, tensors))
    return op.redispatch(keys & _C._dispatch_keyset_full_after(_Key.Python), *args, **kwargs)


def honour_lazy_signs() -> None:
    """Under a mode, a kernel's inner operators ignore lazy conjugation, which makes complex `pinv` wrong.

    torch restores the keys when the mode returns.
    """
    _set_excluded(_CONJUGATE, False)
    _set_excluded(_NEGATIVE, False)


def honour_autocast() -> None:
    """Under a mode, a kernel's inner operators lose autocast. Give them the caller's, until the mode returns."""
    with _C._RestorePythonTLSSnapshot():
        enabled = [key for key in _AUTOCAST if not _C._dispatch_tls_is_dispatch_key_excluded(key)]
    for key in enabled:
        _set_excluded(key, False)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For copying bytes, which no mode, transform or autograd rule should see."""
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch(), _C._DisableFuncTorch():  # noqa: SIM117
        with _C._AutoDispatchBelowADInplaceOrView():
            yield


def work_in(result: Any) -> Any:
    """The `Work` by which a collective tells that it has finished, or None."""
    boxed = result[-1] if isinstance(result, tuple) else result
    return torch.distributed.Work.unbox(boxed) if isinstance(boxed, torch.ScriptObject) else None
