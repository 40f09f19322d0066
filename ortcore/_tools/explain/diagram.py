"""The boxes as SVG. A control-flow step is a frame around the graphs of its bodies."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ortcore._reports.html import Html, tag
from ortcore._reports.text import format_seconds, printable
from ortcore._tools.explain.boxes import Box
from ortcore._tools.explain.layout import ROW_GAP, Layout, lay_out

_HUES = ("#3b7ddd", "#1f9d6b", "#9561e2", "#1899b5", "#b5569b", "#7c8798")
_WIDTH, _NARROW_WIDTH, _LINE, _PADDING, _MARGIN = 252, 204, 16, 10, 20
_CHARACTER = 6.7  # The width of one in the boxes' monospace font.
_MINOR = ("view", "host", "input", "output")


class _Figure(NamedTuple):
    width: int
    height: int
    content: Html


def hues(boxes: Sequence[Box]) -> dict[str, str]:
    """Return the colour of each device."""
    devices = dict.fromkeys(box.device for box in boxes if box.device)
    return {device: _HUES[index % len(_HUES)] for index, device in enumerate(devices)}


def draw(boxes: Sequence[Box]) -> Html:
    graph = _Painter(boxes).graph(None, None)
    width, height = graph.width + 2 * _MARGIN, graph.height + 2 * _MARGIN
    view = f"{-_MARGIN} {-_MARGIN} {width} {height}"
    return tag("svg", graph.content, width=width, height=height, viewBox=view, aria_hidden="true")


class _Painter:
    def __init__(self, boxes: Sequence[Box]) -> None:
        self._boxes, self._hues = boxes, hues(boxes)
        self._slowest = max((box.seconds or 0 for box in boxes), default=0)
        self._bodies: dict[int | None, dict[str | None, list[int]]] = {None: {None: []}}
        for index, box in enumerate(boxes):
            self._bodies.setdefault(box.parent, {}).setdefault(box.body, []).append(index)
        self._entered = {_scope(box) for box in boxes if box.calls}
        # What a body captures is drawn as read by the frame around it.
        self._sources: list[dict[int, None]] = [{} for _ in boxes]
        for index, box in enumerate(boxes):
            for source in [link.box for link in box.inputs if link.box is not None]:
                reader: int | None = index
                while reader is not None and _scope(boxes[reader]) != _scope(boxes[source]):
                    reader = boxes[reader].parent
                if reader is not None and reader != source:
                    self._sources[reader][source] = None

    def graph(self, parent: int | None, body: str | None) -> _Figure:
        # An input that only a body reads was made after that body's frame.
        members = sorted(self._bodies[parent][body], key=lambda i: self._boxes[i].kind != "input")
        positions = {index: position for position, index in enumerate(members)}
        sources = [[positions[each] for each in self._sources[index]] for index in members]
        figures = [self._box(index) for index in members]
        layout = lay_out([(each.width, each.height) for each in figures], sources)
        edges = [
            tag(
                "path",
                d=path,
                class_=f"edge from{members[source]}" + "".join(f" to{members[i]}" for i in readers),
            )
            for source, figure in enumerate(figures)
            for path, readers in _routes(layout, source, figure.height)
        ]
        placed = [
            _moved(figure.content, centre - figure.width // 2, layout.tops[row])
            for figure, centre, row in zip(figures, layout.centres, layout.rows, strict=True)
        ]
        return _Figure(layout.width, layout.height, tag("g", edges, placed))

    def _box(self, index: int) -> _Figure:
        card = self._card(index)
        if index not in self._bodies:
            return card
        top, left, bottom, parts = card.height + 2 * _MARGIN, _MARGIN, 0, []
        for name in self._bodies[index]:
            body = self.graph(index, name)
            width = max(body.width, _NARROW_WIDTH) + 2 * _MARGIN
            parts += [
                tag(
                    "rect", x=left, y=top - 28, width=width, height=body.height + 44, class_="body"
                ),
                tag("text", _clipped(name or "", 24), x=left + _PADDING, y=top - 11, class_="note"),
                _moved(body.content, left + (width - body.width) // 2, top),
            ]
            left, bottom = left + width + _MARGIN, max(bottom, top + body.height + 16 + _MARGIN)
        left = max(left, card.width + 2 * _MARGIN)
        frame = tag("rect", y=_LINE, width=left, height=bottom - _LINE, class_="frame")
        header = _moved(card.content, (left - card.width) // 2, 0)
        return _Figure(left, bottom, tag("g", frame, parts, header))

    def _card(self, index: int) -> _Figure:
        box = self._boxes[index]
        width = _NARROW_WIDTH if box.kind in _MINOR else _WIDTH
        room = int((width - 2 * _PADDING) / _CHARACTER)
        time = "" if box.seconds is None else format_seconds(box.seconds)
        marks = ["NumPy"] * (box.kind == "numpy") + ["lowered"] * box.lowered
        label = "".join(f" {mark}" for mark in marks)
        title = _clipped(box.title, room - len(label) - len(time) - 2)
        lines = [(_clipped(box.begins, room), "partition")] if box.begins else []
        if box.operators:
            lines += [(line, "fused") for line in _operator_lines(box, room)]
        if box.kind not in ("view", "host") and box.name not in (box.title, box.operators):
            lines.append((_clipped_start(box.name, room), "note"))
        lines.append((_short_type(box.type, room), "type"))
        height = _LINE * (len(lines) + 1) + _PADDING
        heat = math.sqrt(box.seconds / self._slowest) if box.seconds else 0
        content = tag(
            "g",
            tag("rect", width=width, height=height),
            tag("text", title, tag("tspan", label), x=_PADDING, y=_LINE + 1, class_="title"),
            tag("text", time, x=width - _PADDING, y=_LINE + 1, class_="time") if time else None,
            [
                tag("text", text, x=_PADDING, y=_LINE * line + 1, class_=style)
                for line, (text, style) in enumerate(lines, 2)
            ],
            id=f"box{index}",
            class_=f"box {box.kind}{' idle' if self._is_idle(box) else ''}",
            style=f"--hue:{self._hues.get(box.device, 'var(--dim)')};--heat:{heat:.0%}",
        )
        return _Figure(width, height, content)

    def _is_idle(self, box: Box) -> bool:
        """Whether it is in a body that the profiled runs never entered."""
        return bool(self._entered) and box.parent is not None and _scope(box) not in self._entered


def _scope(box: Box) -> tuple[int | None, str | None]:
    return box.parent, box.body


def _routes(layout: Layout, source: int, height: int) -> Iterator[tuple[str, Sequence[int]]]:
    """Yield the lines from a box, each with the readers that it leads to.

    They go straight down through rows, and curve only in the gaps between them.
    """
    rows, tops, trunk = layout.rows, layout.tops, layout.trunks.get(source)
    start, below = layout.centres[source], rows[source] + 1
    leave, arrow = f"M{start} {tops[rows[source]] + height}", "m-4 -6l4 6l4 -6"

    def cross(before: int, after: int, row: int) -> str:
        y = tops[row]
        return f"V{y - ROW_GAP}C{before} {y - 6} {after} {y - ROW_GAP + 2} {after} {y}"

    if far := [reader for reader in layout.readers[source] if rows[reader] > below]:
        end = max(tops[rows[reader]] for reader in far) - ROW_GAP
        yield leave + ("l14 10" if trunk is None else f"{cross(start, trunk, below)}V{end}"), far
    for reader in layout.readers[source]:
        x, row = layout.centres[reader], rows[reader]
        if row == below:
            yield leave + cross(start, x, row) + arrow, [reader]
        elif trunk is None:  # There is no room for the line, so only its ends are drawn.
            yield f"M{x - 14} {tops[row] - 14}l14 14", [reader]
        else:
            yield f"M{trunk} {tops[row] - ROW_GAP}{cross(trunk, x, row)}{arrow}", [reader]


def _moved(content: Html, x: int, y: int) -> Html:
    return tag("g", content, transform=f"translate({x} {y})")


def _operator_lines(box: Box, room: int) -> list[str]:
    """Return at most two lines. If that is too few, they start with the number of nodes."""
    # A count stays with its operator, and a plus with the one before it.
    text = re.sub(r"(?<!\+) ", "\N{NO-BREAK SPACE}", printable(box.operators))
    if len(textwrap.wrap(text, room)) > 2:
        text = f"{len(box.nodes)} nodes: {text}"
    lines = textwrap.wrap(text, room, max_lines=2, placeholder=" …")
    return [line.replace("\N{NO-BREAK SPACE}", " ") for line in lines]


def _short_type(text: str, room: int) -> str:
    """Shorten the names of open sizes first, so that the rank and the fixed sizes stay."""
    short = text = printable(text).replace(", ", ",")
    for kept in range(room, 0, -1):
        if len(short) <= room:
            break
        short = re.sub(rf"(?<=[\[,])([^\d,][^,\]]{{{kept - 1}}})[^,\]]{{2,}}", r"\1…", text)
    return _clipped(short, room)


def _clipped(text: str, room: int) -> str:
    text = printable(text)
    return text if len(text) <= room else f"{text[: max(room - 1, 3)]}…"


def _clipped_start(text: str, room: int) -> str:
    """The end of a node's name tells it from its neighbours."""
    text = printable(text)
    return text if len(text) <= room else f"…{text[1 - room :]}"
