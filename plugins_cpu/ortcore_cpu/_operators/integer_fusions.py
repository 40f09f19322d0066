"""The fusions that make and extend `ortcore_cpu.IntegerMatMul`. None changes a result."""

from __future__ import annotations

from ortcore_cpu._epilogues import ACTIVATIONS, activation_attributes, projection_rule
from ortcore_cpu._operators.integer_products import (
    BIAS,
    FIRST_B,
    INTEGER_MATMUL,
    QUANTIZED,
    RESIDUAL,
    SIGNATURES,
    as_integer_matmul,
    constant_matrix,
    dynamic_matmul,
    integer_matmul,
    named_inputs,
)
from ortcore_providers import (
    ElementType,
    Epilogue,
    Node,
    RewriteContext,
    TensorType,
    Value,
    rewrite,
)

_FLOAT = ElementType.FLOAT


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
    return BIAS if shape and is_first and _is_row(addend, shape[1]) else RESIDUAL


EPILOGUE = Epilogue([INTEGER_MATMUL], ACTIVATIONS, activation_attributes, _addend_input, _can_fuse)
MERGE_PROJECTIONS = projection_rule(EPILOGUE, FIRST_B, RESIDUAL, lambda nodes: nodes[0].attributes)
