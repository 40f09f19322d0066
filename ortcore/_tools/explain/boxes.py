"""What the page draws: a box for each step, copy, input and output, and what each one reads."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from ortcore._execution.results import describe_shape
from ortcore._explanation.explanation import Explanation
from ortcore._explanation.records import ExplainedCopy, ExplainedStep, ExplainedValue
from ortcore._explanation.tables import copy_type, device_label
from ortcore._reports.text import format_bytes, short_name

_KINDS = {
    "kernel": "A kernel",
    "numpy": "NumPy code, which holds the GIL",
    "view": "A view, which moves no data",
    "host": "Shape arithmetic on the host",
    "control": "Control flow. Its time leaves out that of its bodies.",
    "program": "A program whose provider does not describe its steps",
}
# A box may not have room for all that its step absorbed, so these come last.
_SHAPE_OPERATORS = {"Concat", "Gather", "Reshape", "Shape", "Squeeze", "Transpose", "Unsqueeze"}


@dataclass(slots=True)
class Link:
    name: str
    type: str
    box: int | None = None
    """The box that writes it."""


@dataclass(slots=True)
class Box:
    """The page's script is given these as JSON."""

    kind: str
    """A step's kind, or "input", "output" or "copy"."""
    title: str
    name: str
    type: str
    """That of its first result."""
    parent: int | None = None
    body: str | None = None
    device: str = ""
    step: int | None = None
    operators: str = ""
    """Those of its nodes, if there are several or its title does not name them."""
    begins: str = ""
    """The partition that it is the first step of, if there are several."""
    lowered: bool = False
    calls: float | None = None
    seconds: float | None = None
    facts: list[tuple[str, str]] = field(default_factory=list)
    nodes: list[Link] = field(default_factory=list)
    inputs: list[Link] = field(default_factory=list)
    outputs: list[Link] = field(default_factory=list)
    weights: list[Link] = field(default_factory=list)


def make_boxes(explanation: Explanation) -> list[Box]:
    """Return the boxes in the order of a run, so that each comes after those that it reads."""
    maker = _Maker(explanation)
    for step in explanation.steps:
        maker.add_step(step)
    for name in explanation.outputs:
        maker.add_output(name)
    return maker.boxes


class _Maker:
    def __init__(self, explanation: Explanation) -> None:
        self.boxes: list[Box] = []
        self._explanation = explanation
        self._inputs = set(explanation.inputs)
        self._begun: set[int] = set()
        self._of_step: dict[int | None, int] = {}
        self._outer: dict[str, Link] = {}  # The values of the model's own graph, by name.
        self._copies = {(copy.value, copy.partition): copy for copy in explanation.copies}
        self._copied: dict[tuple[object, ...], Link] = {}
        self._declined = {node.name: node.declined for node in explanation.nodes}

    def add_step(self, step: ExplainedStep) -> None:
        partition = self._explanation.partitions[step.partition]
        box = Box(
            kind=step.kind,
            title=step.name.removesuffix(" (NumPy)").rpartition(".")[2],
            name=_main_node(step),
            type=_type(step.outputs[0]) if step.outputs else "",
            parent=self._of_step.get(step.parent),
            body=step.body,
            device=device_label(partition.provider, partition.device_id),
            step=step.index,
            lowered=bool(step.lowered_from),
            calls=step.calls,
            seconds=step.seconds,
            nodes=list(map(Link, step.nodes, step.operators)),
            outputs=[Link(each.name, _type(each)) for each in step.outputs],
            weights=[Link(each.name, _type(each)) for each in step.weights],
        )
        operators = [operator.rpartition(".")[2] for operator in step.operators]
        counts = Counter(sorted(operators, key=_SHAPE_OPERATORS.__contains__))
        if counts != {box.title: 1}:
            box.operators = " + ".join(op if n == 1 else f"{n} {op}" for op, n in counts.items())
        if step.partition not in self._begun and len(self._explanation.partitions) > 1:
            self._begun.add(step.partition)
            box.begins = f"Partition {step.partition}, {box.device}"
        declined = (self._declined.get(name, {}).items() for name in step.nodes)
        box.facts = [
            ("Is", _KINDS.get(step.kind, step.kind)),
            ("Runs on", f"{box.device}, in partition {step.partition}"),
            *(("Lowered from", node) for node in step.lowered_from),
            *dict.fromkeys(
                (f"{short_name(name)} declined", why) for each in declined for name, why in each
            ),
        ]
        box.inputs = [self._copy(self._read(each), step.partition, box) for each in step.inputs]
        index = self._of_step[step.index] = self._add(box)
        if step.parent is None:
            self._outer |= {each.name: Link(each.name, each.type, index) for each in box.outputs}

    def add_output(self, name: str) -> None:
        source = self._outer.get(name) or self._read(ExplainedValue(name, "", None, None))
        box = Box("output", "Output", name, source.type)
        box.inputs = [self._copy(source, None, box)]
        self._add(box)

    def _read(self, value: ExplainedValue) -> Link:
        link = Link(value.name, _type(value), self._of_step.get(value.step))
        if value.step is None and value.name in self._inputs:
            if value.name not in self._outer:
                link.box = self._add(Box("input", "Input", link.name, link.type))
                self._outer[value.name] = link
            return self._outer[value.name]
        return link

    def _copy(self, source: Link, partition: int | None, reader: Box) -> Link:
        """Return the copy of `source` that the reader's device has, or else `source`."""
        key = source.name, reader.device, reader.parent, reader.body
        if (copy := self._copies.pop((source.name, partition), None)) is not None:
            box = _copy_box(copy, source)
            box.parent, box.body = reader.parent, reader.body
            self._copied[key] = Link(source.name, source.type, self._add(box))
        return self._copied.get(key, source)

    def _add(self, box: Box) -> int:
        self.boxes.append(box)
        return len(self.boxes) - 1


def _main_node(step: ExplainedStep) -> str:
    """Return the name of the node that does most of the work, as far as operators tell."""
    for name, operator in zip(step.nodes, step.operators, strict=True):
        if any(part in operator for part in ("Conv", "Gemm", "MatMul")):
            return name
    return step.nodes[-1] if step.nodes else ""


def _copy_box(copy: ExplainedCopy, source: Link) -> Box:
    title = "Copy" if copy.nbytes is None else f"Copy of {format_bytes(copy.nbytes)}"
    route = f"{short_name(copy.source)} → {short_name(copy.target)}"
    facts = [("Cause", f"{copy.cause}: {copy.reason}"), ("When", copy.when)]
    box = Box("copy", title, copy.value, copy_type(copy), operators=route, facts=facts)
    box.inputs = [source]
    return box


def _type(value: ExplainedValue) -> str:
    return value.type + ("" if value.shape is None else describe_shape(value.shape))
