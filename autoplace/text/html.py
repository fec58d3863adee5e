"""What a plan's picture and paging's report share. Both may stand in one notebook, so they have one base style."""

from collections.abc import Iterable
from html import escape

# Text takes the page's colour, so a picture suits light and dark notebooks.
_STYLE = """
.autoplace{font:14px/1.45 system-ui,sans-serif;max-width:960px;text-align:left;overflow-wrap:anywhere}
.autoplace h2{font-size:18px;margin:0 0 4px}
.autoplace p{margin:4px 0}
.autoplace i{display:inline-block;width:10px;height:10px;margin-right:5px}
"""


def picture(title: str, style: str, parts: Iterable[str]) -> str:
    """A piece of HTML with no script. `title` is text, and `style` must name only the picture's own classes."""
    return "\n".join(
        ['<div class="autoplace">', f"<style>{_STYLE}{style}</style>", f"<h2>{escape(title)}</h2>", *parts, "</div>"]
    )


def page(title: str, body: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f'<meta name="color-scheme" content="light dark"><title>{escape(title)}</title></head>\n'
        f'<body style="margin:20px">{body}</body></html>\n'
    )
