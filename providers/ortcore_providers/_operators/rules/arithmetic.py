"""Elementwise operators, matrix products, normalisations and reductions."""

from __future__ import annotations

import math

from ortcore_providers._graph.element_types import Array
from ortcore_providers._graph.graph import Node
from ortcore_providers._operators.rules.base import (
    Resolved,
    Shape,
    axis_of,
    broadcast,
    integers,
    replaced,
    require,
    require_broadcast,
    require_scalar,
    rule,
    scalar,
)


@rule("Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast CastLike Ceil Celu Cos Cosh Elu Erf")
@rule("Exp Expm1 Floor Gelu HardSigmoid HardSwish LeakyRelu Log Log1p Mish Neg Not Reciprocal")
@rule("Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh")
@rule("ThresholdedRelu")
@rule("IsInf IsNaN", fixed_outputs=[0])
def unary(node: Node, x: Shape, *others: Shape) -> Resolved:
    return [x], None


@rule("Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or Pow Sub Sum")
@rule("Xor")
@rule("Equal Greater GreaterOrEqual Less LessOrEqual", fixed_outputs=[0])
@rule("Where", fixed_inputs=[0])
def elementwise(node: Node, *operands: Shape) -> Resolved:
    return [broadcast(*operands)], None


@rule("PRelu")
def prelu(node: Node, x: Shape, slope: Shape) -> Resolved:
    require_broadcast(slope, x, "the slope")
    return [x], None


@rule("Clip")
def clip(node: Node, x: Shape, low: Shape | None = None, high: Shape | None = None) -> Resolved:
    require_scalar(low, "min")
    require_scalar(high, "max")
    return [x], None


@rule("MatMul")
def matmul(node: Node, a: Shape, b: Shape) -> Resolved:
    """Geometry: (batch shape, m, k, n), where a vector counts as one row or column."""
    require(a and b, "a scalar is not a matrix")
    rows, columns = a[-2:-1], b[-1:] if len(b) > 1 else ()
    inner = b[-2] if len(b) > 1 else b[0]
    require(a[-1] == inner, f"the inner sizes {a[-1]} and {inner} differ")
    batch = broadcast(a[:-2], b[:-2])
    return [batch + rows + columns], (batch, math.prod(rows), inner, math.prod(columns))


@rule("Gemm")
def gemm(node: Node, a: Shape, b: Shape, c: Shape | None = None) -> Resolved:
    """Geometry: as for MatMul, after the transposes. A may be a vector or a batch of matrices."""
    require(a and len(b) == 2, "A must have at least one axis, and B exactly two")
    if node.attributes["transA"]:
        a = a[:-2] + a[-2:][::-1]
    shapes, geometry = matmul(node, a, b[::-1] if node.attributes["transB"] else b)
    require_broadcast(c, shapes[0], "C")
    return shapes, geometry


def _heads(x: Shape, head_size: int) -> Shape:
    """Return [batch, heads, length, head size], whether or not the heads are joined."""
    require(len(x) == (3 if head_size else 4), "Q, K and V have the wrong rank")
    if not head_size:
        return x
    require(x[2] % head_size == 0, f"a width of {x[2]} is not made of heads of {head_size}")
    return x[0], x[2] // head_size, x[1], head_size


@rule("ortcore.Attention")
def attention(node: Node, q: Shape, k: Shape, v: Shape, mask: Shape | None = None) -> Resolved:
    """Geometry: (batch, heads, queries, keys, head size, value head size)."""
    joined = node.attributes["head_size"]
    q, k, v = _heads(q, joined), _heads(k, joined), _heads(v, node.attributes["value_head_size"])
    require(q[3] == k[3], f"the heads of Q and K have sizes {q[3]} and {k[3]}")
    require(len(mask or ()) <= 4, "the mask has more than four axes")
    mask = (1,) * (4 - len(mask or ())) + (mask or ())
    queries, keys = broadcast((q[2], k[2]), mask[2:])
    require(keys == v[2], f"there are {keys} keys but {v[2]} values")
    batch, heads = broadcast(q[:2], k[:2], v[:2], mask[:2])
    shape = (batch, queries, heads * v[3]) if joined else (batch, heads, queries, v[3])
    return [shape], (batch, heads, queries, keys, q[3], v[3])


@rule("Hardmax LogSoftmax LpNormalization Softmax")
def along_axis(node: Node, x: Shape) -> Resolved:
    return [x], axis_of(node.attributes["axis"], len(x))


@rule("CumProd CumSum", resolved=[1])
def cumulative(node: Node, x: Shape, axis: Array) -> Resolved:
    return [x], axis_of(scalar(axis, "axis"), len(x))


@rule("LayerNormalization RMSNormalization", required_outputs=1, fixed_outputs=[1, 2])
def layer_norm(node: Node, x: Shape, scale: Shape, bias: Shape | None = None) -> Resolved:
    """Geometry: the first normalised axis."""
    axis = axis_of(node.attributes["axis"], len(x))
    require_broadcast(scale, x, "the scale")
    require_broadcast(bias, x, "the bias")
    statistics = x[:axis] + (1,) * (len(x) - axis)
    return [x, statistics, statistics], axis


@rule("BatchNormalization InstanceNormalization GroupNormalization LRN", required_outputs=1)
def channel_norm(node: Node, x: Shape, *parameters: Shape) -> Resolved:
    least = {"BatchNormalization": 1, "InstanceNormalization": 3}.get(node.op_type, 2)
    require(len(x) >= least, f"the input must have at least {least} axes")
    channels = x[1:2] or (1,)
    require(
        all(shape == channels for shape in parameters),
        f"each parameter must have shape {list(channels)}, one value for each channel",
    )
    groups = node.attributes.get("num_groups", 1)
    require(
        groups > 0 and channels[0] % groups == 0,
        f"{channels[0]} channels cannot form {groups} groups",
    )
    require(node.attributes.get("size", 1) > 0, "size must be positive")
    return [x, channels, channels], None


def _reduced(node: Node, x: Shape, axes: tuple[int, ...]) -> Shape:
    if node.attributes["keepdims"]:
        return tuple(1 if axis in axes else size for axis, size in enumerate(x))
    return tuple(size for axis, size in enumerate(x) if axis not in axes)


@rule("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean", resolved=[1])
@rule("ReduceMin ReduceProd ReduceSum ReduceSumSquare", resolved=[1])
def reduce(node: Node, x: Shape, axes: Array | None = None) -> Resolved:
    """Geometry: the reduced axes in order, of which there may be none."""
    given = [] if axes is None else integers(axes, "axes")
    if not given and not node.attributes["noop_with_empty_axes"]:
        given = list(range(len(x)))
    # A scalar may be reduced along axis 0 or -1, as in PyTorch and onnxruntime.
    chosen = tuple(sorted({axis_of(axis, len(x) or 1) for axis in given}))[: len(x)]
    return [_reduced(node, x, chosen)], chosen


@rule("ArgMax ArgMin", fixed_outputs=[0])
def arg_reduce(node: Node, x: Shape) -> Resolved:
    axis = axis_of(node.attributes["axis"], len(x))
    require(x[axis], f"axis {axis} has no elements to choose from")
    return [_reduced(node, x, (axis,))], axis


@rule("TopK", resolved=[1], fixed_outputs=[1])
def top_k(node: Node, x: Shape, k: Array) -> Resolved:
    axis, count = axis_of(node.attributes["axis"], len(x)), scalar(k, "K")
    require(0 <= count <= x[axis], f"K is {count}, but axis {axis} has {x[axis]} elements")
    return [replaced(x, axis, count)] * 2, axis
