"""RNN, GRU and LSTM."""

from __future__ import annotations

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._operators.matmul import Block, packed_blocks, suits_packing
from ortcore_cpu._table import operator
from ortcore_cpu._types import FLOATS
from ortcore_providers import ElementType, Node, Value

# Each function's default alpha and beta, or None if it has none. The order is `GateFunction`'s.
_FUNCTIONS = {
    "sigmoid": (None, None),
    "tanh": (None, None),
    "relu": (None, None),
    "affine": (1.0, 0.0),
    "leakyrelu": (0.01, None),
    "thresholdedrelu": (1.0, None),
    "scaledtanh": (1.0, 1.0),
    "hardsigmoid": (0.2, 0.5),
    "elu": (1.0, None),
    "softsign": (None, None),
    "softplus": (None, None),
}
_DEFAULTS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_COPIED = ("direction", "hidden_size", "clip", "layout", "linear_before_reset", "input_forget")
_PACKING = ("packed_shapes", "packed_types")  # From DynamicQuantizeLSTM.


def _function_names(node: Node) -> list[str]:
    defaults = _DEFAULTS[node.op_type] * (1 + (node.attributes["direction"] == "bidirectional"))
    names = [name.lower() for name in node.attributes.get("activations", ())] or defaults
    # RNN's default has an entry for each of two directions, however many there are.
    return names[: len(defaults)] if node.op_type == "RNN" else names


def _guard(node: Node) -> str | None:
    unknown = [name for name in _function_names(node) if name not in _FUNCTIONS]
    return f"the activation {unknown[0]!r} is not one of ONNX's" if unknown else None


def _packing(node: Node, emit: Emitter) -> tuple[list[Value], list[int]] | None:
    """Pack constant float32 W and R. Return them, and each one's directions, depth and gates."""
    weights = node.reads[1:3]
    shapes = [
        each.constant.shape
        for each in weights
        if each.constant and each.element_type is ElementType.FLOAT
    ]
    if len(shapes) != 2 or not all(
        len(s) == 3 and s[0] and suits_packing(s[2], s[1]) for s in shapes
    ):
        return None
    # Such a GRU multiplies by the last third of R only after it has applied its reset gate.
    has_late_gate = node.op_type == "GRU" and not node.attributes.get("linear_before_reset")
    packed, packed_shapes = [], []
    for value, (directions, gates, depth), is_split in zip(
        weights, shapes, (False, has_late_gate), strict=True
    ):
        late = gates // 3 * is_split
        blocks = [
            Block(depth, columns, transposed=1) for columns in (gates - late, late) if columns
        ]
        packed.append(packed_blocks(value, blocks * directions, False, emit))
        packed_shapes += [directions, depth, gates]
    return packed, packed_shapes


@operator(*_DEFAULTS, types=FLOATS, widen=True, guard=_guard)
def lower(node: Node, emit: Emitter) -> None:
    names = _function_names(node)
    attributes = {name: node.attributes.get(name) for name in _COPIED + _PACKING}
    attributes |= {"cell": node.op_type, "kinds": [list(_FUNCTIONS).index(name) for name in names]}
    for position, parameter in enumerate(("alpha", "beta")):
        # The listed values go, in order, to the functions that take one.
        given = iter(node.attributes.get(f"activation_{parameter}", ()))
        defaults = [_FUNCTIONS[name][position] for name in names]
        attributes[f"{parameter}s"] = [
            0.0 if each is None else next(given, each) for each in defaults
        ]
    inputs = list(node.inputs)
    if packing := _packing(node, emit):
        inputs[1:3], attributes["packed_shapes"] = packing
    emit.step("Recurrent", inputs, node.outputs, attributes, in_place={1: 5, 2: 6})
