"""Finds and applies an operator's lowering, importing only the families that are searched."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from ortcore_providers._contract.roles import Declined
from ortcore_providers._graph.element_types import Array, ElementType
from ortcore_providers._graph.graph import Graph, Node, Value, without_dead_nodes
from ortcore_providers._imports import import_atomically
from ortcore_providers._lowerings.builder import LoweringBuilder
from ortcore_providers._lowerings.family import Family, Lowering
from ortcore_providers._operators.analysis import ShapeAnalysis
from ortcore_providers._operators.index import OPERATORS, PRIMITIVES
from ortcore_providers._operators.symbolic import Shape, static

# Each module of `families`, with the domain of its operators. They are searched in order.
_FAMILIES = [
    ("contrib_layers", ""),  # First, so that a language model on the CPU imports no other.
    ("elementwise", ""),
    ("activations", ""),
    ("movement", ""),
    ("normalization", ""),
    ("reductions", ""),
    ("windows", ""),
    ("attention", ""),
    ("einsum", ""),
    ("images", ""),
    ("quantization", ""),
    ("recurrent", ""),
    ("resize", ""),
    ("sampling", ""),
    ("scatter", ""),
    ("signal", ""),
    ("contrib_layers", "com.microsoft"),
    ("contrib_attention", "com.microsoft"),
    ("contrib_quantized", "com.microsoft"),
    ("contrib_legacy", "com.microsoft"),
    ("block_weights", "com.microsoft"),
    ("quantization", "com.microsoft"),
]


def _families(domain: str | None = None) -> Iterator[Family]:
    for name, own in _FAMILIES:
        if domain in (own, None):
            yield import_atomically(f"{__package__}.families.{name}").FAMILY


@functools.lru_cache(maxsize=1024)
def find(name: str) -> Lowering | None:
    """Return the lowering of an operator, given its name as in `Node.operator`."""
    families = () if name in PRIMITIVES else _families(name.rpartition(".")[0])
    return next((family[name] for family in families if name in family), None)


def lowered_operators() -> list[str]:
    """Return the operators that have a lowering."""
    return sorted({name for family in _families() for name in family})


def lower(node: Node) -> tuple[Node, ...] | Declined | None:
    """Return simpler nodes that write `node`'s outputs, or why not; None if it has no lowering.

    The core does this for an accelerator. Call it to expand an operator inside `compile` instead.
    """
    if (lowering := find(node.operator)) is None or not node.writes:
        return None
    for value in (*node.reads, *node.writes):
        is_text = value.element_type is ElementType.STRING
        if value.element_type is None or (is_text and not lowering.strings):
            return f"{value.name!r} is a {value.type}"
    build = LoweringBuilder(node)
    try:
        _check(node)
        if lowering.widen:
            build.inputs = [value and build.widened(value) for value in build.inputs]
        results = lowering.function(node, build)
        return _writing(node, [results] if isinstance(results, Value) else results, build)
    except ValueError as reason:
        return str(reason)


def _check(node: Node) -> None:
    """Raise ValueError if the operands are known not to suit, so that no lowering hides that."""
    ShapeAnalysis().output_shapes(node)
    if (operator := OPERATORS.get(node.operator)) is None or operator.partial:
        return
    operands: list[Array | Shape | None] = []
    for index, value in enumerate(node.inputs):
        if value is not None and index in (*operator.resolved, *operator.host):
            operands.append(value.constant.numpy() if value.constant else None)
        else:
            operands.append(static(value.shape) if value else None)
        if value is not None and operands[-1] is None:
            return
    operator.rule(node, *operands)


def _writing(
    node: Node, results: Sequence[Value | None], build: LoweringBuilder
) -> tuple[Node, ...]:
    """Return the builder's nodes, with `node`'s own outputs in place of `results`."""
    wanted: dict[Value, Value] = {}
    for index, output in enumerate(node.outputs):
        if output is not None:
            if index >= len(results) or (result := results[index]) is None:
                raise ValueError(f"it does not compute output {index}")
            wanted[output] = build.cast_like(result, output)
    captured = {value for each in build.nodes for body in each.subgraphs for value in body.captures}
    renamable = {value for each in build.nodes for value in each.writes} - captured
    renamed: dict[Value | None, Value] = {}
    copies = []
    for output, result in wanted.items():
        if result in renamable and result not in renamed:
            renamed[result] = output
        else:
            copy = Node("Reshape", (result, build.shape(result)), (output,), {"allowzero": 1})
            name = f"{node.name or node.op_type}/{output.name}"
            copies.append(dataclasses.replace(copy, name=name, lowered_from=build.lowered_from))
    nodes = tuple(
        dataclasses.replace(
            each,
            inputs=tuple(renamed.get(value, value) for value in each.inputs),
            outputs=tuple(renamed.get(value, value) for value in each.outputs),
        )
        for each in (*build.nodes, *copies)
    )
    return without_dead_nodes(Graph(nodes, (), node.writes)).nodes
