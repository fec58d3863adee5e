"""Amounts of memory as text."""

from __future__ import annotations

from collections.abc import Callable

_UNITS = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))


def bytes_per_unit(prefix: str | None, binary: bool) -> int:
    """`prefix` is "k", "m", "g" or "t", or None for plain bytes."""
    return int((1024 if binary else 1000) ** ("kmgt".index(prefix) + 1)) if prefix else 1


def unit_for(nbytes: float) -> tuple[str, int]:
    return next(((name, size) for name, size in _UNITS if nbytes >= size), ("B", 1))


def format_size(nbytes: float, decimals: int = 2) -> str:
    name, figure = in_unit_of(abs(nbytes), decimals)
    return f"{figure(nbytes)} {name}"


def in_unit_of(largest: float, decimals: int = 2) -> tuple[str, Callable[[float], str]]:
    """One unit for a row of figures, and the function that writes a figure in it."""
    name, size = unit_for(largest)
    return name, lambda nbytes: f"{nbytes / size:.{0 if size == 1 else decimals}f}"


def round_up(nbytes: int) -> int:
    """An amount at least as large that `format_size` writes without rounding down."""
    _, size = unit_for(nbytes)
    return nbytes if size == 1 else -(-(-(-nbytes * 100 // size) * size) // 100)
