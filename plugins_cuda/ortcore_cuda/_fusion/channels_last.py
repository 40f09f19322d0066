"""Runs convolutions with the channels last, and keeps them there for as long as possible.

Each convolution is put between two Transposes. The second then sinks through what follows, until
it meets the next convolution's first and the two cancel.
"""

from __future__ import annotations

import dataclasses

from ortcore_cuda._kernels.formulas import OPERATORS
from ortcore_providers import ElementType, Node, Rewrite, RewriteContext, Value, rewrite

_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def _source(value: Value | None, context: RewriteContext) -> Value | None:
    """Return the channels-last tensor that `value` is a transpose of."""
    node = context.producer(value, "Transpose")
    return node.inputs[0] if node and tuple(node.attributes.get("perm", ())) == _TO_FIRST else None


def _sink(node: Node, context: RewriteContext, **changes: object) -> list[Node]:
    """Return `node` with `changes`, working channels-last, and the Transpose of its result."""
    y = context.new_value(node.writes[0])
    moved = dataclasses.replace(node, outputs=(y,), origins=(), **changes)  # type: ignore[arg-type]
    return [moved, Node("Transpose", (y,), node.writes, {"perm": _TO_FIRST})]


def _convolve(use_tf32: bool, node: Node, context: RewriteContext) -> list[Node] | None:
    x, w = node.reads[0], node.inputs[1]
    if w is None or w.constant is None or len(w.constant.shape) != 4 or not w.constant.size:
        return None
    pads = node.attributes.get("pads") or (0,) * 4
    if node.attributes["auto_pad"].startswith("SAME") or pads[:2] != pads[2:]:
        return None  # Only the unfused kernel can pad unevenly.
    # Only tensor cores gain from it. cuDNN's fast engines for exact float32 want channels first.
    is_last = use_tf32 or x.element_type is not ElementType.FLOAT
    attributes = {**node.attributes, "activation": "", "channels_last": is_last}
    if not is_last:
        return [Node("Conv", node.inputs, node.outputs, attributes, "ortcore_cuda")]
    last = context.new_value(x)
    inputs = (last, *node.inputs[1:])
    return [
        Node("Transpose", (x,), (last,), {"perm": _TO_LAST}),
        *_sink(node, context, inputs=inputs, attributes=attributes, domain="ortcore_cuda"),
    ]


@rewrite(*OPERATORS)
def sink_through_elementwise(node: Node, context: RewriteContext) -> list[Node] | None:
    sources = {value: _source(value, context) for value in node.reads}
    others = [value for value, source in sources.items() if source is None]
    if len(others) == len(sources) or not all(map(_is_scalar, others)):
        return None
    inputs = tuple(value and (sources[value] or value) for value in node.inputs)
    return _sink(node, context, inputs=inputs)


def _is_scalar(value: Value) -> bool:
    return value.constant is not None and value.constant.shape in ((), (1,))


@rewrite("MaxPool", "AveragePool")
def sink_through_pool(node: Node, context: RewriteContext) -> list[Node] | None:
    if (source := _source(node.inputs[0], context)) is None or len(node.writes) != 1:
        return None
    return _sink(node, context, inputs=(source,), domain="ortcore_cuda")


@rewrite("Concat")
def sink_through_concat(node: Node, context: RewriteContext) -> list[Node] | None:
    sources = tuple(_source(value, context) for value in node.inputs)
    if None in sources or not -4 <= (axis := node.attributes["axis"]) < 4:
        return None
    return _sink(node, context, inputs=sources, attributes={"axis": _TO_FIRST[axis]})


@rewrite("GlobalAveragePool")
def average_channels_last(node: Node, context: RewriteContext) -> list[Node] | None:
    if (source := _source(node.inputs[0], context)) is None:
        return None
    build = context.builder(node)
    mean = build.add("ReduceMean", source, [1, 2], keepdims=0, noop_with_empty_axes=0)
    build.become("Unsqueeze", mean, [2, 3])
    return build.nodes


def convolution_rule(use_tf32: bool) -> Rewrite:
    """Return the rule that turns a 2-D Conv with constant weights into `ortcore_cuda.Conv`."""

    @rewrite("Conv")
    def convolve(node: Node, context: RewriteContext) -> list[Node] | None:
        return _convolve(use_tf32, node, context)

    return convolve
