"""ConvInteger and QLinearConv."""

from __future__ import annotations

import math

from ortcore_cpu._integer_weights import packed_matrices
from ortcore_cpu._lowering import Emitter
from ortcore_cpu._quantized import BYTES
from ortcore_cpu._table import operator
from ortcore_providers import Node


@operator("ConvInteger", "QLinearConv", types=BYTES)
def convolve(node: Node, emit: Emitter) -> None:
    inputs = list(node.inputs)
    if node.op_type == "ConvInteger":
        x, weights, x_zero, weights_zero = map(node.input, range(4))
        inputs = [x, None, x_zero, weights, None, weights_zero]
    weights, groups = inputs[3], node.attributes["group"]
    assert weights is not None
    settings = {"to": node.writes[0].element_type, "weight_type": weights.element_type}
    attributes = {**node.attributes, **settings}
    shape = () if weights.constant is None else weights.constant.shape
    is_valid = len(shape) > 2 and 0 not in shape and groups > 0 and shape[0] % groups == 0
    if is_valid and shape[:2] != (groups, 1):  # Depthwise filters are read as they are.
        depth, columns = math.prod(shape[1:]), shape[0] // groups
        inputs[3] = packed_matrices(weights, groups, depth, columns, 1, emit)
        attributes["packed_shape"] = shape
    emit.step("IntegerConv", inputs, node.outputs, attributes)
