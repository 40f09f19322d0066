"""BatchNormalization, InstanceNormalization and GroupNormalization."""

from __future__ import annotations

import numpy as np

from ortcore_cpu._epilogues import ACTIVATIONS, activation_attributes
from ortcore_cpu._lowering import Emitter
from ortcore_cpu._table import numpy_kernel, operator
from ortcore_cpu._types import FLOATS
from ortcore_providers import Array, ElementType, Epilogue, Node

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


def _can_fuse(norm: Node) -> bool:
    return not _inference_only(norm) and norm.reads[0].element_type is ElementType.FLOAT


EPILOGUE = Epilogue(_NORMALIZATIONS, ACTIVATIONS, activation_attributes, accepts=_can_fuse)
