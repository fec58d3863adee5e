"""Amounts of memory as text."""

from __future__ import annotations

from collections.abc import Callable

_UNITS = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))


def unit_for(nbytes: float) -> tuple[str, int]:
    return next(((name, size) for name, size in _UNITS if nbytes >= size), ("B", 1))


def format_size(nbytes: float) -> str:
    name, size = unit_for(abs(nbytes))
    return f"{nbytes / size:.{0 if size == 1 else 2}f} {name}"


def in_unit_of(largest: float) -> tuple[str, Callable[[float], str]]:
    """One unit for a row of figures, and the function that writes a figure in it."""
    name, size = unit_for(largest)
    return name, lambda nbytes: f"{nbytes / size:.{0 if size == 1 else 2}f}"


def round_up(nbytes: int) -> int:
    """An amount at least as large that `format_size` writes without rounding down."""
    _, size = unit_for(nbytes)
    return nbytes if size == 1 else -(-(-(-nbytes * 100 // size) * size) // 100)


def listed(words: list[str]) -> str:
    return " and ".join([", ".join(words[:-1]), words[-1]]) if len(words) > 1 else "".join(words)
