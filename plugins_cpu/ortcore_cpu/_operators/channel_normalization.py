"""BatchNormalization, InstanceNormalization and GroupNormalization."""

from __future__ import annotations

import numpy as np

from ortcore_cpu._epilogues import ACTIVATIONS, activation_attributes
from ortcore_cpu._lowering import Emitter
from ortcore_cpu._table import numpy_kernel, operator
from ortcore_cpu._types import FLOATS
from ortcore_providers import Array, ElementType, Epilogue, Node, RewriteContext, Value, rewrite

_NORMALIZATIONS = ("BatchNormalization", "InstanceNormalization", "GroupNormalization")


def _inference_only(node: Node) -> str | None:
    if node.attributes.get("training_mode"):
        return "training_mode is set"
    return "only training gives running statistics" if len(node.outputs) > 1 else None


def _training_only(node: Node) -> str | None:
    return None if node.attributes["training_mode"] else "training_mode is not set"


@operator(*_NORMALIZATIONS, types=FLOATS, widen=True, guard=_inference_only)
def normalize(node: Node, emit: Emitter) -> None:
    element_type = node.reads[0].element_type or ElementType.FLOAT
    inputs = [value and emit.cast(value, element_type) for value in node.inputs]
    name = node.op_type.replace("Instance", "Group")
    emit.step(name, inputs, node.outputs, node.attributes)


@numpy_kernel("BatchNormalization", types=FLOATS, widen=True, guard=_training_only)
def train(
    x: Array, *parameters: Array, epsilon: float, momentum: float, **_: int
) -> tuple[Array, ...]:
    channels = x.shape[1] if x.ndim > 1 else 1
    if x.ndim == 0 or any(parameter.shape != (channels,) for parameter in parameters):
        raise ValueError(f"the input must have a batch, and the others the shape [{channels}]")
    scale, bias, old_mean, old_variance = (p.astype(np.float64)[:, None] for p in parameters)
    planes = x.astype(np.float64).reshape(len(x), channels, int(np.prod(x.shape[2:])))
    count = planes.shape[0] * planes.shape[2]
    mean = planes.sum((0, 2))[:, None] / count
    variance = np.square(planes - mean).sum((0, 2))[:, None] / count
    y = (planes - mean) / np.sqrt(variance + epsilon) * scale + bias
    return (
        y.reshape(x.shape),
        (old_mean * momentum + mean * (1 - momentum)).ravel(),
        (old_variance * momentum + variance * (1 - momentum)).ravel(),
    )


@rewrite("Add")
def fuse_group_norm(node: Node, context: RewriteContext) -> Node | None:
    """Reshape(InstanceNormalization(Reshape(x))) * scale + bias -> GroupNormalization(x).

    This is how PyTorch exports it. The Reshapes would take x out of the channels-last layout. If
    each channel is a group, they may have been removed already.
    """
    multiply = context.private_producer(node.inputs[0], "Mul")
    if multiply is None:
        return None
    merge = context.private_producer(multiply.inputs[0], "Reshape")
    norm = context.private_producer((merge or multiply).inputs[0], "InstanceNormalization")
    if norm is None:
        return None
    split = merge and context.private_producer(norm.inputs[0], "Reshape")
    x, ones, zeros = (split or norm).reads[0], norm.reads[1].constant, norm.reads[2].constant
    shape, grouped = context.shape(x), context.shape(norm.inputs[0])
    if not (shape and grouped and ones and zeros) or shape != context.shape(multiply.inputs[0]):
        return None
    if min(len(shape), len(grouped)) < 3 or grouped[0] != shape[0]:
        return None
    channels, groups = shape[1], grouped[1]
    if not (isinstance(channels, int) and isinstance(groups, int) and groups) or channels % groups:
        return None
    if (
        not ones.shape == zeros.shape == (groups,)
        or (ones.numpy() != 1).any()
        or zeros.numpy().any()
    ):
        return None
    by_channel = (channels, *[1] * (len(shape) - 2))
    parameters: list[Value] = []
    for value in (multiply.reads[1], node.reads[1]):
        if value.constant is None or value.constant.shape not in (by_channel, (1, *by_channel)):
            return None
        parameters.append(context.new_constant(value.name, value.constant.numpy().ravel()))
    attributes = {"num_groups": groups, "epsilon": norm.attributes["epsilon"], "stash_type": 1}
    return Node("GroupNormalization", (x, *parameters), node.outputs, attributes)


def _can_fuse(norm: Node) -> bool:
    return not _inference_only(norm) and norm.reads[0].element_type is ElementType.FLOAT


EPILOGUE = Epilogue(_NORMALIZATIONS, ACTIVATIONS, activation_attributes, accepts=_can_fuse)
