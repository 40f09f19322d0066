"""onnxruntime's quantised layers, most of which are a float operator between two conversions."""

from __future__ import annotations

from collections.abc import Callable

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._lowerings.builder import LoweringBuilder
from ortcore_providers._lowerings.families.contrib_layers import embedded
from ortcore_providers._lowerings.family import Family

FAMILY = Family("com.microsoft.")
_CONVERSION = {"axis": 1, "block_size": 0, "output_dtype": 0}
_POOL = {"auto_pad": "NOTSET", "ceil_mode": 0}


def _floats(build: LoweringBuilder, x: Value, scale: int, zero: int) -> Value:
    operands = x, build.required(scale), build.input(zero)
    return build.add("DequantizeLinear", *operands, into=ElementType.FLOAT, **_CONVERSION)


def _dequantized(build: LoweringBuilder, first: int) -> Value:
    """Dequantise input `first`. Its scale and zero point are the next two inputs."""
    return _floats(build, build.required(first), first + 1, first + 2)


def _quantized(node: Node, build: LoweringBuilder, y: Value, first: int) -> Value:
    to = node.writes[0].element_type or ElementType.UINT8
    zero = build.input(first + 1) or build.constant(0, to)
    settings = {**_CONVERSION, "precision": 0, "saturate": 1}
    return build.add("QuantizeLinear", y, build.required(first), zero, into=to, **settings)


def _channels_first(
    build: LoweringBuilder, x: Value, compute: Callable[[Value], Value], *hints: Value
) -> Value:
    """Apply `compute` to an image whose channels may come last. `hints` have the image's rank."""
    if not build.attributes.pop("channels_last", build.op_type == "NhwcMaxPool"):
        return compute(x)
    kernel = build.attributes.get("kernel_shape", ())
    if (rank := max(len(kernel) + 2, *(len(each.shape or ()) for each in (x, *hints)))) < 3:
        raise ValueError("with channels_last, its input must be known to have three axes or more")
    y = compute(build.transpose(x, [0, rank - 1, *range(1, rank - 1)]))
    return build.transpose(y, [0, *range(2, rank), 1])


@FAMILY.lowers("QLinearAdd QLinearMul")
def binary(node: Node, build: LoweringBuilder) -> Value:
    y = build.add(
        node.op_type.removeprefix("QLinear"), _dequantized(build, 0), _dequantized(build, 3)
    )
    return _quantized(node, build, y, 6)


@FAMILY.lowers("QLinearLeakyRelu QLinearSigmoid")
def unary(node: Node, build: LoweringBuilder) -> Value:
    name = node.op_type.removeprefix("QLinear")
    attributes = {"alpha": node.attributes.get("alpha", 0.01)} if name == "LeakyRelu" else {}
    return _quantized(node, build, build.add(name, _dequantized(build, 0), **attributes), 3)


@FAMILY.lowers("QLinearSoftmax")
def softmax(node: Node, build: LoweringBuilder) -> Value:
    x, axis = _dequantized(build, 0), node.attributes.get("axis", -1)
    if node.attributes.get("opset", 13) >= 13:
        y = build.add("Softmax", x, axis=axis)
    else:  # Softmax then ran over all the axes from `axis` on.
        rows = build.add("Softmax", build.add("Flatten", x, axis=axis))
        y = build.add("Reshape", rows, build.shape(x))
    return _quantized(node, build, y, 3)


@FAMILY.lowers("QLinearConcat")
def concat(node: Node, build: LoweringBuilder) -> Value:
    if "axis" not in node.attributes or len(node.inputs) < 3:
        raise ValueError("it needs an axis, and at least one tensor")
    pieces = [_dequantized(build, first) for first in range(2, len(node.inputs), 3)]
    return _quantized(node, build, build.add("Concat", *pieces, axis=node.attributes["axis"]), 0)


@FAMILY.lowers("QLinearWhere")
def where(node: Node, build: LoweringBuilder) -> Value:
    choices = _dequantized(build, 1), _dequantized(build, 4)
    return _quantized(node, build, build.add("Where", build.required(0), *choices), 7)


@FAMILY.lowers("QLinearAveragePool QLinearGlobalAveragePool")
def average_pool(node: Node, build: LoweringBuilder) -> Value:
    name = node.op_type.removeprefix("QLinear")
    defaults = {**_POOL, "count_include_pad": 0} if name == "AveragePool" else {}
    y = _channels_first(
        build, _dequantized(build, 0), lambda x: build.add(name, x, **defaults | build.attributes)
    )
    return _quantized(node, build, y, 3)


@FAMILY.lowers("NhwcMaxPool")
def max_pool(node: Node, build: LoweringBuilder) -> Value:
    settings = {**_POOL, "storage_order": 0, **node.attributes}
    return _channels_first(build, build.required(0), lambda x: build.add("MaxPool", x, **settings))


@FAMILY.lowers("QLinearConv")
def convolution(node: Node, build: LoweringBuilder) -> Value:
    def convolve(x: Value) -> Value:
        settings, to = (
            {"auto_pad": "NOTSET", "group": 1, **build.attributes},
            node.writes[0].element_type,
        )
        return build.add("QLinearConv", x, *build.inputs[1:], into=to, **settings)

    return _channels_first(build, build.required(0), convolve, build.required(3))


@FAMILY.lowers("QEmbedLayerNormalization")
def embed(node: Node, build: LoweringBuilder) -> list[Value]:
    """Only the rows that are looked up are dequantised, so the tables stay 8-bit."""

    def read(index: int, rows: Value | None) -> Value:
        table = build.required(index)
        return _floats(
            build, build.add("Gather", table, rows) if rows else table, index + 6, index + 11
        )

    return embedded(node, build, read)
