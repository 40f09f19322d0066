"""ConvInteger and QLinearConv.

`ortcore_cpu.IntegerConv` has QLinearConv's inputs, but its bias may be float32, and so may its
result, which then has no scale. Five more inputs may follow the bias: a tensor that is added to the
result as QLinearAdd would, its scale and zero point, and those of the sum.
"""

from __future__ import annotations

import math

from ortcore_cpu._integer_weights import packed_matrices
from ortcore_cpu._lowering import Emitter
from ortcore_cpu._quantized import BYTES
from ortcore_cpu._table import operator
from ortcore_providers import Node, RewriteContext, rewrite

INTEGER_CONV = "ortcore_cpu.IntegerConv"


@operator("ConvInteger", "QLinearConv", INTEGER_CONV, types=BYTES)
def convolve(node: Node, emit: Emitter) -> None:
    inputs = list(node.inputs)
    if node.op_type == "ConvInteger":
        x, weights, x_zero, weights_zero = map(node.input, range(4))
        inputs = [x, None, x_zero, weights, None, weights_zero]
    weights, groups = inputs[3], node.attributes["group"]
    assert weights is not None
    settings = {"to": node.writes[0].element_type, "weight_type": weights.element_type}
    # The step's `Runs` says why taps are joined.
    joins_taps = groups == 1 and (node.attributes.get("dilations") or [1])[-1] == 1
    attributes = {**node.attributes, **settings, "joins_taps": int(joins_taps)}
    shape = () if weights.constant is None else weights.constant.shape
    is_valid = len(shape) > 2 and 0 not in shape and groups > 0 and shape[0] % groups == 0
    if is_valid:
        depth, run_length = math.prod(shape[1:]), shape[1] * (shape[-1] if joins_taps else 1)
        if shape[:2] == (groups, 1):  # Depthwise filters are all the columns of one matrix.
            groups, run_length = 1, depth
        columns = shape[0] // groups
        inputs[3] = packed_matrices(weights, groups, depth, columns, 1, emit, run_length)
        attributes["packed_shape"] = shape
    emit.step("IntegerConv", inputs, node.outputs, attributes)


@rewrite("com.microsoft.QLinearAdd")
def absorb_addend(add: Node, context: RewriteContext) -> Node | None:
    """QLinearAdd(a quantised convolution, a tensor of the same shape) -> one IntegerConv."""

    def number(node: Node, index: int) -> float | None:
        value = node.input(index)
        return 0 if value is None else context.scalar(value, add.inputs[0])

    if any(number(add, index) is None for index in (1, 2, 4, 5, 6, 7)):
        return None
    for own, other in ((0, 3), (3, 0)):
        result, addend = add.inputs[own], add.inputs[other]
        conv = context.private_producer(result, "QLinearConv", INTEGER_CONV)
        shape = context.shape(result)
        if conv is None or len(conv.inputs) > 9 or result is addend or not shape:
            continue
        written = [number(conv, index) for index in (6, 7)]
        read = [number(add, own + offset) for offset in (1, 2)]
        if shape == context.shape(addend) and written == read:
            inputs = (
                *map(conv.input, range(9)),
                *map(add.input, (other, other + 1, other + 2, 6, 7)),
            )
            return Node("IntegerConv", inputs, add.outputs, conv.attributes, "ortcore_cpu")
    return None
