"""The com.microsoft operators that predate their standard ONNX forms."""

from __future__ import annotations

from ortcore_cpu._composites import composite
from ortcore_cpu._types import FLOATS, MOVABLE, SIGNED
from ortcore_providers import ElementType, Node, NodeBuilder, Value

_INT64 = ElementType.INT64


def _reshaped(build: NodeBuilder, value: Value, *shape: int) -> Value:
    return build.add("Reshape", value, shape, allowzero=0)


@composite("com.microsoft.ExpandDims", types=MOVABLE)
def expand_dims(node: Node, build: NodeBuilder) -> None:
    x, axis = map(build.required, (0, 1))
    build.become("Unsqueeze", x, _reshaped(build, build.cast(axis, _INT64), 1))


@composite("com.microsoft.GatherND", types=MOVABLE)
def gather(node: Node, build: NodeBuilder) -> None:
    x, indices = map(build.required, (0, 1))
    build.become("GatherND", x, build.cast(indices, _INT64), batch_dims=0)


@composite("com.microsoft.Pad")
def pad(node: Node, build: NodeBuilder) -> None:
    """The pads may be a matrix of one row, and the value a vector of one element."""
    pads, value = _reshaped(build, build.required(1), -1), node.input(2)
    inputs = node.inputs[0], pads, value and _reshaped(build, value)
    build.become("Pad", *inputs, mode=node.attributes.get("mode", "constant"))


@composite("com.microsoft.Range", types=FLOATS | SIGNED)
def range_(node: Node, build: NodeBuilder) -> None:
    delta = node.input(2) or build.constant(1, build.element_type())
    bounds = build.required(0), build.required(1), delta
    build.become("Range", *(_reshaped(build, value) for value in bounds))


@composite("com.microsoft.Unique", types=MOVABLE)
def unique(node: Node, build: NodeBuilder) -> None:
    """It lacks the standard operator's second output, the first index of each value."""
    build.add("Unique", node.inputs[0], into=(node.outputs[0], None, *node.outputs[1:]), sorted=0)


@composite("com.microsoft.Trilu", types=MOVABLE)
def trilu(node: Node, build: NodeBuilder) -> None:
    build.become("Trilu", *node.inputs, upper=node.attributes.get("upper", 1))


@composite("com.microsoft.GridSample")
def grid_sample(node: Node, build: NodeBuilder) -> None:
    attributes = {
        "mode": "bilinear",
        "padding_mode": "zeros",
        "align_corners": 0,
        **node.attributes,
    }
    attributes["mode"] = str(attributes["mode"]).removeprefix("bi")
    build.become("GridSample", *node.inputs, **attributes)


_SHORTS = {ElementType.INT16, ElementType.UINT16}


@composite("com.microsoft.MatMulInteger16", types=_SHORTS)
def multiply_shorts(node: Node, build: NodeBuilder) -> None:
    sum_type = node.writes[0].element_type or ElementType.INT32
    operands = (build.cast(build.required(index), sum_type) for index in (0, 1))
    build.become("MatMul", *operands)


@composite("com.microsoft.ConvTransposeWithDynamicPads")
def convolve_transposed(node: Node, build: NodeBuilder) -> None:
    """A transposed convolution's pads only crop its result, which negative pads can do later."""
    x, weights, pads, bias = map(node.input, range(4))
    settings = {"auto_pad": "NOTSET", "group": 1, **node.attributes}
    if pads is None or settings["auto_pad"] != "NOTSET":
        build.become("ConvTranspose", x, weights, bias, **settings)
        return
    rank = build.add("Size", build.add("Shape", weights, start=0))
    axes = build.add("Range", 2, rank, 1)
    whole = build.add("ConvTranspose", x, weights, bias, **settings)
    build.become("Pad", whole, build.add("Neg", pads), None, axes, mode="constant")
