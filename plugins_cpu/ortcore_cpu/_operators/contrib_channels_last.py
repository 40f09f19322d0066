"""The quantised layers that onnxruntime's optimiser rewrites to have their channels last."""

from __future__ import annotations

from ortcore_cpu._composites import composite
from ortcore_cpu._quantized import BYTES
from ortcore_providers import Node, NodeBuilder

_DEFAULTS = {"auto_pad": "NOTSET", "group": 1, "ceil_mode": 0}


def _between_transposes(name: str, node: Node, build: NodeBuilder, rank: int) -> None:
    """The steps keep channels last in memory, so for images neither Transpose moves anything."""
    if rank < 3:
        raise ValueError("it must be known to have three axes or more")
    x = build.add("Transpose", node.inputs[0], perm=(0, rank - 1, *range(1, rank - 1)))
    attributes = {**_DEFAULTS, **node.attributes}
    y = build.add(name, x, *node.inputs[1:], into=node.writes[0].element_type, **attributes)
    build.become("Transpose", y, perm=(0, *range(2, rank), 1))


@composite("com.microsoft.QLinearConv", types=BYTES)
def convolve(node: Node, build: NodeBuilder) -> None:
    if not node.attributes.get("channels_last"):
        attributes = {**_DEFAULTS, **node.attributes}
        build.become("QLinearConv", *node.inputs, **attributes)
        return
    ranks = [len(build.required(index).shape or ()) for index in (0, 3)]
    _between_transposes(
        "QLinearConv", node, build, max(*ranks, len(node.attributes.get("kernel_shape", ())) + 2)
    )


@composite("com.microsoft.NhwcMaxPool", types=BYTES)
def max_pool(node: Node, build: NodeBuilder) -> None:
    _between_transposes("MaxPool", node, build, len(node.attributes.get("kernel_shape", ())) + 2)
