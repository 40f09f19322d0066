"""Moves what follows a product or a convolution into the library's call.

`ortcore_cuda.Linear` and `ortcore_cuda.Conv` both take (x, weight, bias, residual), and have the
attribute `activation`.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ortcore_cuda._kernels.formulas import activation_of
from ortcore_providers import (
    Array,
    Constant,
    Node,
    RewriteContext,
    Tensor,
    TensorType,
    Value,
    rewrite,
)

_LINEAR, _CONV = "ortcore_cuda.Linear", "ortcore_cuda.Conv"
# cuBLASLt's GELU is the tanh form, so the exact one stays a kernel of ours.
_ACTIVATIONS = {_LINEAR: ("Relu", "GeluTanh"), _CONV: ("Relu",)}


def _constant_shape(value: Value | None) -> tuple[int, ...] | None:
    return None if value is None or value.constant is None else value.constant.shape


@rewrite("MatMul", "Gemm")
def make_linear(node: Node, context: RewriteContext) -> Node | None:
    given, w, c = node.attributes, _constant_shape(node.inputs[1]), node.input(2)
    if w is None or len(w) != 2 or given.get("transA") or given.get("alpha", 1) != 1:
        return None
    transposed = bool(given.get("transB"))
    if c is not None and (given["beta"] != 1 or _constant_shape(c) != (w[not transposed],)):
        return None
    attributes = {"transA": 0, "transB": transposed, "activation": ""}
    return Node("Linear", node.inputs, node.outputs, attributes, "ortcore_cuda")


@rewrite("Add")
def absorb_addend(add: Node, context: RewriteContext) -> Node | None:
    for product, addend in (add.inputs, add.inputs[::-1]):
        node = context.private_producer(product, _LINEAR, _CONV)
        if node is None or addend is product or node.attributes["activation"] or node.input(3):
            continue
        x, w, bias = node.inputs[0], node.inputs[1], node.input(2)
        is_bias = False
        if node.operator == _LINEAR and bias is None and (shape := _constant_shape(w)):
            is_bias = _constant_shape(addend) == (shape[not node.attributes["transB"]],)
        inputs = (x, w, addend) if is_bias else (x, w, bias, addend)
        return Node(node.op_type, inputs, add.outputs, node.attributes, node.domain)
    return None


@rewrite("Relu", "Gelu")
def absorb_activation(last: Node, context: RewriteContext) -> Node | None:
    node, name = context.private_producer(last.inputs[0], _LINEAR, _CONV), activation_of(last)
    if node is None or node.attributes["activation"] or name not in _ACTIVATIONS[node.operator]:
        return None
    attributes = {**node.attributes, "activation": name}
    return Node(node.op_type, node.inputs, last.outputs, attributes, node.domain)


@rewrite("BatchNormalization")
def fold_batch_norm(norm: Node, context: RewriteContext) -> Node | None:
    """BatchNormalization(Conv(x, w, b)) -> Conv(x, w * f, (b - mean) * f + bias)."""
    conv = context.private_producer(norm.inputs[0], "Conv")
    w = None if conv is None else conv.inputs[1]
    if conv is None or w is None or w.constant is None or not w.constant.shape:
        return None
    weight, vectors = w.constant, [v for v in (*norm.inputs[1:], conv.input(2)) if v is not None]
    if any(_constant_shape(value) != weight.shape[:1] for value in vectors):
        return None
    arrays = [value.constant.numpy().astype(np.float64) for value in vectors if value.constant]
    scale, bias, mean, variance, before, *_ = *arrays, np.zeros(())
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + norm.attributes["epsilon"])
    if not np.isfinite(factor).all():
        return None

    def folded(shape: tuple[int, ...], compute: Callable[[], Array]) -> Value:
        """It is computed when it is read, so that a load holds one folded weight at a time."""
        kind = weight.element_type
        constant = Constant(kind, shape, lambda: Tensor.from_numpy(compute().astype(kind.dtype)))
        return Value(context.new_value(w).name, TensorType(kind, shape), constant)

    per_filter = factor.reshape(factor.shape + (1,) * (len(weight.shape) - 1))
    inputs = (
        conv.inputs[0],
        folded(weight.shape, lambda: weight.numpy().astype(np.float64) * per_filter),
        folded(factor.shape, lambda: (before - mean) * factor + bias),
    )
    return Node("Conv", inputs, norm.writes, conv.attributes)


RULES = (make_linear, absorb_addend, absorb_activation)
