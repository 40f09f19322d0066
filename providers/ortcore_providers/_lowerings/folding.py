"""Computes the constant parts of a lowering when the model is loaded, and not in each run."""

from __future__ import annotations

import math

from ortcore_providers._errors import OrtError
from ortcore_providers._graph.builder import DerivedConstant
from ortcore_providers._graph.element_types import Array
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._operators.host import can_evaluate, constant_shapes, evaluate

_SMALL_BYTES = 16 << 10
# These succeed whatever their operands hold, so computing them can wait.
_CANNOT_FAIL = frozenset(
    """Abs Add Cast Concat Exp Expand Flatten Identity Max Min Mul Neg Reshape Slice Sqrt Squeeze
    Sub Transpose Unsqueeze""".split()  # noqa: SIM905
)


def fold(node: Node) -> Value | None:
    """Return a constant for the one output of a node whose inputs are constant, or None.

    A small result is computed now. A large one is computed as the weight is placed, so the host
    keeps no copy, and sessions share it as they do any weight. A large result that outgrows its
    operands, such as a dequantised weight, is left to the run.
    """
    sources = [value.constant for value in node.reads if value.constant is not None]
    if len(sources) < len(node.reads) or len(node.outputs) != 1 or not can_evaluate(node):
        return None
    (output,), shapes = node.writes, constant_shapes(node)
    if shapes is None or output.element_type is None:
        return None
    nbytes = math.prod(shapes[0]) * output.element_type.bits // 8
    given = sum(source.nbytes for source in sources)

    def compute(*arrays: Array) -> Array:
        found = dict(zip(node.reads, arrays, strict=True))
        return evaluate(node, [found[value] if value else None for value in node.inputs])[0]

    positions = [value and node.reads.index(value) for value in node.inputs]
    recipe = f"{node.operator} of {positions} with {sorted(node.attributes.items())}"
    result = DerivedConstant(output.element_type, shapes[0], compute, node.reads, recipe)
    if max(nbytes, given) <= _SMALL_BYTES:
        try:
            return Value.from_numpy(output.name, result.numpy())
        except OrtError:  # The run reports it.
            return None
    can_wait = node.op_type in _CANNOT_FAIL and nbytes <= max(given, _SMALL_BYTES)
    return result.named(output.name) if can_wait else None
