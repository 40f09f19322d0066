"""Softmax, the normalisations, and other operators that keep their input's shape along an axis."""

from __future__ import annotations

from typing import Any

from ortcore_providers._graph.element_types import Array, ElementType
from ortcore_providers._graph.graph import Node
from ortcore_providers._operators import check
from ortcore_providers._operators.rule import Family, Resolved, require, require_at_run
from ortcore_providers._operators.symbolic import Shape, Symbol, may_divide, symbols

FAMILY = Family()


@FAMILY.rule("Hardmax LogCumSumExp LogSoftmax LpNormalization Softmax")
def along_axis(node: Node, x: Shape) -> Resolved:
    return [x], check.axis(node.attributes["axis"], len(x))


@FAMILY.rule("CumProd CumSum", resolved=[1])
def cumulative(node: Node, x: Shape, axis: Array) -> Resolved:
    given = check.scalar(axis, "axis")
    return [x], None if isinstance(given, Symbol) else check.axis(given, len(x))


_STATISTICS: dict[str, Any] = {"required_outputs": 1, "fixed_outputs": [1, 2]}


@FAMILY.rule("LayerNormalization", types=[0, "stash_type"], **_STATISTICS)
@FAMILY.rule("RMSNormalization", types=[1], **_STATISTICS)
def layer_norm(node: Node, x: Shape, scale: Shape, bias: Shape | None = None) -> Resolved:
    axis = check.axis(node.attributes["axis"], len(x))
    check.broadcasts_to(scale, x, "the scale", at_run=True)
    check.broadcasts_to(bias, x, "the bias", at_run=True)
    statistics = x[:axis] + (1,) * (len(x) - axis)
    return [x, statistics, statistics], axis


@FAMILY.rule("SimplifiedLayerNormalization", types=[1, ElementType.FLOAT], partial=True)
def simplified_layer_norm(node: Node, x: Shape, *_: Shape | None) -> Resolved:
    """This is onnxruntime's operator, though it is in ONNX's domain."""
    return [x, symbols(len(x))], None


def _statistics_need_training(node: Node) -> None:
    allowed = node.attributes["training_mode"] or len(node.outputs) == 1
    require(allowed, "it has more than one output, but training_mode is not set")


@FAMILY.rule("GroupNormalization InstanceNormalization LRN", required_outputs=1)
@FAMILY.rule(
    "BatchNormalization", types=[0, 3], validate=_statistics_need_training, required_outputs=1
)
def channel_norm(node: Node, x: Shape, *parameters: Shape) -> Resolved:
    least = {"BatchNormalization": 1, "InstanceNormalization": 3}.get(node.op_type, 2)
    require_at_run(len(x) >= least, f"the input must have at least {least} axes")
    channels, groups = x[1:2] or (1,), node.attributes.get("num_groups", 1)
    name = "with one value for each channel, every parameter"
    for shape in parameters:
        check.shape(shape, channels, name, at_run=node.op_type == "InstanceNormalization")
    fits = may_divide(groups, channels[0])
    require_at_run(fits, f"{channels[0]} channels cannot form {groups} groups")
    require_at_run(node.attributes.get("size", 1) > 0, "size must be positive")
    return [x, channels, channels], None


@FAMILY.rule("MeanVarianceNormalization")
def mean_variance_norm(node: Node, x: Shape) -> Resolved:
    return [x], tuple(sorted({check.axis(axis, len(x)) for axis in node.attributes["axes"]}))
