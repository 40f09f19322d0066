"""An explanation as one HTML page. `page.js` adds searching, details and the tables of steps."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from ortcore._explanation.explanation import Explanation, copied_bytes, tables
from ortcore._explanation.tables import NUMERIC, Table
from ortcore._reports import html
from ortcore._reports.html import Html, tag
from ortcore._reports.text import format_bytes, format_seconds, short_name
from ortcore._tools.explain import diagram
from ortcore._tools.explain.boxes import Box, make_boxes

_KEYS = (
    ("/", "Search"),
    ("Enter", "Go to the next match, or with Shift the previous one"),
    ("↓ ↑", "Go to the next or previous step of the run"),
    ("+ -", "Zoom"),
    ("Esc", "Clear the selection or the search"),
)


def as_html(explanation: Explanation, title: str, conditions: str = "") -> str:
    """`conditions` says how the times were taken."""
    boxes = make_boxes(explanation)
    pairs = list(zip(tables(explanation), tables(explanation, complete=True), strict=True))
    headings = ["By operator", "By step", *(brief.title for brief, _ in pairs)]
    return html.page(
        title,
        tag("p", f"on {', then '.join(map(short_name, explanation.providers))}", class_="dim"),
        tag("nav", [tag("a", each, href=f"#{_anchor(each)}") for each in headings]),
        html.figures(_figures(explanation)),
        tag("p", conditions, id="conditions", class_="dim") if conditions else None,
        _viewer(boxes),
        tag("section", _heading("By operator"), tag("div", id="operators")),
        tag("section", _heading("By step"), tag("div", id="steps")),
        [_section(brief, complete) for brief, complete in pairs],
        style=Path(__file__).with_suffix(".css").read_text("utf-8"),
        script=Path(__file__).with_suffix(".js").read_text("utf-8"),
        data=list(map(dataclasses.asdict, boxes)),
    )


def _figures(explanation: Explanation) -> list[tuple[object, str]]:
    steps = explanation.steps
    in_numpy = sum(step.kind == "numpy" for step in steps)
    lowered = len({node for step in steps for node in step.lowered_from})
    seconds = sum(step.seconds or 0 for step in steps)
    nodes = {*(node.name for node in explanation.nodes), *(n for step in steps for n in step.nodes)}
    nbytes = copied_bytes(explanation)
    weights = sum(weight.nbytes for weight in explanation.weights)
    copied = f", of {format_bytes(nbytes)}" if nbytes else ""

    def count(number: int, singular: str, plural: str) -> tuple[str, str]:
        return f"{number:,}" if number else "", singular if number == 1 else plural

    figures = [
        count(len(nodes), "node", "nodes"),
        count(len(steps), "step", "steps"),
        (format_seconds(seconds) if seconds else "", "in a run's steps"),
        count(in_numpy, "NumPy step", "NumPy steps"),
        count(lowered, "node lowered", "nodes lowered"),
        count(len(explanation.partitions), "partition", "partitions"),
        (format_bytes(weights), "of weights"),
        count(len(explanation.copies), f"copy{copied}", f"copies{copied}"),
    ]
    return [(figure, caption) for figure, caption in figures if figure]


def _viewer(boxes: Sequence[Box]) -> Html:
    hint = "Search operators, nodes, values"
    toolbar = tag(
        "div",
        tag("input", id="search", type="search", placeholder=hint, aria_label=hint),
        tag("output", id="found", class_="dim"),
        tag("button", "\N{MINUS SIGN}", id="smaller", aria_label="Zoom out"),
        tag("button", "+", id="larger", aria_label="Zoom in"),
        tag("button", "Fit", id="fit", aria_label="Fit the graph to the width"),
        class_="toolbar",
    )
    label = "The steps of a run. The arrow keys go through them."
    graph = tag("div", diagram.draw(boxes), id="graph", tabindex=0, role="group", aria_label=label)
    details = tag("div", id="details", aria_live="polite")
    panel = tag("aside", details, tag("div", id="summary"), _legend(boxes))
    overview = tag("canvas", id="overview", aria_hidden="true")
    return tag("section", toolbar, tag("div", overview, graph, panel, class_="viewer card"))


def _legend(boxes: Sequence[Box]) -> Html:
    kinds = {box.kind for box in boxes}
    entries = [("", f"--hue:{hue}", f"Runs on {name}") for name, hue in diagram.hues(boxes).items()]
    if kinds & {"view", "host"}:
        entries.append(("view", "", "A view, or shape arithmetic on the host"))
    if "copy" in kinds:
        entries.append(("copy", "", "A copy between memories"))
    is_profiled = any(box.seconds for box in boxes)
    if is_profiled:
        entries.append(("hot", "", "The warmer, the more time"))
    return tag(
        "div",
        tag("p", "A run goes from top to bottom. Select a step to see its nodes and values."),
        [
            tag("div", tag("i", class_=f"swatch {kind}", style=style), text)
            for kind, style, text in entries
        ],
        None
        if is_profiled
        else tag("p", "Add ", tag("code", "--profile"), " for times and exact shapes."),
        tag("dl", [[tag("dt", tag("kbd", key)), tag("dd", text)] for key, text in _KEYS]),
        id="legend",
        class_="dim",
    )


def _anchor(heading: str) -> str:
    return heading.lower().replace(" ", "-")


def _heading(text: str) -> Html:
    return tag("h2", text, id=_anchor(text))


def _section(brief: Table, complete: Table) -> Html:
    parts = [_heading(brief.title), html.table(brief.headings, brief.rows, NUMERIC)]
    if len(complete.rows) > len(brief.rows):
        everything = html.table(complete.headings, complete.rows, NUMERIC)
        parts.append(tag("details", tag("summary", f"All {len(complete.rows)}"), everything))
    return tag("section", parts, class_="listing")
