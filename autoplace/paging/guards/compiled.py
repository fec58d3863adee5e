"""Code that inductor has compiled, run as one operator for each region.

A region allocates and launches without the dispatcher, so all of its inputs must be on the device at once, with room
for the rest. One that cannot fit that way, such as a whole large model, runs eagerly, where each operator is paged.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from autoplace._torch import dispatch_stack, inductor_api, operator_api, storage_api
from autoplace.errors import OutOfRoomError
from autoplace.hardware.devices import random_state, set_random_state
from autoplace.paging import attempts, holds, room
from autoplace.paging.card import Card
from autoplace.paging.guards.patches import Patches
from autoplace.paging.ledger import Ledger
from autoplace.paging.mode import MODE
from autoplace.paging.operators import Operator, argument_tensors
from autoplace.text.console import say

_ROOM = 3  # times its inputs, is made for a region that cannot be tried twice
_LARGEST_SNAPSHOT = 1 / 16  # of the budget
_FOR_THE_COMPILER = 1 / 8  # of the budget
_HAS_RUN = "_autoplace_has_run"


def install(patches: Patches) -> None:
    def guard_regions(module: ModuleType) -> None:
        patches.guard(inductor_api.region_class(module), "__call__", _run_region)

    patches.when_imported(inductor_api.REGIONS, guard_regions)
    patches.guard(inductor_api.BACKEND, "__call__", functools.partial(_compile, functools.cache(say)))
    patches.when_imported(
        inductor_api.OPTIMIZER_TRACING,
        lambda module: patches.guard(module.OptimizerVariable, "call_method", _trace_step),
    )


def _trace_step(
    ledger: Ledger, original: Callable[..., Any], variable: Any, tracer: Any, name: str, *args: Any, **kwargs: Any
) -> Any:
    with dispatch_stack.within(MODE) if name == inductor_api.MAKES_STATE else contextlib.nullcontext():
        return original(variable, tracer, name, *args, **kwargs)


def _compile(
    say_once: Callable[[str], None],
    ledger: Ledger,
    original: Callable[..., Any],
    backend: Any,
    graph: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if ledger.is_busy:
        inductor_api.forgo_cuda_graphs(backend)  # they keep the addresses of their tensors
        inductor_api.forgo_padding(backend)
        with ledger.lock:  # the compiler allocates with all modes off
            ledger.settle()
            for card in ledger.cards.values():
                room.make(card, int(_FOR_THE_COMPILER * card.budget), ledger.holds.keys())
    eager = inductor_api.eager_copy(graph)
    compiled = original(backend, graph, *args, **kwargs)
    chosen = [compiled]

    @functools.wraps(compiled)
    def run(*inputs: Any) -> Any:
        try:
            return chosen[0](*inputs)
        except _TooLarge:
            chosen[0] = eager
        say_once("Compiled code that does not fit on the device in one piece runs uncompiled.")
        return eager(*inputs)

    return run


class _TooLarge(OutOfRoomError):
    """A forward region has changed nothing, and it or its backward cannot fit."""


def _run_region(ledger: Ledger, original: Callable[..., Any], region: Any, inputs: list[Any]) -> Any:
    tensors = [*argument_tensors(inputs), *inductor_api.constants_of(region)]
    card = next(filter(None, (ledger.card(tensor.device) for tensor in tensors)), None)
    if card is None or ledger.ended_by:
        with dispatch_stack.without(MODE):
            return original(region, inputs)
    written = [inputs[index] for index in inductor_api.written_inputs(region)]
    is_forward = operator_api.backward_pass_id() < 0 or not inductor_api.is_backward(region)
    # Saving the state costs a little, and a region that has fitted on a device with room will fit again.
    is_careful = is_forward and (ledger.is_busy or not hasattr(region, _HAS_RUN))
    undo = _save_state(card, written) if is_careful else None
    operator = Operator("a compiled region")
    operator.code, operator.written = id(region), [(1, "written")]
    operator.may_repeat = undo is not None or (is_forward and not written)
    if not operator.may_repeat:
        operator.expected_bytes = min(_ROOM * _bytes(tensors), max(card.budget - _bytes(tensors), 0))
        ledger.expect(card.device, min(operator.expected_bytes, _bytes(tensors)))

    def call(tensors: list[Tensor], written: list[Tensor]) -> Any:
        try:
            if operator.may_repeat:
                return original(region, list(inputs))
            tensors.clear()  # a backward frees its inputs as it goes
            return original(region, inputs)
        except RuntimeError:
            if undo is not None:
                undo()
            raise

    try:
        with ledger.holds.holding(holds.CompiledInputs(holds.keys_of(tensors))), dispatch_stack.without(MODE):
            results = attempts.run(ledger, operator, call, (tensors, written), {})
            if undo is not None and _backward_bytes(region, inputs, results) > card.budget:
                undo()
                raise OutOfRoomError("The backward of a compiled region would run out of memory.")
    except OutOfRoomError as error:
        raise (_TooLarge(*error.args) if operator.may_repeat else error) from None
    setattr(region, _HAS_RUN, True)
    inputs.clear()
    return results


def _save_state(card: Card, written: list[Tensor]) -> Callable[[], None] | None:
    """A function that undoes a run of the region. None if what it writes is too large to keep twice."""
    if _bytes(written) > _LARGEST_SNAPSHOT * card.budget:
        return None
    state, before = random_state(card.device), [tensor.detach().to("cpu", copy=True) for tensor in written]

    def undo() -> None:
        set_random_state(card.device, state)
        with operator_api.unobserved():
            for tensor, saved in zip(written, before, strict=True):
                tensor.copy_(saved)

    return undo


def _backward_bytes(region: Any, inputs: list[Any], results: Any) -> int:
    """The least that its backward holds at once: what the forward saved, or else the gradients that it returns."""
    if not inductor_api.has_backward(region):
        return 0
    trained = [tensor for tensor in argument_tensors(inputs) if tensor.requires_grad]
    return _bytes(argument_tensors([results])) + _bytes(trained) // 2


def _bytes(tensors: list[Tensor]) -> int:
    parts = [x for x in storage_api.dense_parts(tensors) if not x.is_cpu]
    return sum({storage_api.key_of(x): torch.UntypedStorage.nbytes(storage_api.storage_of(x)) for x in parts}.values())
