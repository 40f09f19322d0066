"""The quantised layers that onnxruntime's optimiser rewrites to have their channels last."""

from __future__ import annotations

from ortcore_cpu._composites import Attributes, Inputs, Parts, Unfit, composite, tensors
from ortcore_cpu._quantized import BYTES
from ortcore_providers import Node, TensorType, Value

_DEFAULTS = {"auto_pad": "NOTSET", "group": 1, "ceil_mode": 0}


def _around(name: str, node: Node, parts: Parts, rank: int) -> None:
    """The steps keep channels last in memory, so for images neither Transpose moves anything."""
    if rank < 3:
        raise Unfit("it must be known to have three axes or more")
    x: Value = parts.value(node.reads[0].element_type)
    parts.add("Transpose", node.inputs[0], into=[x], perm=(0, rank - 1, *range(1, rank - 1)))
    y = parts.add(name, x, *node.inputs[1:], **{**_DEFAULTS, **node.attributes})
    parts.add("Transpose", y, into=node.outputs, perm=(0, *range(2, rank), 1))


def _convolved_type(inputs: Inputs, attributes: Attributes) -> list[TensorType]:
    x, *_, zero = tensors(inputs, *range(8))
    return [TensorType(zero.element_type, x.shape and (None,) * len(x.shape))]


@composite("com.microsoft.QLinearConv", type_rule=_convolved_type, types=BYTES)
def convolve(node: Node, parts: Parts) -> None:
    if not node.attributes.get("channels_last"):
        attributes = {**_DEFAULTS, **node.attributes}
        parts.add("QLinearConv", *node.inputs, into=node.outputs, **attributes)
        return
    ranks = [len(value.shape or ()) for value in (node.reads[0], node.reads[3])]
    _around(
        "QLinearConv", node, parts, max(*ranks, len(node.attributes.get("kernel_shape", ())) + 2)
    )


def _pooled_type(inputs: Inputs, attributes: Attributes) -> list[TensorType]:
    (x,) = tensors(inputs, 0)
    return [TensorType(x.element_type, x.shape and (None,) * len(x.shape))]


@composite("com.microsoft.NhwcMaxPool", type_rule=_pooled_type, types=BYTES)
def max_pool(node: Node, parts: Parts) -> None:
    _around("MaxPool", node, parts, len(node.attributes.get("kernel_shape", ())) + 2)
