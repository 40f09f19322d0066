"""What cuBLASLt and cuDNN can absorb after a matmul or a convolution.

`ortcore_cuda.Linear` and `ortcore_cuda.Conv` both take (x, weight, bias, residual). Only the
convolution has the attribute `activation`, which is "Relu" or empty.
"""

from __future__ import annotations

from ortcore_providers import Epilogue, Node, RewriteContext, Value, rewrite

_BIAS, _RESIDUAL = 2, 3


def _constant_shape(value: Value | None) -> tuple[int, ...] | None:
    return None if value is None or value.constant is None else value.constant.shape


@rewrite("MatMul", "Gemm")
def make_linear(node: Node, context: RewriteContext) -> Node | None:
    """MatMul or Gemm with a constant matrix -> Linear."""
    given, w, c = node.attributes, _constant_shape(node.inputs[1]), node.input(2)
    if w is None or len(w) != 2 or given.get("transA") or given.get("alpha", 1) != 1:
        return None
    transposed = bool(given.get("transB"))
    if c is not None and (given["beta"] != 1 or _constant_shape(c) != (w[not transposed],)):
        return None
    attributes = {"transA": 0, "transB": transposed}
    return Node("Linear", node.inputs, node.outputs, attributes, "ortcore_cuda")


def _linear_addend(linear: Node, addend: Value, context: RewriteContext) -> int:
    weights = _constant_shape(linear.inputs[1]) or (0, 0)
    is_row = _constant_shape(addend) == (weights[not linear.attributes["transB"]],)
    return _BIAS if is_row and not any(linear.inputs[_BIAS:]) else _RESIDUAL


# cuBLASLt's activations change values: its GELU uses an approximate tanh instruction, and its Relu
# does not promise to keep a NaN.
LINEAR = Epilogue(["ortcore_cuda.Linear"], [], lambda _: None, _linear_addend)
CONVOLUTION = Epilogue(
    ["ortcore_cuda.Conv"], ["Relu"], lambda _: {"activation": "Relu"}, lambda *_: _RESIDUAL
)
