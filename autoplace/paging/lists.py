"""Operators over lists of tensors, such as an optimizer's, in pieces that fit on the device."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from autoplace.paging.ledger import Ledger

_PIECE = 1 / 16  # of the budget


def largest_piece(ledger: Ledger, tensor: Tensor) -> int | None:
    """The bytes that one piece may have, or None if the tensor's device is not being paged."""
    card = ledger.cards.get(tensor.get_device()) if ledger.is_busy else None
    return None if card is None else int(_PIECE * card.budget)


def cut(sizes: Sequence[int], largest: int) -> Iterator[slice]:
    """Consecutive stretches that each add up to at most `largest`, or have one member."""
    start = total = 0
    for index, size in enumerate(sizes):
        if index > start and total + size > largest:
            yield slice(start, index)
            start, total = index, 0
        total += size
    yield slice(start, len(sizes))


def pieces(ledger: Ledger, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[list[Any], dict[str, Any]]]:
    """The arguments of each piece. Empty if the operator should run whole."""
    first = args[0]
    largest = largest_piece(ledger, first[0]) if isinstance(first, (list, tuple)) and len(first) > 1 else None
    if largest is None:
        return []
    sizes = [sum(x.numel() * x.element_size() for x in row if isinstance(x, Tensor)) for row in rows(args, kwargs)]
    parts = [range(len(first))[part] for part in cut(sizes, largest)]
    return [only_rows(args, kwargs, part) for part in parts] if len(parts) > 1 else []


def rows(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[Any, ...]]:
    """For each tensor of the first list, the entries of all lists that go with it."""
    count = next((len(x) for x in args if isinstance(x, (list, tuple))), 0)
    columns = [x for x in (*args, *kwargs.values()) if isinstance(x, (list, tuple)) and len(x) == count]
    return zip(*columns, strict=True)


def only_rows(
    args: Sequence[Any], kwargs: Mapping[str, Any], numbers: Sequence[int]
) -> tuple[list[Any], dict[str, Any]]:
    count = next(len(x) for x in args if isinstance(x, (list, tuple)))

    def take(value: Any) -> Any:
        if not _is_column(value, count):
            return value
        return value[list(numbers)] if isinstance(value, Tensor) else [value[number] for number in numbers]

    return list(map(take, args)), {name: take(value) for name, value in kwargs.items()}


def _is_column(value: Any, count: int) -> bool:
    """Whether it has an entry for each tensor of the first list. Scalars may come as one tensor."""
    if isinstance(value, Tensor):
        return value.is_cpu and value.shape == (count,)
    return isinstance(value, (list, tuple)) and len(value) == count
