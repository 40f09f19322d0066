"""Fuses GELU and Swish, however the exporter wrote their arithmetic.

Exporters order and group the factors in many ways, so the arithmetic is expanded to a polynomial,
and its coefficients are compared.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import TypeAlias

import numpy as np

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._passes.driver import Replacement, RewriteContext, rewrite

# Coefficients, by the power of x and the power of the gate's output.
_Polynomial: TypeAlias = dict[tuple[int, int], float]

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Pow")
_GATES = ("Erf", "Tanh", "Sigmoid")
_DEPTH = 5  # The deepest form is c * (x + k * x * x * x).
_ARGUMENTS: dict[str, _Polynomial] = {
    "Erf": {(1, 0): math.sqrt(0.5)},
    "Tanh": {(1, 0): math.sqrt(2 / math.pi), (3, 0): 0.044715 * math.sqrt(2 / math.pi)},
}
# How far a coefficient may be from the true one: a few roundings, or six printed digits.
_TOLERANCES: dict[ElementType | None, float] = {
    ElementType.DOUBLE: 1e-14,
    ElementType.FLOAT: 5e-6,
    ElementType.FLOAT16: 2**-10,
    ElementType.BFLOAT16: 2**-7,
}


@rewrite("Add", "Sub", "Mul", "Div")
def fuse_gated_activation(node: Node, context: RewriteContext) -> Replacement:
    """x/2 * (1 + Erf(x/sqrt(2))) or its Tanh form -> Gelu(x); x * Sigmoid(a * x) -> Swish(x)."""
    tolerance = _TOLERANCES.get(node.writes[0].element_type)
    leaves = _leaves(node, context, _DEPTH)
    if tolerance is None or len(leaves) != 2:
        return None
    for x, y in (leaves, leaves[::-1]):
        gate = context.private_producer(y, *_GATES)
        if gate is None:
            continue
        whole = _Expansion(context, x, y).of_node(node, _DEPTH)
        argument = _Expansion(context, x, None).of_value(gate.inputs[0], _DEPTH)
        if whole is None or argument is None:
            continue
        if gate.op_type == "Sigmoid":
            if whole == {(1, 1): 1.0} and argument.keys() == {(1, 0)}:
                alpha = argument[1, 0]
                if abs(alpha) > 1e30 or not math.isclose(
                    np.float32(alpha), alpha, rel_tol=tolerance
                ):
                    return "Swish's alpha is a float32, which cannot hold the factor"
                return Node("Swish", (x,), node.outputs, {"alpha": alpha})
            continue
        # Both gates are odd, and the form that uses erfc negates the argument.
        sign = math.copysign(1, argument.get((1, 0), 1))
        if not _is_close(whole, {(1, 0): 0.5, (1, 1): 0.5 * sign}, tolerance):
            continue
        if not _is_close(_multiply(argument, {(0, 0): sign}), _ARGUMENTS[gate.op_type], tolerance):
            return f"the argument of {gate.op_type} is not GELU's"
        approximate = "tanh" if gate.op_type == "Tanh" else "none"
        return Node("Gelu", (x,), node.outputs, {"approximate": approximate})
    return None


def _leaves(node: Node, context: RewriteContext, depth: int) -> list[Value]:
    """Return the variables of the arithmetic that only `node` needs, stopping after three."""
    found: dict[Value, None] = {}
    for value in node.reads:
        inner = context.private_producer(value, *_ARITHMETIC) if depth else None
        if inner is not None:
            found.update(dict.fromkeys(_leaves(inner, context, depth - 1)))
        elif value.constant is None:
            found[value] = None
        if len(found) > 2:
            break
    return list(found)


class _Expansion:
    """Expands arithmetic on `x`, `gate` and scalar constants, whose steps have no other reader."""

    def __init__(self, context: RewriteContext, x: Value, gate: Value | None) -> None:
        self._context = context
        self._x = x
        self._gate = gate

    def of_value(self, value: Value | None, depth: int) -> _Polynomial | None:
        if value is self._x or value is self._gate:
            return {(1, 0) if value is self._x else (0, 1): 1.0}
        if (number := self._context.scalar(value, self._x)) is not None:
            return {(0, 0): number}
        node = self._context.private_producer(value, *_ARITHMETIC) if depth else None
        return None if node is None else self.of_node(node, depth - 1)

    def of_node(self, node: Node, depth: int) -> _Polynomial | None:
        a = self.of_value(node.inputs[0], depth)
        b = {(0, 0): -1.0} if node.op_type == "Neg" else self.of_value(node.inputs[1], depth)
        if a is None or b is None or max(map(sum, [*a, *b])) > 3:
            return None
        number = b[0, 0] if b.keys() == {(0, 0)} else None
        match node.op_type:
            case "Add" | "Sub":
                sign = 1 if node.op_type == "Add" else -1
                return {term: a.get(term, 0) + sign * b.get(term, 0) for term in a | b}
            case "Mul" | "Neg":
                return _multiply(a, b)
            case "Div" if number:
                return _multiply(a, {(0, 0): 1 / number})
            case "Pow" if number in (2, 3):
                return _multiply(a, a) if number == 2 else _multiply(a, _multiply(a, a))
        return None


def _multiply(a: _Polynomial, b: _Polynomial) -> _Polynomial:
    result: _Polynomial = defaultdict(float)
    for (i, j), first in a.items():
        for (k, m), second in b.items():
            result[i + k, j + m] += first * second
    return dict(result)


def _is_close(got: _Polynomial, want: _Polynomial, tolerance: float) -> bool:
    return got.keys() == want.keys() and all(
        math.isclose(got[term], want[term], rel_tol=tolerance) for term in want
    )
