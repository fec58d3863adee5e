"""A census as a short table."""

from __future__ import annotations

from autoplace.hardware.devices import CPU
from autoplace.paging.report.advice import advise
from autoplace.paging.report.census import Census, Purpose
from autoplace.text.lists import table
from autoplace.text.sizes import format_size, in_unit_of

_HARMLESS = 1.02  # as a slowdown


def title(census: Census) -> str:
    return "At the fullest moment of a step" if census.is_step else "At the fullest moment so far"


def cells(census: Census) -> list[list[str]]:
    """A row for each kind of tensor, and a column for each device and the host."""
    amounts = census.peak.amounts
    unit, figure = in_unit_of(max(each.total() for each in amounts.values()))
    rows = [[unit, *("host" if device == CPU else str(device) for device in amounts)]]
    rows += [[kind.value, *(figure(each[kind]) for each in amounts.values())] for kind in Purpose]
    return [*rows, ["limit", *(figure(census.limits[x]) if x in census.limits else "" for x in amounts)]]


def sentences(census: Census) -> list[str]:
    last, lines = census.moments[-1], []
    if census.in_files:
        lines.append(f"Of the host's share, {format_size(census.in_files)} is read from files and takes no RAM.")
    moved = f"{format_size(last.uploaded)} to the devices and {format_size(last.downloaded)} back"
    if not census.is_step:
        lines.append(f"No whole step was seen. The part that was seen moved {moved}.")
    elif not last.uploaded:
        return [*lines, "A step brings nothing back from the host, so paging does not slow it."]
    elif census.slowdown is not None:
        lines.append(f"A step moves {moved}, and so takes an estimated {census.slowdown:.2f} times as long.")
        if census.slowdown < _HARMLESS:
            lines.append("That costs next to nothing, so no setting has to change for speed.")
    return lines + advise(census)


def render(census: Census) -> str:
    rows = cells(census)
    lines = [*table(rows, "<" + ">" * (len(rows[0]) - 1)), *sentences(census)]
    return "\n  ".join([f"{title(census)}:", *lines])
