"""Describes a copy for the traces that are open, with clues to why it was needed."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from autoplace._torch import tensor_api
from autoplace.diagnostics import frames, trace_table
from autoplace.diagnostics.trace import made_at, publish
from autoplace.diagnostics.trace_table import Clues, Copy
from autoplace.runtime.modules.state import ModuleState, state_of
from autoplace.structure.components import join

_departures = WeakIdKeyDictionary()  # a call -> where its latest tensor went from one device to another


class Reason(NamedTuple):
    kind: str  # input, output, operand, draw, write or gradient
    state: ModuleState | None
    name: str


def record(call: object, reason: Reason, tensor: torch.Tensor, target: torch.device) -> None:
    copy = _describe(reason, tensor, tensor.device, target)
    clues = Clues()
    if reason.kind in ("input", "operand"):
        held_as, is_weight = _holder(reason.state, tensor)
        clues = Clues(held_as, is_weight, made_at.get(tensor))
        if not any(clues) and not (reason.state and reason.state.options.alternates):
            departures = _departures.setdefault(call, {})
            clues = Clues(left_at=departures.get((target, tensor.device)))
            departures[tensor.device, target] = trace_table.place_of(copy)
    publish(copy, clues)


def record_gradient(reason: Reason, source: torch.Tensor, copy: torch.Tensor) -> None:
    """Autograd sends a copy's gradient back the way it came."""
    if copy.grad_fn is not None:
        way_back = _describe(reason, source, copy.device, source.device)
        way_back = dataclasses.replace(way_back, kind="gradient")
        copy.grad_fn.register_prehook(lambda gradients: None if gradients[0] is None else publish(way_back, Clues()))


def note_result(arguments: Iterable[Any], result: object) -> None:
    """Remember the line that made a host tensor, which is often not the line that uses it."""
    if isinstance(result, torch.Tensor) and result.is_cpu and result not in made_at:
        items = [item for value in arguments for item in (value if isinstance(value, (tuple, list)) else (value,))]
        origins = [made_at.get(item) for item in items if isinstance(item, torch.Tensor)]
        if all(origins):
            made_at[result] = origins[0] if origins else frames.user_line()


def _describe(reason: Reason, tensor: torch.Tensor, source: torch.device, target: torch.device) -> Copy:
    module = "" if reason.state is None else reason.state.path
    location = frames.user_line() if reason.kind in ("operand", "draw") else None
    return Copy(module, reason.kind, reason.name, location, source, target, tensor.numel() * tensor.element_size(), 1)


def _holder(state: ModuleState | None, tensor: torch.Tensor) -> tuple[str | None, bool]:
    """The name under which the model keeps a tensor, and whether it is a weight."""
    base = tensor_api.view_base(tensor)
    caller = frames.user_frame()[0].f_locals.get("self")
    owners = [(state.path, state.module())] if state else []
    if isinstance(caller, nn.Module):
        owners.append((getattr(state_of(caller), "path", ""), caller))
    for path, owner in owners:
        for name, weight in (*owner.named_parameters(), *owner.named_buffers()):  # type: ignore[union-attr]
            if weight is base:
                return join(path, name), True
        for name, value in vars(owner).items():
            if value is base or value is tensor:
                return join(path, name), False
    return ("(unnamed)", True) if isinstance(base, nn.Parameter) else (None, False)
