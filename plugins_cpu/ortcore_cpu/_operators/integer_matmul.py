"""Matmuls of 8-bit integers, and their fusions, none of which changes a result.

Each becomes the node `ortcore_cpu.IntegerMatMul`; csrc/kernels/integer_gemm.h has its formulas.
Its inputs are A with its scale and zero point, those of the result, and a residual; and then for
each output, B with its scale, its zero point and a bias.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ortcore_cpu._epilogues import ACTIVATIONS, activation_attributes, projection_rule
from ortcore_cpu._integer_weights import packed_matrices
from ortcore_cpu._lowering import Emitter
from ortcore_cpu._quantized import BYTES, apply, as_float, saturated
from ortcore_cpu._table import numpy_kernel, operator
from ortcore_cpu._types import FLOAT32
from ortcore_providers import (
    Array,
    ElementType,
    Epilogue,
    Node,
    RewriteContext,
    TensorType,
    Value,
    rewrite,
)

INTEGER_MATMUL = "ortcore_cpu.IntegerMatMul"
_INPUTS = (
    *("a", "a_scale", "a_zero", "y_scale", "y_zero", "residual"),
    *("b", "b_scale", "b_zero", "bias"),
)
RESIDUAL, FIRST_B, BIAS = map(_INPUTS.index, ("residual", "b", "bias"))
_FLOAT = ElementType.FLOAT


def integer_matmul(
    outputs: tuple[Value | None, ...], attributes: Mapping[str, Any], **operands: Value | None
) -> Node:
    inputs = tuple(map(operands.get, _INPUTS))
    return Node("IntegerMatMul", inputs, outputs, attributes, "ortcore_cpu")


def named_inputs(node: Node, names: Sequence[str] = _INPUTS) -> dict[str, Value | None]:
    return {name: node.input(index) for index, name in enumerate(names)}


def constant_matrix(value: Value | None) -> tuple[int, ...] | None:
    """Return the shape of a value that can be packed when the session is created."""
    shape = () if value is None or value.constant is None else value.constant.shape
    return shape if len(shape) == 2 and 0 not in shape else None


@operator(INTEGER_MATMUL, types=BYTES)
def lower_integer_matmul(node: Node, emit: Emitter) -> None:
    inputs = [
        as_float(value, emit) if name.endswith("scale") else value
        for name, value in named_inputs(node).items()
    ]
    inputs += node.inputs[len(inputs) :]
    transposed = int(bool(node.attributes.get("transB")))
    shapes, types = [], []
    for index in range(FIRST_B, len(inputs), 4):
        b = inputs[index]
        if b is not None and (shape := constant_matrix(b)):
            depth, columns = shape[::-1] if transposed else shape
            inputs[index] = packed_matrices(b, 1, depth, columns, transposed, emit)
            shapes += [depth, columns]
            types.append(b.element_type)
        elif b is not None and transposed:
            inputs[index] = apply(emit, "Transpose", [b], b.element_type, {"perm": (1, 0)})
    settings = {"shapes": shapes, "types": types, "to": node.writes[0].element_type}
    emit.step("IntegerMatMul", inputs, node.outputs, {**node.attributes, **settings})


def _all_bytes(node: Node) -> str | None:
    is_native = all(v and v.element_type in BYTES for v in (node.input(3), node.input(7)))
    return None if is_native else "float8 is not multiplied natively"


SIGNATURES = {
    "MatMulInteger": ("a", "b", "a_zero", "b_zero"),
    "QLinearMatMul": ("a", "a_scale", "a_zero", "b", "b_scale", "b_zero", "y_scale", "y_zero"),
    "MatMulIntegerToFloat": ("a", "b", "a_scale", "b_scale", "a_zero", "b_zero", "bias"),
}


def _varies_along(scale: Value | None, axis: int) -> bool:
    shape = (scale and scale.shape) or ()
    return len(shape) >= -axis and isinstance(shape[axis], int) and shape[axis] != 1


def as_integer_matmul(node: Node) -> Node:
    """Convert one of the operators in `SIGNATURES`."""
    operands = named_inputs(node, SIGNATURES[node.op_type])
    if node.op_type == "MatMulIntegerToFloat":
        # Its scales broadcast against the result, so onnxruntime's optimiser gives them in either
        # order. IntegerMatMul needs the one for rows first.
        first, second = operands["a_scale"], operands["b_scale"]
        if _varies_along(first, -1) or _varies_along(second, -2):
            operands |= {"a_scale": second, "b_scale": first}
    return integer_matmul(node.outputs, {}, **operands)


def _one_scale_by_column(node: Node) -> str | None:
    if all(_varies_along(node.input(index), -1) for index in (2, 3)):
        return "both of its scales have one value for each column, and at most one may"
    return None


@operator("MatMulInteger", types=BYTES)
@operator("QLinearMatMul", types=BYTES, guard=_all_bytes)
@operator("com.microsoft.MatMulIntegerToFloat", types=BYTES, widen=True, guard=_one_scale_by_column)
def lower_named(node: Node, emit: Emitter) -> None:
    emit.lower(as_integer_matmul(node))


@numpy_kernel("QLinearMatMul")
def float8_matmul(*operands: Array) -> Array:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, _ = (x.astype(np.float64) for x in operands)
    if a.ndim > 1:
        a_scale, a_zero = (x[:, None] if x.ndim == 1 else x for x in (a_scale, a_zero))
    steps = np.matmul((a - a_zero) * a_scale, (b - b_zero) * b_scale) / y_scale.reshape(())
    return saturated(steps, operands[7].reshape(()), ElementType.of(operands[7].dtype))


def dynamic_matmul(node: Node, quantized: tuple[Value, ...]) -> list[Node]:
    operands = named_inputs(node, ("a", "b", "b_scale", "b_zero", "bias"))
    operands.update(zip(("a", "a_scale", "a_zero"), quantized, strict=True))
    return [
        Node("DynamicQuantizeLinear", node.inputs[:1], quantized),
        integer_matmul(node.outputs, {}, **operands),
    ]


QUANTIZED = (ElementType.UINT8, _FLOAT, ElementType.UINT8)


@operator("com.microsoft.DynamicQuantizeMatMul", types=FLOAT32)
def lower_dynamic(node: Node, emit: Emitter) -> None:
    for part in dynamic_matmul(node, tuple(map(emit.temporary, QUANTIZED))):
        emit.lower(part)


@operator("com.microsoft.QGemm", types=BYTES)
def lower_gemm(node: Node, emit: Emitter) -> None:
    names = ("a", "a_scale", "a_zero", "b", "b_scale", "b_zero", "bias", "y_scale", "y_zero")
    operands, attributes = named_inputs(node, names), node.attributes
    a, c = node.reads[0], operands["bias"]
    if attributes.get("transA"):
        operands["a"] = apply(emit, "Transpose", [a], a.element_type, {"perm": (1, 0)})
    if c is None or (c.shape is not None and c.shape[:-1] in ((), (1,))):
        emit.lower(integer_matmul(node.outputs, attributes, **operands))
        return
    # C may differ from row to row, so it is added to the sums before they are scaled.
    sums = emit.temporary(ElementType.INT32)
    plain = {name: operands[name] for name in SIGNATURES["MatMulInteger"]}
    emit.lower(integer_matmul((sums,), attributes, **plain))
    y = emit.cast(apply(emit, "Add", [sums, c], ElementType.INT32), _FLOAT)
    alpha = emit.constant(np.float32(attributes.get("alpha", 1)))
    factor = apply(emit, "Mul", [alpha, operands["a_scale"]], _FLOAT)
    factor = apply(emit, "Mul", [factor, operands["b_scale"]], _FLOAT)
    y = apply(emit, "Mul", [y, factor], _FLOAT if operands["y_zero"] else node.writes[0])
    if operands["y_zero"]:
        apply(emit, "QuantizeLinear", [y, operands["y_scale"], operands["y_zero"]], node.writes[0])


def _is_row(value: Value | None, columns: int) -> bool:
    return value is not None and value.element_type is _FLOAT and value.shape in ((), (columns,))


@rewrite("com.microsoft.MatMulIntegerToFloat", "com.microsoft.DynamicQuantizeMatMul")
def make_integer_matmul(node: Node, context: RewriteContext) -> Node | list[Node] | None:
    """onnxruntime's float32 integer matmuls -> IntegerMatMul, so that what follows can fuse."""
    y = node.writes[0]
    if y.element_type is not _FLOAT:
        return None
    if node.op_type in SIGNATURES:
        return as_integer_matmul(node)
    return dynamic_matmul(
        node, tuple(Value(context.new_value(y).name, TensorType(t)) for t in QUANTIZED)
    )


@rewrite("Mul")
def absorb_scales(mul: Node, context: RewriteContext) -> Node | None:
    """Cast(MatMulInteger(a, b)) * (s * t) -> one IntegerMatMul with the scales s and t. Exact."""
    for sums, scale in (mul.inputs, mul.inputs[::-1]):
        cast = context.private_producer(sums, "Cast")
        matmul = cast and context.private_producer(cast.inputs[0], "MatMulInteger")
        shape = matmul and constant_matrix(matmul.input(1))
        if not matmul or not shape or sums is scale or not _is_row(scale, shape[1]):
            continue
        operands = named_inputs(matmul, SIGNATURES["MatMulInteger"]) | {"b_scale": scale}
        if factors := context.private_producer(scale, "Mul"):
            for s, t in (factors.inputs, factors.inputs[::-1]):
                if s and s.shape == () and _is_row(t, shape[1]):
                    operands |= {"a_scale": s, "b_scale": t}
                    break
        return integer_matmul(mul.outputs, {}, **operands)
    return None


def _can_fuse(matmul: Node) -> bool:
    is_float = matmul.writes[0].element_type is _FLOAT
    return is_float and constant_matrix(matmul.input(FIRST_B)) is not None


def _addend_input(matmul: Node, addend: Value, context: RewriteContext) -> int:
    """A row becomes the bias, unless that would reorder the sums. The rest become the residual."""
    shape = constant_matrix(matmul.input(FIRST_B))
    is_first = matmul.input(BIAS) is None and matmul.input(RESIDUAL) is None
    columns = shape and shape[0 if matmul.attributes.get("transB") else 1]
    return BIAS if columns and is_first and _is_row(addend, columns) else RESIDUAL


def _common_attributes(nodes: Sequence[Node]) -> Mapping[str, Any] | None:
    first = nodes[0].attributes
    return first if all(node.attributes == first for node in nodes) else None


EPILOGUE = Epilogue([INTEGER_MATMUL], ACTIVATIONS, activation_attributes, _addend_input, _can_fuse)
MERGE_PROJECTIONS = projection_rule(EPILOGUE, FIRST_B, RESIDUAL, _common_attributes)
