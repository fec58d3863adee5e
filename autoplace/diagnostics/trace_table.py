"""A trace's rows, their table and the advice that follows from them."""

import dataclasses
import functools
import os
from typing import NamedTuple

import torch

from autoplace.text import lists
from autoplace.text.sizes import format_size

_size = functools.partial(format_size, decimals=1)


@dataclasses.dataclass(frozen=True)
class Copy:
    """All the copies made at one place, from one device to another."""

    module: str  # its dotted path; "" for the model itself and for code outside it
    kind: str  # input, output, operand, draw, write, gradient or upload
    name: str  # of the argument or the operator
    location: str | None  # file:line, for an operator
    source: torch.device
    target: torch.device
    bytes: int  # in all
    count: int


class Clues(NamedTuple):
    held_as: str | None = None
    is_weight: bool = False
    made_at: str | None = None
    left_at: str | None = None  # where this call had earlier sent a tensor the opposite way


def render(rows: list[tuple[Copy, Clues]]) -> str:
    if not rows:
        return "No copies."
    table = [("module", "what", "from", "to", "bytes", "count", "line")]
    for copy, _ in rows:
        what = copy.name if copy.kind == "output" else f"{copy.kind} {copy.name}"
        cells = str(copy.source), str(copy.target), _size(copy.bytes), str(copy.count), _short(copy.location or "")
        table.append((copy.module or "(top)", what, *cells))
    total_bytes, total_count = sum(copy.bytes for copy, _ in rows), sum(copy.count for copy, _ in rows)
    table.append(("total", "", "", "", _size(total_bytes), str(total_count), ""))
    lines = lists.table(table, "<<<<>><")
    advice = list(dict.fromkeys(filter(None, (_advice(*row) for row in rows))))
    ending = ["What to change:", *(f"- {each}" for each in advice)] if advice else ["Nothing to change."]
    return "\n".join([*lines, "", *ending])


def place_of(copy: Copy) -> str:
    return _short(copy.location) if copy.location else copy.module or "the model's input"


def _advice(copy: Copy, clues: Clues) -> str | None:
    place, source, target = place_of(copy), copy.source, copy.target
    if clues.is_weight:
        return f"The weight {clues.held_as} is copied from {source} on every step, for {place}. Put it on {target}."
    if clues.held_as:
        return (
            f"{clues.held_as} is a plain attribute on {source}, and is copied on every call. "
            f"Register it as a buffer, or move it to {target} once."
        )
    if clues.made_at:
        return f"{_short(clues.made_at)} makes a host tensor on every call. Give it device= where it is made."
    if copy.kind == "draw":
        return f"{place} draws with a generator on {source}. One on {target} needs no copy, but gives other values."
    if clues.left_at:
        return (
            f"A tensor bounces: it goes to {source} at {clues.left_at} and comes back to {target} at {place}. "
            "Put these on one device."
        )
    if copy.kind == "operand":
        return f"{place}: {copy.name} gets a tensor from {source}. Move it with .to('{target}')."
    return None


def _short(location: str) -> str:
    return location.removeprefix(os.getcwd() + os.sep).rpartition(f"site-packages{os.sep}")[2]
