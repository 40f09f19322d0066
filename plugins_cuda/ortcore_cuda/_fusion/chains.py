"""Merges neighbouring elementwise operators into one `ortcore_cuda.Chain`. Exact."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ortcore_cuda._kernels.formulas import MAX_OPERANDS, OPERATORS, Formula, formula_of
from ortcore_cuda._kernels.launch import FLOATS
from ortcore_providers import Graph, Node, Rewrite, RewriteContext, Value, rewrite

_CHAIN = "ortcore_cuda.Chain"
_MAX_FORMULAS = 32


def chain_rule(graph: Graph) -> Rewrite:
    """Return the rule for `graph`. It skips shape arithmetic, which the host evaluates."""
    derived: set[Value] = set()
    for node in graph.nodes:
        known = all(value in derived or value.constant is not None for value in node.reads)
        if known or node.operator in ("Shape", "Size"):
            derived.update(node.writes)

    @rewrite(*OPERATORS, _CHAIN)
    def merge(node: Node, context: RewriteContext) -> Node | None:
        if node.writes[0].element_type not in FLOATS or not (outer := _formulas(node, context)):
            return None
        for value in node.reads:
            producer = context.private_producer(value, *OPERATORS, _CHAIN)
            if producer is None or value in derived or not (inner := _formulas(producer, context)):
                continue
            merged = _merge(producer, inner, node, outer)
            if len(merged.inputs) <= MAX_OPERANDS and len(inner) + len(outer) <= _MAX_FORMULAS:
                return merged
        return None

    return merge


def _formulas(node: Node, context: RewriteContext) -> Sequence[Formula]:
    if node.operator == _CHAIN:
        return tuple(node.attributes["formulas"])
    # These two restrict broadcasting in ways that a chain does not check.
    bounds = [context.scalar(v, node.inputs[0]) for v in node.inputs[1:] if v is not None]
    if node.op_type in ("Clip", "PRelu") and None in bounds:
        return ()
    formula = formula_of(node)
    return (formula,) if isinstance(formula, Formula) else ()


def _merge(first: Node, inner: Sequence[Formula], second: Node, outer: Sequence[Formula]) -> Node:
    (link,) = first.writes
    inputs = list(dict.fromkeys(v for v in (*first.reads, *second.reads) if v is not link))
    positions = {value: index for index, value in enumerate(inputs)}
    positions[link] = len(inputs) + len(inner) - 1
    formulas: list[Formula] = []
    for node, own in ((first, inner), (second, outer)):
        start = len(inputs) + len(formulas)
        places = [positions[value] for value in node.inputs if value is not None]
        places += range(start, start + len(own))
        for formula in own:
            operands = tuple(places[operand] for operand in formula.operands)
            formulas.append(dataclasses.replace(formula, operands=operands))
    attributes = {"formulas": tuple(formulas)}
    return Node("Chain", tuple(inputs), second.outputs, attributes, "ortcore_cuda")
