"""Replaces operators that ONNX withdrew, or changed when it made them standard."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ortcore._loading.adapters.upgrader import Outputs, Upgrader, adapter
from ortcore_providers import Value

_TO_THE_END = 2**63 - 1


@adapter("Affine")
def affine(node: Upgrader) -> Outputs:
    """alpha * x + beta."""
    scaled = node.add("Mul", node.inputs[0], _coefficient(node, "alpha"))
    return node.become("Add", scaled, _coefficient(node, "beta"))


@adapter("Scale")
def scale(node: Upgrader) -> Outputs:
    return node.become("Mul", node.inputs[0], _coefficient(node, "scale"))


@adapter("ImageScaler")
def image_scaler(node: Upgrader) -> Outputs | None:
    """scale * x + bias, with a bias for each channel of [N, C, H, W]."""
    if not node.attributes.get("bias"):
        return scale(node)
    scaled = node.add("Mul", node.inputs[0], _coefficient(node, "scale"))
    return node.become("Add", scaled, _coefficient(node, "bias", (-1, 1, 1)))


@adapter("ParametricSoftplus", "ScaledTanh")
def scaled_activation(node: Upgrader) -> Outputs:
    """alpha * f(beta * x)."""
    function = "Tanh" if node.op_type == "ScaledTanh" else "Softplus"
    inner = node.add(function, node.add("Mul", node.inputs[0], _coefficient(node, "beta")))
    return node.become("Mul", inner, _coefficient(node, "alpha"))


@adapter("Crop")
def crop(node: Upgrader) -> Outputs:
    """`border` is left, top, right and bottom. `scale` is a height and width to keep instead."""
    border, size = node.attributes["border"], node.attributes.get("scale", ())
    if len(border) != 4 or len(size) not in (0, 2) or min(border) < 0 or min(size, default=1) < 1:
        raise node.invalid(
            f"has border {list(border)} and scale {list(size)}; expected four margins, and no "
            "scale or two positive sizes"
        )
    left, top, right, bottom = border
    ends = [-bottom or _TO_THE_END, -right or _TO_THE_END]
    if size:
        ends = [min(top + size[0], _TO_THE_END), min(left + size[1], _TO_THE_END)]
    operands = node.inputs[0], [top, left], ends, [2, 3]
    if not size:
        return node.become("Slice", *operands)
    # Slice would silently return a smaller crop of a small image. The Reshape fails instead.
    return node.become("Reshape", node.add("Slice", *operands), [0, 0, *size])


@adapter("DynamicSlice")
def dynamic_slice(node: Upgrader) -> Outputs:
    return node.become("Slice", *node.inputs)


@adapter("MemcpyFromHost", "MemcpyToHost")
def copy(node: Upgrader) -> Outputs:
    """onnxruntime saves these in a model that it has optimised for a GPU."""
    return node.become("Identity", *node.inputs)


@adapter("MeanVarianceNormalization", before=9)
def mean_variance_normalization(node: Upgrader) -> Outputs:
    """Flags chose the axes of [N, C, H, W], and whether to divide by the deviation."""
    x, axes = node.inputs[0], (0, 1, 2, 3) if node.attributes["across_channels"] else (0, 2, 3)
    if node.attributes["normalize_variance"]:
        return node.become(node.op_type, x, axes=axes)
    return node.become("Sub", x, node.add("ReduceMean", x, axes))


def _coefficient(node: Upgrader, name: str, shape: Sequence[int] = ()) -> Value:
    element_type = node.element_type()
    if "float" not in str(element_type):
        raise node.invalid(f"is given {element_type}, but takes floating-point numbers")
    return node.constant(np.reshape(node.attributes[name], shape), element_type)
