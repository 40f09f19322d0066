"""The partitions as SVG: a lane for each device, a row for each step, and an arrow for data."""

from __future__ import annotations

from dataclasses import dataclass

from ortcore._explanation.explanation import Explanation
from ortcore._explanation.records import ExplainedCopy, ExplainedPartition
from ortcore._explanation.tables import copy_type, device_label, location, operator_counts
from ortcore._reports.html import Html, tag
from ortcore._reports.text import counted, format_bytes, printable

STYLE = """
.drawing { max-height: 46rem; overflow: auto }
.drawing svg { display: block; margin: auto; max-width: 100%; min-width: 36rem; font-size: 12px }
.drawing text { fill: var(--ink) } .drawing .note { fill: var(--dim) }
.drawing .name { font-size: 13px; font-weight: 600 }
.lane { fill: var(--hue); opacity: .06 }
.box { fill: color-mix(in srgb, var(--hue) 16%, var(--card)); stroke: var(--hue) }
.flow, .copy { fill: none; stroke: var(--dim); opacity: .55; marker-end: url(#flow) }
.copy { stroke: var(--bad); stroke-width: 1.8; opacity: 1; marker-end: url(#copy) }
#flow { fill: var(--dim) } #copy { fill: var(--bad) }
.drawing .cost { fill: var(--bad); font-weight: 600; stroke: var(--card); stroke-width: 3;
  paint-order: stroke }
"""

_HUES = ("#7c8798", "#3b7ddd", "#1f9d6b", "#9561e2", "#c98a12", "#1899b5")
_LANE_WIDTH, _BOX_WIDTH = 300, 240
_ROW_HEIGHT, _BOX_HEIGHT, _HEADER_HEIGHT = 92, 48, 44
_MAX_CHARACTERS = 34
_CALLER = "caller"


@dataclass(frozen=True, slots=True)
class _Box:
    lane: int
    row: int
    name: str
    note: str

    @property
    def centre(self) -> int:
        return self.lane * _LANE_WIDTH + _LANE_WIDTH // 2

    @property
    def top(self) -> int:
        return _HEADER_HEIGHT + self.row * _ROW_HEIGHT


def draw(explanation: Explanation) -> Html:
    partitions = explanation.partitions
    labels = [device_label(each.provider, each.device_id) for each in partitions]
    lanes = list(dict.fromkeys([_CALLER, *labels]))
    boxes = [
        _Box(0, 0, "Inputs", ", ".join(explanation.inputs)),
        *(_box(each, lanes.index(labels[each.index])) for each in partitions),
        _Box(0, len(partitions) + 1, "Outputs", ", ".join(explanation.outputs)),
    ]
    edges = _edges(explanation)
    arriving: dict[int, list[ExplainedCopy]] = {}
    for (_, target), copies in edges.items():
        arriving.setdefault(target, []).extend(copies)
    from_right = {end for start, end in edges if boxes[start].lane > boxes[end].lane}
    width, height = len(lanes) * _LANE_WIDTH, boxes[-1].top + _BOX_HEIGHT + 20
    svg = tag(
        "svg",
        tag("defs", _arrowhead("flow"), _arrowhead("copy")),
        [_lane(index, label, height) for index, label in enumerate(lanes)],
        [
            _arrow(boxes[source], boxes[target], copies)
            for (source, target), copies in edges.items()
        ],
        [_shape(box, arriving.get(box.row, []), box.row in from_right) for box in boxes],
        width=width,
        viewBox=f"0 0 {width} {height}",
        role="img",
        aria_label="The partitions in the order of a run, with the data that passes between them",
    )
    return tag("div", svg, class_="card drawing")


def _box(partition: ExplainedPartition, lane: int) -> _Box:
    name = f"{partition.index}: {counted(sum(partition.operators.values()), 'node')}"
    if inside := location(partition):
        name += f", in {inside}"
    return _Box(lane, partition.index + 1, name, operator_counts(partition.operators, 20))


def _edges(explanation: Explanation) -> dict[tuple[int, int], list[ExplainedCopy]]:
    """Return the copies on each edge, by the rows of its two ends."""
    partitions = explanation.partitions
    last = len(partitions) + 1
    writers = dict.fromkeys(explanation.inputs, 0)
    writers.update({name: each.index + 1 for each in partitions for name in each.outputs})

    def edge(name: str, reader: int | None) -> tuple[int, int]:
        # What no partition writes is a weight, or else an input of the reader's body.
        parent = None if reader is None else partitions[reader].parent
        source = writers.get(name, 0 if parent is None else parent + 1)
        return source, last if reader is None else reader + 1

    edges: dict[tuple[int, int], list[ExplainedCopy]] = {
        edge(name, each.index): [] for each in partitions for name in each.inputs
    }
    edges.update({edge(name, None): [] for name in explanation.outputs})
    for copy in explanation.copies:
        edges.setdefault(edge(copy.value, copy.partition), []).append(copy)
    return edges


def _arrowhead(name: str) -> Html:
    size = {"markerWidth": 8, "markerHeight": 8, "markerUnits": "userSpaceOnUse"}
    head = tag("path", d="M0 0L8 4L0 8z")
    return tag("marker", head, id=name, refX=7, refY=4, orient="auto", **size)


def _lane(index: int, label: str, height: int) -> Html:
    left = index * _LANE_WIDTH
    return tag(
        "g",
        tag("rect", x=left + 4, width=_LANE_WIDTH - 8, height=height, class_="lane"),
        tag("text", _clipped(label), x=left + 16, y=26, class_="name"),
        style=_hue(index),
    )


def _arrow(source: _Box, target: _Box, copies: list[ExplainedCopy]) -> Html:
    x1, y1, x2, y2 = source.centre, source.top + _BOX_HEIGHT, target.centre, target.top
    if target.row == source.row + 1 or (source.lane != target.lane and target.row > source.row):
        path = f"M{x1} {y1}C{x1} {y1 + 30} {x2} {y2 - 34} {x2} {y2}"
    elif source.lane > target.lane:  # From a body, back up to its loop.
        y1, x2, y2 = source.top, x2 + _BOX_WIDTH // 2, y2 + _BOX_HEIGHT // 2
        x1 -= _BOX_WIDTH // 4
        path = f"M{x1} {y1}Q{x1} {y2} {x2} {y2}"
    else:  # Round the side, to stay clear of the boxes between.
        x1, x2 = x1 - _BOX_WIDTH // 2, x2 - _BOX_WIDTH // 2
        y1, y2 = y1 - 12, y2 + 12
        path = f"M{x1} {y1}C{x1 - 32} {y1} {x2 - 32} {y2} {x2} {y2}"
    hint = "\n".join(f"{copy.value}: {copy_type(copy)}" for copy in copies) or "no copy"
    return tag("path", tag("title", hint), d=path, class_="copy" if copies else "flow")


def _shape(box: _Box, copies: list[ExplainedCopy], cost_on_left: bool) -> Html:
    left, top = box.centre - _BOX_WIDTH // 2, box.top
    cost = counted(len(copies), "copy", "copies")
    if all(copy.nbytes is not None for copy in copies):
        cost += f", {format_bytes(sum(copy.nbytes or 0 for copy in copies))}"
    x, anchor = (box.centre - 14, "end") if cost_on_left else (box.centre + 14, "start")
    return tag(
        "g",
        tag("title", box.note),
        tag("rect", x=left, y=top, width=_BOX_WIDTH, height=_BOX_HEIGHT, rx=7, class_="box"),
        tag("text", _clipped(box.name), x=left + 12, y=top + 20, class_="name"),
        tag("text", _clipped(box.note), x=left + 12, y=top + 37, class_="note"),
        tag("text", cost, x=x, y=top - 6, text_anchor=anchor, class_="cost") if copies else None,
        style=_hue(box.lane),
    )


def _hue(lane: int) -> str:
    return f"--hue: {_HUES[lane % len(_HUES)]}"


def _clipped(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _MAX_CHARACTERS else f"{text[: _MAX_CHARACTERS - 3]}..."
