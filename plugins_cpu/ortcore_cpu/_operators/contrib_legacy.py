"""The com.microsoft operators that files use from before ONNX had a standard form of each."""

from __future__ import annotations

from ortcore_cpu._composites import Attributes, Inputs, Parts, composite, like_first, size, tensors
from ortcore_cpu._types import FLOATS, MOVABLE, SIGNED
from ortcore_providers import ElementType, Node, TensorType, Value

_INT64 = ElementType.INT64


def _reshaped(parts: Parts, value: Value, *shape: int) -> Value:
    result, sizes = parts.value(value.element_type), parts.constant(shape, _INT64)
    return parts.add("Reshape", value, sizes, into=[result], allowzero=0)


def _cast(parts: Parts, value: Value, to: ElementType | None) -> Value:
    if value.element_type is to:
        return value
    return parts.add("Cast", value, into=[parts.value(to)], to=to, saturate=1, round_mode="up")


def _resized_type(inputs: Inputs, attributes: Attributes) -> list[TensorType]:
    return [TensorType(tensors(inputs, 0, 1)[0].element_type)]


@composite("com.microsoft.ExpandDims", types=MOVABLE, type_rule=_resized_type)
def expand_dims(node: Node, parts: Parts) -> None:
    x, axis = node.reads[:2]
    parts.add("Unsqueeze", x, _reshaped(parts, _cast(parts, axis, _INT64), 1), into=node.outputs)


@composite("com.microsoft.GatherND", types=MOVABLE, type_rule=_resized_type)
def gather(node: Node, parts: Parts) -> None:
    x, indices = node.reads[:2]
    parts.add("GatherND", x, _cast(parts, indices, _INT64), into=node.outputs, batch_dims=0)


@composite("com.microsoft.Pad", type_rule=_resized_type)
def pad(node: Node, parts: Parts) -> None:
    """The pads may be a matrix of one row, and the value a vector of one element."""
    pads, value = _reshaped(parts, node.reads[1], -1), node.input(2)
    inputs = node.inputs[0], pads, value and _reshaped(parts, value)
    parts.add("Pad", *inputs, into=node.outputs, mode=node.attributes.get("mode", "constant"))


def _range_type(inputs: Inputs, attributes: Attributes) -> list[TensorType]:
    return [TensorType(tensors(inputs, 0, 1)[0].element_type, (None,))]


@composite("com.microsoft.Range", types=FLOATS | SIGNED, type_rule=_range_type)
def count(node: Node, parts: Parts) -> None:
    bounds = *node.reads[:2], node.input(2) or parts.constant(1)
    parts.add("Range", *(_reshaped(parts, value) for value in bounds), into=node.outputs)


def _unique_types(inputs: Inputs, attributes: Attributes) -> list[TensorType]:
    (x,) = tensors(inputs, 0)
    return [TensorType(element_type, (None,)) for element_type in (x.element_type, _INT64, _INT64)]


@composite("com.microsoft.Unique", types=MOVABLE, type_rule=_unique_types)
def unique(node: Node, parts: Parts) -> None:
    """It lacks the standard operator's second output, the first index of each value."""
    parts.add("Unique", node.inputs[0], into=(node.outputs[0], None, *node.outputs[1:]), sorted=0)


@composite("com.microsoft.Trilu", types=MOVABLE, type_rule=like_first())
def triangle(node: Node, parts: Parts) -> None:
    parts.add("Trilu", *node.inputs, into=node.outputs, upper=node.attributes.get("upper", 1))


def _sampled_type(inputs: Inputs, attributes: Attributes) -> list[TensorType]:
    x, grid = tensors(inputs, 0, 1)
    return [TensorType(x.element_type, (size(x, 0), size(x, 1), size(grid, 1), size(grid, 2)))]


@composite("com.microsoft.GridSample", type_rule=_sampled_type)
def grid_sample(node: Node, parts: Parts) -> None:
    attributes = {
        "mode": "bilinear",
        "padding_mode": "zeros",
        "align_corners": 0,
        **node.attributes,
    }
    attributes["mode"] = str(attributes["mode"]).removeprefix("bi")
    parts.add("GridSample", *node.inputs, into=node.outputs, **attributes)


_SHORTS = {ElementType.INT16, ElementType.UINT16}


def _sums_type(inputs: Inputs, attributes: Attributes) -> list[TensorType]:
    a, b = (operand.element_type for operand in tensors(inputs, 0, 1))
    if not {a, b} <= _SHORTS:
        raise ValueError(f"A is {a} and B is {b}, but each must be int16 or uint16")
    return [TensorType(ElementType.INT32 if ElementType.INT16 in (a, b) else ElementType.UINT32)]


@composite("com.microsoft.MatMulInteger16", types=_SHORTS, type_rule=_sums_type)
def multiply_shorts(node: Node, parts: Parts) -> None:
    operands = (_cast(parts, value, node.writes[0].element_type) for value in node.reads[:2])
    parts.add("MatMul", *operands, into=node.outputs)


def _transposed_type(inputs: Inputs, attributes: Attributes) -> list[TensorType]:
    x, weights = tensors(inputs, 0, 1)
    return [TensorType(x.element_type, weights.shape and (None,) * len(weights.shape))]


@composite("com.microsoft.ConvTransposeWithDynamicPads", type_rule=_transposed_type)
def convolve_transposed(node: Node, parts: Parts) -> None:
    """A transposed convolution's pads only crop its result, which negative pads can do later."""
    x, weights, pads, bias = map(node.input, range(4))
    settings = {"auto_pad": "NOTSET", "group": 1, **node.attributes}
    if pads is None or settings["auto_pad"] != "NOTSET":
        parts.add("ConvTranspose", x, weights, bias, into=node.outputs, **settings)
        return

    def integers(name: str, *inputs: Value | None, **attributes: int) -> Value:
        return parts.add(name, *inputs, into=[parts.value(_INT64)], **attributes)

    rank = integers("Size", integers("Shape", weights, start=0))
    axes = integers("Range", parts.constant(2, _INT64), rank, parts.constant(1, _INT64))
    whole = parts.add("ConvTranspose", x, weights, bias, **settings)
    parts.add("Pad", whole, integers("Neg", pads), None, axes, into=node.outputs, mode="constant")
