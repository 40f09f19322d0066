"""Upgrades pooling, convolution and resampling operators, whose conventions changed."""

from __future__ import annotations

from typing import Any

from ortcore._loading.adapters.upgrader import Outputs, Upgrader, adapter
from ortcore_providers import ElementType, Value

_MODES = {"bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}
# tf_half_pixel_for_nn is half_pixel plus one half, so a different rounding mode makes up for it.
_SHIFTED_ROUNDING = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}


@adapter("AveragePool", "LpPool", "MaxPool", "Conv", "ConvInteger", "ConvTranspose", "QLinearConv")
def automatic_padding(node: Upgrader) -> None:
    """ONNX forbids `pads` beside `auto_pad`. Exporters write both, and then `auto_pad` wins."""
    if node.attributes["auto_pad"] in ("", "NOTSET"):
        node.attributes["auto_pad"] = "NOTSET"
    else:
        node.attributes.pop("pads", None)


@adapter("Upsample")
def upsample(node: Upgrader) -> Outputs:
    node.move_to_input("scales", 1, ElementType.FLOAT)
    return node.become("Resize", node.inputs[0], None, node.inputs[1], **_asymmetric(node, "floor"))


@adapter("Resize", before=11)
def resize_by_scales(node: Upgrader) -> Outputs:
    """Mode nearest rounded down on an axis that grows, and up on one that shrinks."""
    x, scales = node.required(0), node.required(1)
    grows = shrinks = node.attributes["mode"] == "nearest"
    if grows and scales.constant and node.element_type(1) is ElementType.FLOAT:
        factors = scales.constant.numpy()
        grows, shrinks = (factors > 1).any(), (factors < 1).any()
    if grows and shrinks:
        one = node.constant(1, ElementType.FLOAT)
        x = node.add("Resize", x, None, node.add("Min", scales, one), **_asymmetric(node, "ceil"))
        scales, shrinks = node.add("Max", scales, one), False
    return node.become(
        "Resize", x, None, scales, **_asymmetric(node, "ceil" if shrinks else "floor")
    )


@adapter("Resize")
def resize_operands(node: Upgrader) -> Outputs | None:
    """Empty tensors stood for omitted inputs. A withdrawn mode is replaced where it can be."""
    for index, value in enumerate(node.inputs[1:], 1):
        if value is not None and value.shape == (0,):
            node.inputs[index] = None
    scales, sizes = [*node.inputs, None, None, None][2:4]
    if sizes and scales and not _has_known_length(scales):
        node.inputs[2] = None
    attributes = node.attributes
    coordinates = attributes["coordinate_transformation_mode"]
    if coordinates != "tf_crop_and_resize" and len(node.inputs) > 1:
        node.inputs[1] = None  # Only that mode reads `roi`.
    if attributes["mode"] != "nearest" and not attributes["nearest_mode"]:
        del attributes["nearest_mode"]
    if attributes.get("nearest_mode") == "":
        return _round_by_direction(node)
    rounding = _SHIFTED_ROUNDING.get(attributes.get("nearest_mode", ""))
    if coordinates == "tf_half_pixel_for_nn" and attributes["mode"] == "nearest" and rounding:
        attributes.update(coordinate_transformation_mode="half_pixel", nearest_mode=rounding)
    return None


def _round_by_direction(node: Upgrader) -> Outputs:
    """In onnxruntime, an empty `nearest_mode` rounds as opset 10 did. Shrink first, then grow."""
    attributes = node.attributes
    crops = attributes["coordinate_transformation_mode"] == "tf_crop_and_resize"
    x, (scales, sizes) = node.required(0), [*node.inputs, None, None, None][2:4]
    if crops or attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise node.invalid("has an empty nearest_mode, but needs one to crop or keep its aspect")
    down, up = ({**attributes, "nearest_mode": rounding} for rounding in ("floor", "ceil"))
    if sizes is None:
        scales, one = node.required(2), node.constant(1, ElementType.FLOAT)
        x = node.add("Resize", x, None, node.add("Min", scales, one), **up)
        return node.become("Resize", x, None, node.add("Max", scales, one), **down)
    old = node.add("Shape", x)
    if axes := attributes.get("axes"):
        old = node.add("Gather", old, axes)
    x = node.add("Resize", x, None, None, node.add("Min", sizes, old), **up)
    return node.become("Resize", x, None, None, sizes, **down)


@adapter("GridSample", before=20)
def grid_sample(node: Upgrader) -> None:
    node.attributes["mode"] = _MODES.get(node.attributes["mode"], node.attributes["mode"])


@adapter("RoiAlign", before=16)
def roi_align(node: Upgrader) -> None:
    node.attributes["coordinate_transformation_mode"] = "output_half_pixel"


def _asymmetric(node: Upgrader, rounding: str) -> dict[str, Any]:
    return {
        "mode": _MODES.get(node.attributes["mode"], node.attributes["mode"]),
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": rounding,
    }


def _has_known_length(value: Value) -> bool:
    return value.shape == () or [type(size) for size in value.shape or ()] == [int]
