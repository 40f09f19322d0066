"""`Explanation`, which `InferenceSession.explain` returns, and its form as text."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields

from ortcore._explanation.records import (
    ALWAYS,
    ExplainedCopy,
    ExplainedNode,
    ExplainedPartition,
    ExplainedStep,
    ExplainedValue,
    ExplainedWeight,
)
from ortcore._explanation.tables import (
    NUMERIC,
    Table,
    copy_table,
    node_table,
    partition_table,
    weight_table,
    without_empty_columns,
)
from ortcore._reports.text import counted, format_bytes, printable
from ortcore_providers._for_core import publish

# Past this many nodes or weights, those that differ only by name share a row.
_MAX_LISTED = 40


@dataclass(frozen=True, slots=True, repr=False)
class Explanation:
    """How a session runs its model, from `InferenceSession.explain`. Print it to see tables.

    Everything is listed in execution order, with each body after its control-flow node.
    """

    providers: tuple[str, ...]
    """The session's providers, in the order that they were offered nodes."""
    inputs: tuple[str, ...]
    """The names of the model's inputs."""
    outputs: tuple[str, ...]
    """The names of the model's outputs."""
    nodes: tuple[ExplainedNode, ...]
    """Each node, with its provider and the reasons of those that declined it."""
    partitions: tuple[ExplainedPartition, ...]
    """Each group of nodes that runs as one program."""
    weights: tuple[ExplainedWeight, ...]
    """Each block of weights, and where it is stored."""
    copies: tuple[ExplainedCopy, ...]
    """Each copy that a plain `run` makes."""
    steps: tuple[ExplainedStep, ...] = ()
    """Each step after fusion, with its time if the session has profiled a run."""

    def __setstate__(self, state: Sequence[object]) -> None:
        # A pickle from the first release has no steps.
        for each, value in zip(fields(self), [*state, ()], strict=False):
            object.__setattr__(self, each.name, value)

    def __repr__(self) -> str:
        return as_text(self)


publish("ortcore", [Explanation, ExplainedCopy, ExplainedNode, ExplainedPartition, ExplainedWeight])
publish("ortcore", [ExplainedStep, ExplainedValue])


def tables(explanation: Explanation, *, complete: bool = False) -> list[Table]:
    """Return the tables that have rows. With `complete`, no nodes or weights share a row."""
    found = [
        partition_table(explanation.partitions),
        node_table(explanation.nodes, complete or len(explanation.nodes) <= _MAX_LISTED),
        weight_table(explanation.weights, complete or len(explanation.weights) <= _MAX_LISTED),
        copy_table(explanation.copies),
    ]
    return [without_empty_columns(table) for table in found if table.rows]


def summary(explanation: Explanation) -> str:
    weights = format_bytes(sum(weight.nbytes for weight in explanation.weights))
    copies = counted(len(explanation.copies), "copy", "copies")
    if explanation.copies and (nbytes := copied_bytes(explanation)) is not None:
        copies += f" ({format_bytes(nbytes)})"
    text = (
        f"{counted(len(explanation.nodes), 'node')} in "
        f"{counted(len(explanation.partitions), 'partition')}, {weights} of weights, {copies}."
    )
    if parts := [node.function for node in explanation.nodes if node.function]:
        text += f" Lowering made {len(parts)} of the nodes, from {len(set(parts))} of the model's."
    return text


def copied_bytes(explanation: Explanation) -> int | None:
    """Return the bytes that every run copies, or None if that varies."""
    if any(copy.nbytes is None or copy.when != ALWAYS for copy in explanation.copies):
        return None
    return sum(copy.nbytes or 0 for copy in explanation.copies)


def as_text(explanation: Explanation) -> str:
    lines = [summary(explanation)]
    for table in tables(explanation):
        rows = [[printable(cell) for cell in row] for row in [table.headings, *table.rows]]
        formats = [
            f"{'>' if column[0] in NUMERIC else '<'}{max(map(len, column))}"
            for column in zip(*rows, strict=True)
        ]
        lines += ["", table.title]
        lines += [f"  {'  '.join(map(format, row, formats))}".rstrip() for row in rows]
    return "\n".join(lines)
