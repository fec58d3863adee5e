"""A census as a short table."""

from __future__ import annotations

from autoplace.hardware.devices import CPU
from autoplace.paging.report.advice import advise
from autoplace.paging.report.census import Census, Purpose
from autoplace.text.lists import listed, table
from autoplace.text.sizes import format_size, in_unit_of

_HARMLESS = 0.02  # of a step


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
    last, timing, lines = census.moments[-1], census.timing, []
    if census.in_files:
        lines.append(f"Of the host's share, {format_size(census.in_files)} is read from files and takes no RAM.")
    if timing is None:
        lines.append(
            f"No whole step was seen. The part that was seen moved {_traffic(last.uploaded, last.downloaded)}."
        )
        return lines + advise(census)
    waits = (
        "" if timing.waiting is None else f", and waited for copies for {timing.waiting / timing.seconds:.0%} of that"
    )
    lines.append(
        f"A step took {timing.seconds:.3g} s{waits}. Paged tensors took up to {format_size(census.peak_ram)} of RAM."
    )
    if len(timing.work) > 1:
        lines.append(f"Of the work, {listed([f'{device} did {share:.0%}' for device, share in timing.work.items()])}.")
    if census.kept_at_home:
        lines.append(f"Blocks that use {listed(census.kept_at_home)} can run only on the script's own card.")
    if not timing.uploaded:
        return [*lines, "A step brings nothing back from the host."]
    lines.append(f"A step moves {_traffic(timing.uploaded, timing.downloaded)}.")
    if timing.waiting and timing.waiting < _HARMLESS * timing.seconds:
        lines.append("Its copies cost next to nothing, so no setting has to change for speed.")
    return lines + advise(census)


def _traffic(uploaded: int, downloaded: int) -> str:
    return f"{format_size(uploaded)} to the devices and {format_size(downloaded)} back"


def render(census: Census) -> str:
    rows = cells(census)
    lines = [*table(rows, "<" + ">" * (len(rows[0]) - 1)), *sentences(census)]
    return "\n  ".join([f"{title(census)}:", *lines])
