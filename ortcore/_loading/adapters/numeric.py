"""Upgrades arithmetic operators whose meaning or types changed."""

from __future__ import annotations

import numpy as np

from ortcore._loading.adapters.upgrader import Outputs, Upgrader, adapter
from ortcore_providers import ElementType, Value


@adapter("Softmax", "LogSoftmax", "Hardmax", before=13)
def over_trailing_axes(node: Upgrader) -> Outputs | None:
    """These worked on all the axes from `axis` on, taken as one."""
    x, axis = node.required(0), node.attributes["axis"]
    if axis == -1:
        return None
    if x.shape is not None:
        if not -len(x.shape) <= axis < len(x.shape) and node.builder.strict:
            raise node.invalid(f"has axis {axis}, out of range for rank {len(x.shape)}")
        if x.shape[axis:] and all(size == 1 for size in x.shape[axis:][1:]):
            return None
    rows = node.add(node.op_type, node.add("Flatten", x, axis=axis), axis=-1)
    return node.become("Reshape", rows, node.add("Shape", x), allowzero=1)


@adapter("Erf", before=13)
@adapter("ReduceLogSum", "ReduceLogSumExp", before=28)
def of_integers(node: Upgrader) -> Outputs | None:
    """These took integers, and truncated the result."""
    element_type = node.element_type()
    if element_type.dtype.kind not in "iu":
        return None
    real = node.add("Cast", node.inputs[0], to=int(ElementType.DOUBLE))
    result = node.add(node.op_type, real, *node.inputs[1:], **node.attributes)
    return node.become("Cast", result, to=int(element_type))


@adapter("HammingWindow", before=29)
def hamming_window(node: Upgrader) -> None:
    """The coefficients were fixed, at values other than the later defaults."""
    node.attributes.update(alpha=float(np.float32(25 / 46)), beta=float(np.float32(21 / 46)))


@adapter("GroupNormalization", before=21)
def group_normalization(node: Upgrader) -> None:
    """The scale and bias had an entry for each group, not for each channel."""
    x, groups = node.required(0), node.attributes["num_groups"]
    if groups < 1:
        raise node.invalid(f"has num_groups={groups}; expected at least 1")
    if x.shape and len(x.shape) > 1 and isinstance(x.shape[1], int):
        repeats = node.constant([x.shape[1] // groups])
    else:
        repeats = node.add("Div", node.add("Shape", x, start=1, end=2), [groups])
    for index in (1, 2):
        column = node.add("Reshape", node.inputs[index], [groups, 1])
        node.inputs[index] = _flat(node, node.add("Expand", column, repeats))
    if x.element_type is ElementType.DOUBLE:
        node.attributes["stash_type"] = int(ElementType.DOUBLE)


@adapter("BatchNormalization", before=14)
def batch_normalization(node: Upgrader) -> Outputs | None:
    """Training was shown by the number of outputs. With spatial=0, each position had statistics."""
    x, *parameters = map(node.required, range(5))
    spatial = node.attributes.pop("spatial", 1)
    training = node.attributes["training_mode"] = int(len(node.outputs) > 1)
    if spatial and len(node.outputs) <= 3:
        return None
    shape = node.add("Shape", x)
    inputs = [x, *parameters]
    if not spatial:
        inputs = [node.add("Flatten", x), *(_flat(node, value) for value in parameters)]
    y, *statistics = node.add_many(3 if training else 1, node.op_type, *inputs, **node.attributes)
    if len(node.outputs) > 3:
        statistics += _saved_statistics(node, inputs[0])
    if spatial:
        return [y, *statistics]
    like = node.add("Shape", parameters[0])
    statistics = [node.add("Reshape", value, like) for value in statistics]
    return [node.add("Reshape", y, shape, allowzero=1), *statistics]


@adapter("BatchNormalization")
def running_statistics(node: Upgrader) -> None:
    """In training there are always three outputs."""
    if node.attributes["training_mode"]:
        node.outputs = [value or node.value() for value in [*node.outputs, None, None][:3]]


def _saved_statistics(node: Upgrader, x: Value) -> list[Value]:
    """Return the batch's mean and inverse deviation, which is what runtimes call saved_var."""
    x, axes = node.add("Reshape", x, [0, 0, -1]), node.constant([0, 2])
    mean = node.add("ReduceMean", x, axes)
    centred = node.add("Sub", x, mean)
    variance = node.add("ReduceMean", node.add("Mul", centred, centred), axes, keepdims=0)
    deviation = node.add("Sqrt", node.add("Add", variance, node.attributes["epsilon"]))
    return [_flat(node, mean), node.add("Reciprocal", deviation)]


def _flat(node: Upgrader, value: Value) -> Value:
    return node.add("Reshape", value, [-1])
