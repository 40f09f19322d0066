"""One table for each kind of record. `str`, the terminal and the HTML page all show them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ortcore._execution.results import describe_shape
from ortcore._explanation.records import (
    ALWAYS,
    ExplainedCopy,
    ExplainedNode,
    ExplainedPartition,
    ExplainedStep,
    ExplainedWeight,
)
from ortcore._reports.text import format_bytes, format_seconds, short_name

NUMERIC = frozenset({"#", "Bytes", "Nodes", "Partition", "Share", "Steps", "Time"})


@dataclass(frozen=True, slots=True)
class Table:
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


def device_label(provider: str | None, device_id: int = 0) -> str:
    return "core" if provider is None else f"{short_name(provider)}:{device_id}"


def operator_counts(operators: Mapping[str, int], limit: int) -> str:
    parts = [name if count == 1 else f"{count} {name}" for name, count in operators.items()]
    return ", ".join(parts[:limit]) + (", ..." if len(parts) > limit else "")


def location(partition: ExplainedPartition) -> str:
    return "" if partition.parent is None else f"{partition.body} of {partition.parent}"


def copy_type(copy: ExplainedCopy) -> str:
    return copy.type + ("" if copy.shape is None else describe_shape(copy.shape))


def partition_table(partitions: Sequence[ExplainedPartition]) -> Table:
    rows = [
        [
            str(each.index),
            device_label(each.provider, each.device_id),
            location(each),
            str(sum(each.operators.values())),
            operator_counts(each.operators, 6),
            "per input shape" if each.compiled_per_shape else "",
        ]
        for each in partitions
    ]
    return Table("Partitions", ["#", "Runs on", "Inside", "Nodes", "Operators", "Compiled"], rows)


def node_table(nodes: Sequence[ExplainedNode], one_each: bool) -> Table:
    groups: dict[object, list[ExplainedNode]] = {}
    for index, node in enumerate(nodes):
        alike = (node.operator, node.provider, *node.declined.items(), node.function is None)
        groups.setdefault(index if one_each else alike, []).append(node)
    rows = [
        [
            _first_of([node.name for node in group]),
            first.operator,
            short_name(first.provider or "core"),
            _first_of(str(node.partition) for node in group),
            _reasons(first.declined),
            _function(group),
        ]
        for group in groups.values()
        for first in group[:1]
    ]
    headings = ["Node", "Operator", "Taken by", "Partition", "Declined by", "Lowered from"]
    return Table("Nodes", headings, rows)


def _function(group: Sequence[ExplainedNode]) -> str:
    if group[0].function is None:
        return ""
    functions = _first_of(str(node.function) for node in group)
    return f"{functions} ({_reasons(group[0].function_declined)})"


def weight_table(weights: Sequence[ExplainedWeight], one_each: bool) -> Table:
    groups: dict[object, list[ExplainedWeight]] = {}
    for index, each in enumerate(weights):
        alike = (each.provider, each.device_id, each.allocator, each.sealed, each.layout is None)
        groups.setdefault(index if one_each else alike, []).append(each)
    for group in groups.values():
        group.sort(key=lambda each: -each.nbytes)  # A row is named for its largest weight.
    rows = [
        [
            _first_of(name for each in group for name in each.names)
            or f"those of partition {_first_of(str(each.partitions[0]) for each in group)}",
            device_label(first.provider, first.device_id),
            first.allocator or "the vendor's runtime",
            _first_of(each.layout or "plain" for each in group) if first.allocator else "unknown",
            format_bytes(sum(each.nbytes for each in group)),
            "yes" if first.sealed else "no",
        ]
        for group in groups.values()
        for first in group[:1]
    ]
    return Table("Weights", ["Weight", "Device", "Allocator", "Layout", "Bytes", "Sealed"], rows)


def copy_table(copies: Sequence[ExplainedCopy]) -> Table:
    varies = any(copy.when != ALWAYS for copy in copies)
    rows = [
        [
            copy.value,
            copy_type(copy),
            "?" if copy.nbytes is None else format_bytes(copy.nbytes),
            short_name(copy.source),
            short_name(copy.target),
            f"{copy.cause}: {copy.reason}",
            copy.when if varies else "",
        ]
        for copy in copies
    ]
    return Table("Copies", ["Value", "Type", "Bytes", "From", "To", "Cause", "When"], rows)


def step_table(steps: Sequence[ExplainedStep], one_each: bool) -> Table:
    """The slowest come first, if a run was profiled."""
    groups: dict[object, list[ExplainedStep]] = {}
    for step in steps:
        groups.setdefault(step.index if one_each else (step.name, step.kind), []).append(step)
    timed = [(sum(step.seconds or 0 for step in group), group) for group in groups.values()]
    total = sum(seconds for seconds, _ in timed)
    rows = [
        [
            group[0].name,
            "" if group[0].kind == "kernel" else group[0].kind,
            "" if one_each else str(len(group)),
            _first_of(name for step in group for name in step.nodes),
            format_seconds(seconds) if seconds else "",
            f"{seconds / total:.1%}" if seconds else "",
        ]
        for seconds, group in sorted(timed, key=lambda pair: -pair[0])
    ]
    return Table("Steps", ["Step", "Kind", "Steps", "Computes", "Time", "Share"], rows)


def _reasons(declined: Mapping[str, str]) -> str:
    return "; ".join(f"{short_name(name)}: {reason}" for name, reason in declined.items())


def _first_of(items: Iterable[str]) -> str:
    first, *others = dict.fromkeys(items) or [""]
    return f"{first} and {len(others)} more" if others else first


def without_empty_columns(table: Table) -> Table:
    kept = [index for index in range(len(table.headings)) if any(row[index] for row in table.rows)]
    headings, *rows = ([row[index] for index in kept] for row in [table.headings, *table.rows])
    return Table(table.title, headings, rows)
