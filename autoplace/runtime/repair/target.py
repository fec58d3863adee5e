"""Chooses the device on which one operator runs, and the arguments that must go there."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from autoplace.runtime.repair.rules import Rule, Slot
from autoplace.streaming import streamed_to
from autoplace.structure.placement_rule import choose_device, claim_of, is_weight

Arguments = dict[Slot, Any]


class Operand(NamedTuple):
    slot: Slot
    tensor: torch.Tensor


def operands_in(arguments: Arguments) -> Iterator[Operand]:
    for slot, value in arguments.items():
        for item in value if isinstance(value, (tuple, list)) else (value,):
            if isinstance(item, torch.Tensor):
                yield Operand(slot, item)


def replaced(value: Any, substitute: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return substitute(value)
    if isinstance(value, (tuple, list)):
        items = [substitute(item) if isinstance(item, torch.Tensor) else item for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def written_by(rule: Rule, arguments: Arguments) -> list[torch.Tensor]:
    slots = rule.written | {0} if arguments.get("inplace") is True else rule.written
    return [tensor for slot, tensor in operands_in(arguments) if slot in slots]


def updated_statistics(rule: Rule, arguments: Arguments) -> list[torch.Tensor]:
    if not rule.statistics or any(arguments.get(slot) is False for slot in rule.statistics_switches):
        return []
    return [tensor for slot, tensor in operands_in(arguments) if slot in rule.statistics]


def is_host_only(rule: Rule, operand: Operand) -> bool:
    # The second argument of a recurrent operator is batch sizes in one overload, and a hidden state in the other.
    return operand.slot in rule.host_only and (operand.slot == 0 or not operand.tensor.is_floating_point())


def is_lengths(rule: Rule, tensor: torch.Tensor) -> bool:
    return rule.takes_host_integers and tensor.is_cpu and not (tensor.is_floating_point() or tensor.is_complex())


def bound_operands(rule: Rule, arguments: Arguments) -> list[Operand]:
    """The tensors that have a say in where the operator runs."""
    return [operand for operand in operands_in(arguments) if not _is_free(rule, operand)]


def _is_free(rule: Rule, operand: Operand) -> bool:
    slot, tensor = operand
    if slot in rule.written:
        return False
    if slot in rule.anywhere or is_host_only(rule, operand):
        return True
    if is_lengths(rule, tensor):
        return True
    if tensor.dim() > 0:
        return False
    if rule.indexes:
        return slot == 1 or (slot == 2 and tensor.is_cpu)
    if rule.takes_host_scalars:
        return tensor.is_cpu
    return False if rule.tensor_slots is None else slot not in rule.tensor_slots


def may_stay(rule: Rule, operand: Operand) -> bool:
    """torch itself brings a host index to the indexed tensor."""
    return rule.indexes and operand.slot == 1 and operand.tensor.is_cpu


def choose_target(
    rule: Rule, operands: list[Operand], written: list[torch.Tensor], preferred: torch.device | None
) -> torch.device:
    if written:
        return written[0].device
    tensors = [tensor for _, tensor in operands]
    if rule.indexes and not tensors[0].is_cpu:
        return tensors[0].device
    return choose_device([(_computes_on(tensor), claim_of(tensor)) for tensor in tensors], preferred)


def _computes_on(tensor: torch.Tensor) -> torch.device:
    return (streamed_to(tensor) if tensor.is_cpu and is_weight(tensor) else None) or tensor.device
