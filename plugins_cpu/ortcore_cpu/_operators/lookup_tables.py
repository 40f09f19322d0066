"""Runs an elementwise function of an 8-bit tensor as a lookup in a table of its 256 results."""

from __future__ import annotations

import dataclasses

import numpy as np

from ortcore_cpu._quantized import BYTES
from ortcore_cpu._table import native
from ortcore_providers import Node, Quantized, RewriteContext, Value, rewrite

_LOOK_UP = "ortcore_cpu.LookUp"

# These are functions of their first input alone, once any others are scalar constants.
_FUNCTIONS = (
    *("Abs", "Add", "Celu", "Clip", "Div", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish"),
    *("LeakyRelu", "Log", "Mish", "Mul", "Neg", "Pow", "Reciprocal", "Relu", "Selu", "Sigmoid"),
    *("Softplus", "Softsign", "Sqrt", "Sub", "Swish", "Tanh"),
)

native(_LOOK_UP, types=BYTES)


def _all_values(x: Value, context: RewriteContext) -> Value:
    assert x.element_type is not None
    return context.new_constant(x.name, np.arange(256, dtype=np.uint8).view(x.element_type.dtype))


def _are_scalars(parameters: tuple[Value | None, ...], x: Value) -> bool:
    return all(v is None or (v.shape in ((), (1,)) and v is not x) for v in parameters)


@rewrite("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def absorb_into_table(node: Node, context: RewriteContext) -> list[Node] | None:
    """x * LookUp(x, t) -> LookUp(x, all values * t), as in Swish; likewise +. Exact."""
    for plain, other in ((0, 3), (3, 0)):
        x, look_up = node.input(plain), context.private_producer(node.input(other), _LOOK_UP)
        if x is None or look_up is None or look_up.inputs[0] is not x:
            continue
        if _are_scalars(node.inputs[1:3] + node.inputs[4:], x):
            inputs, table = list(node.inputs), context.new_value(node.writes[0])
            inputs[plain], inputs[other] = _all_values(x, context), look_up.inputs[1]
            return [
                dataclasses.replace(node, inputs=tuple(inputs), outputs=(table,)),
                Node("LookUp", (x, table), node.outputs, {}, "ortcore_cpu"),
            ]
    return None


@rewrite("QuantizeLinear", "com.microsoft.QuantizeLinear")
def tabulate_group(quantize: Node, context: RewriteContext) -> list[Node] | None:
    """QuantizeLinear(f(g(DequantizeLinear(x)))) -> a lookup, for any number of functions. Exact."""
    chain = [quantize]
    while node := context.private_producer(chain[-1].inputs[0], *_FUNCTIONS):
        if not all(v is None or (v.constant and v.shape == ()) for v in node.inputs[1:]):
            return None
        chain.append(node)
    x = Quantized.of(context.producer(chain[-1].inputs[0]))
    y = x and Quantized.of(quantize)
    if not x or not y or not (x.is_bytes() and y.is_bytes()) or x.values.constant is not None:
        return None
    nodes, table = [], _all_values(x.values, context)
    for node in (x.node, *reversed(chain)):
        inputs, table = (table, *node.inputs[1:]), context.new_value(node.writes[0])
        nodes.append(dataclasses.replace(node, inputs=inputs, outputs=(table,)))
    return [*nodes, Node("LookUp", (x.values, table), quantize.outputs, {}, "ortcore_cpu")]
