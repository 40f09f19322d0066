"""Self-contained HTML pages. Only `tag` makes markup, so all else is escaped."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from html import escape

from ortcore._reports.text import printable_lines

FORMAT_VERSION = 1

_STYLE = """
:root { color-scheme: light dark; --page: #f6f7f9; --card: #fff; --ink: #1b2230;
  --dim: #5b6678; --line: #dde1e8; --good: #17784a; --bad: #bd3a2a }
@media (prefers-color-scheme: dark) { :root { --page: #11151c; --card: #1a202a; --ink: #e4e8ef;
  --dim: #97a2b4; --line: #2e3745; --good: #5fcf97; --bad: #ff8f7d } }
* { box-sizing: border-box }
body { margin: 0 auto; padding: 2rem 1.25rem; max-width: 72rem; background: var(--page);
  color: var(--ink); font: 15px/1.5 system-ui, sans-serif }
h1 { margin: 0 0 1rem; font-size: 1.6rem; overflow-wrap: anywhere }
h2 { margin: 2.2rem 0 .6rem; font-size: 1.15rem }
code, pre { font: .88em ui-monospace, monospace; white-space: pre-wrap; overflow-wrap: anywhere }
summary { padding: .3rem 0; cursor: pointer }
.card { overflow-x: auto; border: 1px solid var(--line); border-radius: 8px;
  background: var(--card) }
table { width: 100%; border-collapse: collapse; font-size: .92em }
th, td { padding: .4rem .75rem; text-align: left; vertical-align: top }
th { color: var(--dim); font-weight: 600 }
td { border-top: 1px solid var(--line) }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
.figures { display: flex; flex-wrap: wrap; gap: .75rem }
.figures .card { flex: 1 1 9rem; padding: .7rem 1rem; color: var(--dim) }
.figures b { display: block; color: var(--ink); font-size: 1.5rem }
.dim { color: var(--dim) } .good { color: var(--good) } .bad { color: var(--bad) }
"""


@dataclass(frozen=True, slots=True)
class Html:
    markup: str


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """Return an element. A child is `Html`, a list of children, None, or anything else as text.

    `class_=` gives `class`, and `aria_label=` gives `aria-label`. None omits an attribute.
    """
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    end = "" if name == "input" else f"</{name}>"
    return Html(f"<{name}{pairs}>{_markup(list(children))}{end}")


def table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], numeric: Collection[str] = ()
) -> Html:
    """The columns whose headings are in `numeric` align to the right."""
    styles = ["number" if heading in numeric else None for heading in headings]

    def row(kind: str, cells: Sequence[object]) -> Html:
        pairs = zip(cells, styles, strict=True)
        return tag("tr", [tag(kind, cell, class_=style) for cell, style in pairs])

    body = tag("tbody", [row("td", cells) for cells in rows])
    return tag("div", tag("table", tag("thead", row("th", headings)), body), class_="card")


def figures(pairs: Iterable[tuple[object, str]]) -> Html:
    """A row of large numbers, each with its caption."""
    cards = [tag("div", tag("b", figure), caption, class_="card") for figure, caption in pairs]
    return tag("div", cards, class_="figures")


def page(
    title: str, *children: object, style: str = "", script: str = "", data: object = None
) -> str:
    """Return a document that fetches nothing, and can run no script but `script`.

    `style` and `script` are trusted. The script finds `data` as JSON, in the element "data".
    """
    policy, scripts = "default-src 'none'; style-src 'unsafe-inline'", ""
    if script:
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        policy += f"; script-src 'sha256-{digest}'"
        text = json.dumps(_printable(data), separators=(",", ":")).replace("<", "\\u003c")
        scripts = (
            f'<script type="application/json" id="data">{text}</script><script>{script}</script>'
        )
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f'<meta name="ortcore-format-version" content="{FORMAT_VERSION}">'
        f"{tag('title', title).markup}<style>{_STYLE}{style}</style></head>\n"
        f"{tag('body', tag('h1', title), *children, Html(scripts)).markup}</html>\n"
    )


def _printable(data: object) -> object:
    if isinstance(data, dict):
        return {key: _printable(each) for key, each in data.items()}
    if isinstance(data, list | tuple):
        return list(map(_printable, data))
    return printable_lines(data) if isinstance(data, str) else data


def _markup(child: object) -> str:
    if isinstance(child, Html):
        return child.markup
    if isinstance(child, list):
        return "".join(map(_markup, child))
    return "" if child is None else _escaped(child)


def _escaped(thing: object) -> str:
    return escape(printable_lines(thing))
