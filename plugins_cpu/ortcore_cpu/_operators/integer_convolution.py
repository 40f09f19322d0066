"""ConvInteger and QLinearConv.

`ortcore_cpu.IntegerConv` has QLinearConv's inputs, but its bias may be float32, and so may its
result, which then has no scale.
"""

from __future__ import annotations

import math

from ortcore_cpu._integer_weights import packed_matrices
from ortcore_cpu._lowering import Emitter
from ortcore_cpu._quantized import BYTES
from ortcore_cpu._table import operator
from ortcore_providers import Node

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
