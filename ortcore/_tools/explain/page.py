"""An explanation as one HTML page."""

from __future__ import annotations

from ortcore._explanation.explanation import Explanation, copied_bytes, tables
from ortcore._explanation.tables import NUMERIC, Table
from ortcore._reports import html
from ortcore._reports.html import Html, tag
from ortcore._reports.text import format_bytes
from ortcore._tools.explain import drawing

_LEGEND = "A run goes from top to bottom. Red arrows are copies; grey ones pass data in place."


def as_html(explanation: Explanation, title: str) -> str:
    figures: list[tuple[object, str]] = [
        (len(explanation.nodes), "nodes"),
        (len(explanation.partitions), "partitions"),
        (format_bytes(sum(weight.nbytes for weight in explanation.weights)), "of weights"),
        (len(explanation.copies), "copies"),
    ]
    if nbytes := copied_bytes(explanation):
        figures.append((format_bytes(nbytes), "copied in each run"))
    pairs = zip(tables(explanation), tables(explanation, complete=True), strict=True)
    return html.page(
        title,
        tag("p", f"Providers, in order: {', '.join(explanation.providers)}", class_="dim"),
        html.figures(figures),
        tag("h2", "The plan"),
        tag("p", _LEGEND, class_="dim"),
        drawing.draw(explanation),
        [_section(brief, complete) for brief, complete in pairs],
        style=drawing.STYLE,
    )


def _section(brief: Table, complete: Table) -> Html:
    parts = [tag("h2", brief.title), html.table(brief.headings, brief.rows, NUMERIC)]
    if len(complete.rows) > len(brief.rows):
        everything = html.table(complete.headings, complete.rows, NUMERIC)
        parts.append(tag("details", tag("summary", f"All {len(complete.rows)}"), everything))
    return tag("section", parts)
