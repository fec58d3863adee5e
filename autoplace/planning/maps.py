"""Dotted paths and the maps made of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from autoplace.components import ancestors
from autoplace.planning.result.details import Place

Value = TypeVar("Value")


def lookup(mapping: Mapping[str, Value], path: str) -> Value | None:
    """The value at the longest key that covers `path`."""
    return next((mapping[key] for key in ancestors(path) if key in mapping), None)


def relative(path: str, parent: str) -> str | None:
    """`path` as seen from `parent`, or None if it lies elsewhere."""
    if not parent or path == parent or path.startswith(f"{parent}."):
        return path[len(parent) :].removeprefix(".")
    return None


def shortest_map(places: Mapping[str, Place], keep_components: bool) -> dict[str, Place]:
    """The same placement with the fewest keys that do not overlap."""
    below: dict[str, set[Place]] = {}
    for path, place in places.items():
        for key in ancestors(path):
            below.setdefault(key, set()).add(place)

    def highest(path: str) -> str:
        return [key for key in ancestors(path) if len(below[key]) == 1 and (key or not keep_components)][-1]

    return {highest(path): place for path, place in places.items()}
