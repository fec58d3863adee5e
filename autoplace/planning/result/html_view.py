"""A plan as one picture in HTML, with no script and nothing to fetch."""

import itertools
from collections.abc import Iterable, Mapping
from html import escape

from autoplace.planning.result import wording
from autoplace.planning.result.details import KINDS, Details, DeviceLoad, Place, PlannedUnit, place_of
from autoplace.structure.components import ancestors
from autoplace.structure.device_map import lookup
from autoplace.text import html
from autoplace.text.sizes import format_size

# The fills are colour-blind safe.
_STYLE = """
.autoplace .ap-device{border:1px solid #8886;border-radius:6px;padding:10px 14px;margin:10px 0}
.autoplace .ap-head{display:flex;flex-wrap:wrap;justify-content:space-between;gap:0 16px}
.autoplace .ap-bar{display:flex;height:22px;margin:6px 0;background:#8883;border-radius:3px;overflow:hidden}
.autoplace .ap-legend{display:flex;flex-wrap:wrap;gap:0 18px}
.autoplace .ap-weights{background:#0072b2}
.autoplace .ap-gradients{background:#d55e00}
.autoplace .ap-optimizer{background:#e69f00}
.autoplace .ap-activations{background:#009e73}
.autoplace .ap-free{background:#8883}
.autoplace .ap-blocks,.autoplace .ap-list{display:flex;flex-wrap:wrap;align-items:center;gap:4px 3px}
.autoplace .ap-blocks{margin-top:10px}
.autoplace .ap-blocks span{font:12px/1.7 ui-monospace,monospace;padding:0 5px;border-radius:3px}
.autoplace .ap-block{border:1px solid #0072b288;background:#0072b21c}
.autoplace .ap-list{width:100%}
.autoplace .ap-cut{border-top:2px dashed #d55e00;margin:14px 0 0;padding-top:2px;font-size:12px}
.autoplace .ap-note{opacity:.8}
"""


def as_page(device_map: Mapping[str, Place], details: Details | None) -> str:
    return html.page(_title(details), as_html(device_map, details))


def as_html(device_map: Mapping[str, Place], details: Details | None) -> str:
    parts = _bare_map(device_map) if details is None else _plan(device_map, details)
    return html.picture(_title(details), _STYLE, parts)


def _title(details: Details | None) -> str:
    return wording.title(details) if details else "Device map"


def _bare_map(device_map: Mapping[str, Place]) -> Iterable[str]:
    for place in dict.fromkeys(device_map.values()):
        chips = "".join(_chip(name, "") for name in wording.modules_on(device_map, place))
        yield f'<div class="ap-device"><b>{escape(str(place))}</b><div class="ap-blocks">{chips}</div></div>'


def _plan(device_map: Mapping[str, Place], details: Details) -> Iterable[str]:
    yield f"<p>{escape(wording.subtitle(details))}</p>"
    earlier = False
    for load in details.loads:
        place = place_of(load.device)
        blocks = [block for block in details.blocks if lookup(device_map, block.path) == place]
        if blocks and earlier and place != "cpu":
            yield f'<div class="ap-cut">cut before {escape(blocks[0].path)}</div>'
        earlier = earlier or bool(blocks)
        chips = "".join(_chips(_parts(device_map, blocks)))
        yield f'<div class="ap-device">{_memory(load)}<div class="ap-blocks">{chips}</div></div>'
    for note in wording.notes(details):
        yield f'<p class="ap-note">{escape(note)}</p>'


def _memory(load: DeviceLoad) -> str:
    whole = max(load.budget or 0, load.peak, 1)
    amounts = {kind: getattr(load, kind) for kind in KINDS}
    bar = "".join(f'<div class="ap-{kind}" style="width:{size / whole:.3%}"></div>' for kind, size in amounts.items())
    legend = "".join(
        f'<span><i class="ap-{kind}"></i>{kind} {format_size(size)}</span>'
        for kind, size in {**amounts, "free": load.free}.items()
        if size
    )
    limit = "(no budget)" if load.budget is None else f"of {format_size(load.budget)}"
    return (
        f'<div class="ap-head"><b>{escape(str(load.device))}</b><span>{format_size(load.peak)} {limit}</span></div>'
        f'<div class="ap-bar">{bar}</div><div class="ap-legend">{legend}</div>'
    )


def _parts(device_map: Mapping[str, Place], blocks: list[PlannedUnit]) -> dict[str, int]:
    """The bytes under each key of the map. A key that is a list of blocks, or the whole model, is opened."""
    parts: dict[str, int] = {}
    for block in blocks:
        key = next(key for key in ancestors(block.path) if key in device_map)
        name = block.path if key in ("", _list_name(block.path)) else key
        parts[name] = parts.get(name, 0) + block.nbytes
    return parts


def _list_name(path: str) -> str:
    parent, _, last = path.rpartition(".")
    return parent if last.isdecimal() else ""


def _chips(parts: Mapping[str, int]) -> Iterable[str]:
    """The members of a list follow its name, and show only their number."""
    for name, paths in itertools.groupby(parts, _list_name):
        chips = "".join(
            _chip(path.rpartition(".")[2] if name else path or "(everything)", f"{path}: {format_size(parts[path])}")
            for path in paths
        )
        yield f'<div class="ap-list"><span>{escape(name)}</span>{chips}</div>' if name else chips


def _chip(label: str, tip: str) -> str:
    return f'<span class="ap-block" title="{escape(tip)}">{escape(label)}</span>'
