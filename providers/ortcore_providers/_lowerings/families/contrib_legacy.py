"""The com.microsoft operators that predate their standard ONNX forms."""

from __future__ import annotations

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._lowerings.builder import LoweringBuilder
from ortcore_providers._lowerings.family import Family

FAMILY = Family("com.microsoft.")
_INT64 = ElementType.INT64


@FAMILY.lowers("ExpandDims", strings=True)
def expand_dims(node: Node, build: LoweringBuilder) -> Value:
    axes = build.reshape(build.cast(build.required(1), _INT64), [1])
    return build.add("Unsqueeze", build.required(0), axes)


@FAMILY.lowers("GatherND", strings=True)
def gather(node: Node, build: LoweringBuilder) -> Value:
    return build.add("GatherND", build.required(0), build.cast(build.required(1), _INT64))


@FAMILY.lowers("Pad")
def pad(node: Node, build: LoweringBuilder) -> Value:
    """The pads may be a matrix of one row, and the value a vector of one element."""
    pads, value = build.add("Reshape", build.required(1), [-1]), build.input(2)
    operands = build.required(0), pads, value and build.reshape(value, [])
    return build.add("Pad", *operands, mode=node.attributes.get("mode", "constant"))


@FAMILY.lowers("Range")
def range_(node: Node, build: LoweringBuilder) -> Value:
    delta = build.input(2) or build.constant(1, build.element_type())
    bounds = build.required(0), build.required(1), delta
    return build.add("Range", *(build.reshape(value, []) for value in bounds), stash_type=1)


@FAMILY.lowers("Unique", strings=True)
def unique(node: Node, build: LoweringBuilder) -> list[Value]:
    """It lacks the standard operator's second output, the first index of each value."""
    types = [build.element_type(), _INT64, _INT64, _INT64]
    values, _, *others = build.add_many(4, "Unique", build.required(0), into=types, sorted=0)
    return [values, *others]


@FAMILY.lowers("Trilu", strings=True)
def trilu(node: Node, build: LoweringBuilder) -> Value:
    return build.add("Trilu", *build.inputs, upper=node.attributes.get("upper", 1))


@FAMILY.lowers("GridSample")
def grid_sample(node: Node, build: LoweringBuilder) -> Value:
    settings = {"mode": "bilinear", "padding_mode": "zeros", "align_corners": 0, **node.attributes}
    settings["mode"] = str(settings["mode"]).removeprefix("bi")
    return build.add("GridSample", *build.inputs, **settings)


@FAMILY.lowers("MatMulInteger16")
def multiply_shorts(node: Node, build: LoweringBuilder) -> Value:
    return build.add(
        "MatMul", *(build.cast_like(build.required(n), node.writes[0]) for n in (0, 1))
    )


@FAMILY.lowers("ConvTransposeWithDynamicPads")
def convolve_transposed(node: Node, build: LoweringBuilder) -> Value:
    """A transposed convolution's pads only crop its result, which negative pads can do later."""
    x, weights, pads, bias = build.required(0), build.required(1), build.input(2), build.input(3)
    whole = build.add("ConvTranspose", x, weights, bias, **node.attributes)
    if pads is None or node.attributes.get("auto_pad", "NOTSET") != "NOTSET":
        return whole
    axes = build.slice(build.arange(build.size(build.shape(weights), 0)), 0, 2)
    return build.add("Pad", whole, build.add("Neg", pads), None, axes)
