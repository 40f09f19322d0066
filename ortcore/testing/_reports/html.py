"""The HTML report: one self-contained page with no script. ElementTree escapes all text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from ortcore._reports.text import printable_lines
from ortcore.testing._reports.data import VERSION
from ortcore.testing._results import Report, Status

_STYLE = """
:root { color-scheme: light dark; --good: #1a8038; --bad: #d1332e; --dim: #808890; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h1 { margin-bottom: 0; overflow-wrap: anywhere; } h2 { margin-top: 2rem; font-size: 1.2rem; }
h3 { font-size: 1rem; margin: 1.2rem 0 .3rem; overflow-wrap: anywhere; }
table { border-collapse: collapse; margin: .5rem 0; } summary { cursor: pointer; }
th, td { text-align: left; padding: .2rem 1.4rem .2rem 0; vertical-align: top; }
td { border-top: 1px solid #8884; overflow-wrap: anywhere; } td:first-child { min-width: 7rem; }
pre { background: #8881; padding: .7rem; margin: .3rem 0; white-space: pre-wrap; }
pre, code { overflow-wrap: anywhere; font-size: 13px; } code { user-select: all; }
.verdict { font-size: 1.2rem; font-weight: 600; }
.chips { display: flex; flex-wrap: wrap; gap: 4px; }
.chips span { border: 1px solid; border-radius: 4px; padding: 0 .4rem; font-size: 13px; }
.passing, .in_parts { color: var(--good); } .failing { color: var(--bad); }
.declined { color: var(--dim); } .in_parts span { border-style: dashed; }
"""
_KINDS = {
    "failing": "Fail",
    "passing": "Pass",
    "in_parts": "Pass, as the simpler operators that define them",
    "declined": "Declined",
}


def to_html(report: Report) -> str:
    provider = report.description.provider
    root = Element("html", lang="en")
    head = SubElement(root, "head")
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    SubElement(head, "meta", name="version", content=str(VERSION))
    _add(head, "title", f"ortcore check: {provider}")
    SubElement(head, "style").text = _STYLE

    body = SubElement(root, "body")
    _add(body, "h1", provider)
    _add(_add(body, "p", f"On {report.description.device}: "), "code", report.job.command())
    _add(body, "p", report.verdict(), f"verdict {'passing' if report.passed else 'failing'}")
    for problem in report.problems():
        _add(body, "p", problem, "failing")
    groups = report.by_group()
    rows = [[name, *(counts[status] or "" for status in Status)] for name, counts in groups.items()]
    _table(body, ["Group", *(status.capitalize() for status in Status)], rows)

    if failures := report.having(Status.FAILED):
        _add(body, "h2", "Failures")
    for result in failures:
        _add(body, "h3", result.name, "failing")
        _add(body, "pre", result.message)
        _add(body, "code", report.job.command(result.name))
    for title, status in (("Expected failures", Status.EXPECTED), ("Skipped", Status.SKIPPED)):
        if reasons := report.by_reason(status):
            _add(body, "h2", title)
            _table(body, ["Cases", "Reason"], reasons)
    _operators(body, report)

    _add(body, "h2", "All cases")
    for group, counts in groups.items():
        details = SubElement(body, "details")
        _add(details, "summary", f"{group} ({counts.total()})")
        results = [result for result in report.results if result.group == group]
        cases = [(r.name, r.status, r.message.partition("\n")[0]) for r in results]
        _table(details, ["Case", "Result", "Why"], cases)
    return f"<!doctype html>\n{tostring(root, 'unicode', method='html')}\n"


def _operators(body: Element, report: Report) -> None:
    coverage, counts = report.coverage(), report.by_operator()
    if counts:
        _add(body, "h2", "Operators")
    for kind, label in _KINDS.items():
        if names := coverage[kind]:
            _add(body, "h3", f"{label} ({len(names)})")
            chips = _add(body, "div", "", f"chips {kind}")
            for name in names:
                tally = ", ".join(f"{count} {status}" for status, count in counts[name].items())
                _add(chips, "span", name).set("title", tally)


def _table(parent: Element, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = SubElement(parent, "table")
    for tag, cells in [("th", headings), *(("td", row) for row in rows)]:
        line = SubElement(table, "tr")
        for cell in cells:
            _add(line, tag, cell)


def _add(parent: Element, tag: str, text: object, classes: str = "") -> Element:
    element = SubElement(parent, tag, {"class": classes} if classes else {})
    element.text = printable_lines(text)
    return element
