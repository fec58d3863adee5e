"""The dispatch mode that sees every operator, forward and backward, at the bottom of each thread's stack."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from autoplace._torch import dispatch_stack, operator_api, storage_api, tensor_api
from autoplace.hardware import links
from autoplace.paging import access, attempts, crossings, holds, lists, operators, shortcut, undeclared, views
from autoplace.paging.ledger import Ledger
from autoplace.paging.operators import Operator, OperatorKind, argument_tensors

_NO_KEYWORDS: dict[str, Any] = {}
_DETACH = torch.ops.aten.detach.default
_WARM_UP_DEPTH = 8  # frames
_known = operators.known.get


class PagingMode(dispatch_stack.TorchDispatchMode):
    """There is one for the process. A thread cannot be made to drop it, so without a ledger it lets everything pass."""

    supports_higher_order_operators = True
    ledger: Ledger | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def _dispatch(mode: PagingMode, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
    ledger, kwargs = mode.ledger, kwargs or _NO_KEYWORDS
    if types and any(map(storage_api.has_own_dispatch, types)):
        return _with_subclasses(ledger, op, types, args, kwargs)
    operator = _known(id(op)) or operators.describe(op)
    if ledger is not None and ledger.mappings.is_used:
        ledger.mappings.check(args)
    if args and type(args[0]) in operator_api.NUMBERS and operator.needs_tensors:
        args = operator_api.with_numbers_wrapped(args, operator.needs_tensors)
    if operator.is_view:
        # Most operators are views of a tensor that is on its device, so that case comes first.
        if type(args[0]) is Tensor and (ledger is None or not (operator.is_geometry and ledger.twins.by_key)):
            try:
                return operator.call(*args, **kwargs)
            except RuntimeError:
                if ledger is None or not ledger.is_busy:
                    raise
            return _view_without_bytes(ledger, operator, args, kwargs)
        return _view(ledger, operator, args, kwargs)
    if operator.loses_versions:
        return _raising_versions(ledger, operator, args, kwargs)
    operator_api.honour_lazy_signs()
    if operator.needs_autocast:
        operator_api.honour_autocast()
    if ledger is None:
        return op(*args, **kwargs)
    result = run_paged(ledger, operator, args, kwargs, False)
    if (outer := ledger.holds.running.get(get_ident())) is not None and operator.makes_tensors:
        holds.note_made(outer, result)
    return result


def run_paged(ledger: Ledger, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], is_placed: bool) -> Any:
    """`is_placed` says that the lender has chosen its card."""
    # Held before the ledger is read, because another thread may wake it or borrow a card at any moment.
    running, thread = ledger.holds.running, get_ident()
    outer = running.get(thread)
    try:
        running[thread] = args, kwargs, outer
        if ledger.lender is not None and not is_placed:
            running[thread] = outer
            return ledger.lender.run(operator, args, kwargs, outer is not None)
        if operator.source is not None and isinstance(source := args[operator.source], Tensor):
            target = kwargs.get("device") or args[0].device
            if source.device != target and target.type != "cpu":
                return crossings.upload(ledger, operator, source, args, kwargs)
            if source.device != target and ledger.is_busy:
                result = crossings.download(ledger, operator, source, kwargs)
                if result is not None:
                    return result
        if operator.is_simple and not ledger.is_busy:
            try:
                result = operator.call(*args, **kwargs)
            except RuntimeError as error:
                if not (attempts.is_out_of_memory(error) and operator.may_repeat and not ledger.ended_by):
                    raise
            else:
                if operator.makes_tensors:
                    ledger.spend(result)
                return result
            ledger.wake()
        elif operator.is_modest and (result := shortcut.run(ledger, operator, args, kwargs)) is not shortcut.DECLINED:
            return result
        if operator.is_simple and operator.kind is OperatorKind.KERNEL:
            return attempts.run(ledger, operator, operator.call, args, kwargs)
        return _with_care(ledger, operator, args, kwargs)
    except RuntimeError as error:
        ledger.listener.on_error(error)
        if ledger.ended_by and attempts.is_out_of_memory(error):
            error.add_note(f"autoplace: {ledger.ended_by} cannot run beside paging, so nothing is paged. Turn it off.")
        raise
    finally:
        running[thread] = outer


def _raising_versions(ledger: Ledger | None, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Or autograd would not notice that an optimizer has changed a weight which a graph has saved."""
    operator_api.honour_lazy_signs()
    written = operator.written_tensors(args, kwargs)
    before = list(map(tensor_api.version, written))
    if ledger is not None and operator.name == "_foreach_copy_":
        for target, source in zip(written, args[1], strict=False):
            links.check_once(source.device, target.device)
    result = operator.call(*args, **kwargs) if ledger is None else run_paged(ledger, operator, args, kwargs, False)
    torch.autograd.graph.increment_version(
        [x for x, old in zip(written, before, strict=True) if tensor_api.version(x) == old]
    )
    return result


def _view(ledger: Ledger | None, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A view needs no bytes. But some check their storage's size, which may be 0 while the bytes are elsewhere."""
    call, tensor = operator.call, args[0]
    if ledger is None:
        return call(*args, **kwargs)
    if ledger.is_busy and type(tensor) is not Tensor and operator.op is not _DETACH:  # `state_dict()` trains nothing
        ledger.note_weight(tensor)
    if not (operator.is_geometry and ledger.twins.by_key and _bytes_elsewhere(ledger, tensor, are_out=False)):
        try:
            return call(*args, **kwargs)
        except RuntimeError:
            if not ledger.is_busy:
                raise
    return _view_without_bytes(ledger, operator, args, kwargs)


def _view_without_bytes(ledger: Ledger, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """torch has refused it, or would. It is worked out from the geometry, or else the bytes come back for it."""
    nbytes = operator.is_geometry and dispatch_stack.is_empty() and _bytes_elsewhere(ledger, args[0], are_out=True)
    if nbytes and (view := views.without_memory(operator.op, args, kwargs, nbytes)) is not None:
        return view
    with access.reading(ledger, args):
        return operator.call(*args, **kwargs)


def _bytes_elsewhere(ledger: Ledger, tensor: Tensor, are_out: bool) -> int:
    """The true size of a storage that is away, or with `are_out` of a page too. Otherwise 0."""
    try:
        key = storage_api.key_of(tensor)
    except RuntimeError:  # it is sparse
        return 0
    record = ledger.twins.away(key) or (ledger.pages.get(key) if are_out else None)
    return 0 if record is None or tensor.is_nested or tensor.is_quantized else record.nbytes


def _with_subclasses(ledger: Ledger | None, op: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A wrapper such as a quantised weight goes first, and the mode then sees the operators on what it wraps."""
    if not dispatch_stack.is_empty() or operator_api.are_traced(types):
        return op(*args, **kwargs)
    if ledger is not None and ledger.is_busy:
        for tensor in argument_tensors(args):
            ledger.note_weight(tensor)
    return NotImplemented


def _with_care(ledger: Ledger, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    op, kind = operator.op, operator.kind
    is_real = dispatch_stack.is_empty()  # or else a tracer below this mode must see the operator itself
    if kind is OperatorKind.COMPOSITE and is_real:
        with ledger.holds.without_innermost():
            return _watched(operator_api.call_composite, op, args, kwargs)
    if kind is OperatorKind.CUSTOM and is_real and (tensors := argument_tensors((args, kwargs))):
        return _custom(ledger, operator, tensors, args, kwargs)
    if kind is OperatorKind.LISTS:
        return _in_pieces(ledger, operator, args, kwargs)
    if kind is OperatorKind.COLLECTIVE:
        return _collective(ledger, operator, args, kwargs)
    if operator.takes_storage:
        with access.reading(ledger, storage_api.untyped(args[1])):
            return attempts.run(ledger, operator, op, args, kwargs)
    if operator.name == "empty" and _is_warming_up():
        card = ledger.card(kwargs.get("device") or torch.device("cpu"))
        if card is not None and not ledger.ended_by:
            ledger.announce(card, operator.guess_bytes(args, kwargs, []))
        return op([0], **kwargs)
    return attempts.run(ledger, operator, op, args, kwargs)


def _custom(ledger: Ledger, operator: Operator, tensors: list[Tensor], args: Sequence[Any], kwargs: Any) -> Any:
    """Raw kernels inside it count as reading what its schema says that it only reads. That is checked afterwards."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with ledger.holds.holding(holds.Made(), holds.OnlyRead(read)):
            return _watched(operator_api.call_below_modes, operator.op, tensors, args, kwargs)

    is_trusted = ledger.is_busy and operator.written is not None
    read = holds.keys_of(tensors) - holds.keys_of(operator.written_tensors(args, kwargs)) if is_trusted else ()
    result = attempts.run(ledger, operator, call, args, kwargs)
    if is_trusted:
        undeclared.look_for_writes(ledger, operator, args, kwargs)
    return result


def _watched(function: Callable[..., Any], *args: Any) -> Any:
    """torch takes a mode off the stack while it runs. Put it back, to see the operators inside another."""
    dispatch_stack.push(MODE)
    try:
        return function(*args)
    finally:
        dispatch_stack.pop()


def _in_pieces(ledger: Ledger, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    pieces = lists.pieces(ledger, args, kwargs)
    if not pieces:
        return attempts.run(ledger, operator, operator.op, args, kwargs)
    results = []
    with ledger.holds.without_innermost():
        for own_args, own_kwargs in pieces:
            with ledger.holds.holding(own_args, own_kwargs):
                results.append(attempts.run(ledger, operator, operator.op, own_args, own_kwargs))
    return None if results[0] is None else [tensor for result in results for tensor in result]


def _collective(ledger: Ledger, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Its tensors stay until it has finished. They stay for good if that cannot be seen.

    In backward it is DistributedDataParallel's, whose callbacks go on using the buckets on threads without a mode.
    """
    ledger.before_collective(holds.keys_of(args, kwargs))
    result = attempts.run(ledger, operator, operator.op, args, kwargs)
    work = operator_api.work_in(result)
    # NCCL's blocking collectives return no `Work`. They are queued on the current stream, as a kernel is.
    is_in_stream = work is None and operator.name.startswith("c10d::")
    with ledger.lock:
        if work is not None and operator_api.backward_pass_id() < 0:
            ledger.holds.hold_until_done(work, holds.keys_of(args, kwargs, result))
        elif "wait" not in operator.name and not is_in_stream:
            for tensor in storage_api.dense_parts(argument_tensors((args, kwargs, result))):
                ledger.keep(storage_api.storage_of(tensor))
    return result


def _is_warming_up() -> bool:
    """Loaders reserve the whole model's memory with one tensor that they drop at once. It may exceed the device."""
    frame: Any = sys._getframe(3)
    for _ in range(_WARM_UP_DEPTH):
        if frame is None or frame.f_code.co_name.endswith("allocator_warmup"):
            return frame is not None
        frame = frame.f_back
    return False


# Assigned late, since torch would wrap a method of the class in a slow guard against `torch.compile`.
PagingMode.__torch_dispatch__ = _dispatch  # type: ignore[method-assign,assignment]
dispatch_stack.never_compile(_dispatch, with_callees=True)
MODE = PagingMode()
