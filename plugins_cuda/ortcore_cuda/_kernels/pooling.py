"""Maximum and average pools, with the channels second or last."""

from __future__ import annotations

from typing import Any

from ortcore_cuda._kernels.launch import C_TYPES, Launch, Shape, Step, index_type, planned
from ortcore_providers import Call, Node, Tensor, Window, shape_rule


def channels_first(shape: Shape) -> Shape:
    if len(shape) != 4:
        raise ValueError(f"an image must have 4 axes, not {len(shape)}")
    return shape[0], shape[3], shape[1], shape[2]


def channels_last(shape: Shape) -> Shape:
    return shape[0], *shape[2:], shape[1]


def _unusual(node: Node) -> str | None:
    if len(node.attributes["kernel_shape"]) > 3:
        return "the kernel pools at most three axes"
    # ONNX's own tests count what lies beyond the padding; onnxruntime and PyTorch do not.
    if node.attributes["ceil_mode"] and node.attributes.get("count_include_pad"):
        return "runtimes disagree on the divisor under both ceil_mode and count_include_pad"
    return None


def _channels_last_rule(node: Node, x: Shape) -> Any:
    shapes, window = shape_rule("MaxPool")(node, channels_first(x))
    return [channels_last(shapes[0])], window


@planned("MaxPool", "AveragePool", decline=_unusual)
@planned("ortcore_cuda.MaxPool", "ortcore_cuda.AveragePool", rule=_channels_last_rule)
def pool(call: Call[Window], x: Tensor) -> Step:
    window = call.geometry
    y, is_last = call.output, bool(call.node.domain)
    spatial = slice(1, -1) if is_last else slice(2, None)
    parts = window.kernel, window.strides, window.dilations, window.before
    axes = list(zip(x.shape[spatial], y.shape[spatial], *parts, strict=True))
    axes = [(1, 1, 1, 1, 1, 0)] * (3 - len(axes)) + axes
    words = [y.size, x.shape[-1] if is_last else 1, call.attributes.get("count_include_pad", 0)]
    words += [word for axis in axes for word in axis]
    average = int(call.node.op_type == "AveragePool")
    kernel = f"Pool<{C_TYPES[x.element_type]}, {index_type(y.size)}, {average}>"
    launch = Launch(call, "pooling", kernel, 2, words, y.size)
    return lambda call, x, y, *omitted: launch(call, x, y)
