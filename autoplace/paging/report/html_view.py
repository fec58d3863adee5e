"""A census as a picture. It is one piece of HTML with no script, and all that comes from the program is escaped."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from html import escape

import torch

from autoplace.hardware.devices import CPU
from autoplace.paging.report import text_view
from autoplace.paging.report.census import Census, Phase, Purpose
from autoplace.text import html
from autoplace.text.sizes import format_size

_COLOURS = dict(zip(Purpose, ("#4477aa", "#66ccee", "#228833", "#ccbb44", "#ee6677", "#bbbbbb"), strict=True))
_PHASES = dict(zip(Phase, ("#bbccee", "#ffcccc", "#eeeebb"), strict=True))
_AXIS_HEIGHT, _TICKS, _LETTER = 40, 4, 7
_UP, _DOWN = "#aa3377", "#777777"
_WIDTH, _HEIGHT, _TRANSFER_HEIGHT, _BARS = 760, 150, 70, 95
_STYLE = """
.ap-report{max-width:760px}
.ap-report h3{font-size:14px;margin:14px 0 2px}
.ap-report h3 span{font-weight:normal;opacity:.7}
.ap-report svg{width:100%;display:block;border-bottom:1px solid #888}
.ap-report table{border-collapse:collapse;margin:14px 0;font-variant-numeric:tabular-nums}
.ap-report td,.ap-report th{padding:1px 28px 1px 0;text-align:right}
.ap-report td:first-child,.ap-report th:first-child{text-align:left}
.ap-report pre{white-space:pre-wrap;border-left:3px solid #ee6677;padding-left:10px}
"""


def render(title: str, census: Census | None, remark: str | None, failure: str | None) -> str:
    parts = []
    if failure:
        parts.append(f"<p>The script ended with an error:</p><pre>{escape(failure)}</pre>")
    if remark:
        parts.append(f"<p>{escape(remark)}</p>")
    if census is not None:
        parts += [f"<p>{escape(sentence)}</p>" for sentence in text_view.sentences(census)]
        parts += [_memory(census, device) for device in census.peak.amounts]
        parts += [_transfers(census), _axis(census), _table(census)]
    return html.picture(title, _STYLE, ['<div class="ap-report">', *parts, "</div>"])


def _positions(census: Census) -> list[float]:
    """Across the picture, by the estimated time."""
    moments = census.moments
    if moments[-1].seconds <= 0:
        return [_WIDTH * index / (len(moments) - 1) for index in range(len(moments))]
    return [_WIDTH * moment.seconds / moments[-1].seconds for moment in moments]


def _memory(census: Census, device: torch.device) -> str:
    xs, limit = _positions(census), census.limits.get(device)
    largest = max(moment.amounts[device].total() for moment in census.moments)
    scale = _HEIGHT / max(1.06 * max(largest, limit or 0), 1)
    shapes, floor = [], [float(_HEIGHT)] * len(xs)
    for kind in Purpose:
        roof = [y - scale * moment.amounts[device][kind] for y, moment in zip(floor, census.moments, strict=True)]
        outline = [*zip(xs, roof, strict=True), *zip(reversed(xs), reversed(floor), strict=True)]
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in outline)
        shapes.append(f'<polygon points="{points}" fill="{_COLOURS[kind]}"><title>{kind.value}</title></polygon>')
        floor = roof
    if limit is not None:
        y = _HEIGHT - scale * limit
        shapes.append(f'<path d="M0 {y:.1f}H{_WIDTH}" stroke="currentColor" stroke-dasharray="6 4"/>')
    stretch = "through one step" if census.is_step else "through the last stretch"
    name = "Paged out to the host" if device == CPU else str(device)
    note = f"{stretch}, up to {format_size(largest)}" + (f"; the dashes are its {format_size(limit)}" if limit else "")
    return _figure(name, note, _HEIGHT, shapes)


def _transfers(census: Census) -> str:
    ups, downs = [0] * _BARS, [0] * _BARS
    for x, (before, moment) in zip(_positions(census), itertools.pairwise(census.moments), strict=False):
        bar = min(int(x / _WIDTH * _BARS), _BARS - 1)
        ups[bar] += moment.uploaded - before.uploaded
        downs[bar] += moment.downloaded - before.downloaded
    middle, width = _TRANSFER_HEIGHT / 2, _WIDTH / _BARS
    scale, shapes = (middle - 1) / max(*ups, *downs, 1), []
    for bar, (up, down) in enumerate(zip(ups, downs, strict=True)):
        for top, nbytes, colour in ((middle - scale * up, up, _UP), (middle, down, _DOWN)):
            size = f'width="{width - 1:.1f}" height="{scale * nbytes:.1f}"'
            shapes.append(f'<rect x="{bar * width:.1f}" y="{top:.1f}" {size} fill="{colour}"/>' if nbytes else "")
    return _figure("Transfers", "to the devices above, and back to the host below", _TRANSFER_HEIGHT, shapes)


def _axis(census: Census) -> str:
    """The length of a step is measured. Places within it follow the schedule's estimate of each operator."""
    xs, shapes = [*_positions(census), float(_WIDTH)], []
    for phase, group in itertools.groupby(enumerate(census.moments), key=lambda each: each[1].phase):
        numbers = [number for number, _ in group]
        start, width = xs[numbers[0]], xs[numbers[-1] + 1] - xs[numbers[0]]
        band = f'x="{start:.1f}" width="{max(width, 1):.1f}" height="18" fill="{_PHASES[phase]}"'
        shapes.append(f"<rect {band}><title>{phase.value}</title></rect>")
        if width > _LETTER * len(phase.value):
            shapes.append(_text(start + width / 2, 13, phase.value, "middle", "#000"))
    for tick in range(_TICKS + 1) if census.timing is not None else ():
        x, anchor = _WIDTH * tick / _TICKS, "start" if not tick else "end" if tick == _TICKS else "middle"
        shapes.append(f'<path d="M{x:.0f} 18v5" stroke="currentColor"/>')
        shapes.append(_text(x, 35, f"{census.timing.seconds * tick / _TICKS:.2g} s" if census.timing else "", anchor))
    return _figure("Time", ", then ".join(dict.fromkeys(x.phase.value for x in census.moments)), _AXIS_HEIGHT, shapes)


def _text(x: float, y: int, words: str, anchor: str, colour: str = "currentColor") -> str:
    return f'<text x="{x:.1f}" y="{y}" font-size="12" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def _figure(name: str, note: str, height: int, shapes: Sequence[str]) -> str:
    start = f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{escape(name)}, {escape(note)}">'
    return f"<h3>{escape(name)} <span>{escape(note)}</span></h3>{start}{''.join(shapes)}</svg>"


def _table(census: Census) -> str:
    head, *rows = text_view.cells(census)
    marks = [f'<i style="background: {colour}"></i>' for colour in _COLOURS.values()] + ["<i></i>"]
    lines = ["<tr>" + "".join(f"<th>{escape(cell)}</th>" for cell in head) + "</tr>"]
    for mark, (name, *figures) in zip(marks, rows, strict=True):
        lines.append(f"<tr><td>{mark}{name}</td>" + "".join(f"<td>{cell}</td>" for cell in figures) + "</tr>")
    return f"<h3>{text_view.title(census)}</h3><table>{''.join(lines)}</table>"
