"""Normalisations."""

from __future__ import annotations

from typing import Any

import torch

from ortcore_providers import ArrayOperation, ArrayTable, Node
from ortcore_torch._operators.common import Function, mixed_types

OPERATORS = ArrayTable()


@OPERATORS.operator("LayerNormalization", "RMSNormalization", decline=mixed_types)
def layer_norm(op: ArrayOperation) -> Function:
    part, epsilon = op.shape[op.geometry :], op.attributes["epsilon"]
    is_rms = op.node.op_type == "RMSNormalization"
    normalize = torch.rms_norm if is_rms else torch.layer_norm
    if all(op.shape_of(value) == part for value in op.node.reads[1:]):
        return lambda x, *parameters: normalize(x, part, *parameters, eps=epsilon)

    def with_broadcast_parameters(x: Any, scale: Any, bias: Any = None) -> Any:
        y = normalize(x, part, eps=epsilon) * scale
        return y if bias is None else y + bias

    return with_broadcast_parameters


@OPERATORS.operator("GroupNormalization", "InstanceNormalization", decline=mixed_types)
def group_norm(op: ArrayOperation) -> Function:
    shape, epsilon = op.shape, op.attributes["epsilon"]
    groups = op.attributes.get("num_groups", shape[1])
    return lambda x, scale, bias: torch.group_norm(x, groups, scale, bias, epsilon)


def _training_or_mixed(node: Node) -> str | None:
    return "it has no training mode" if node.attributes["training_mode"] else mixed_types(node)


@OPERATORS.operator("BatchNormalization", decline=_training_or_mixed)
def batch_norm(op: ArrayOperation) -> Function:
    shape, epsilon = op.shape, op.attributes["epsilon"]
    rows = shape[0], (*shape, 1)[1], -1

    def compute(x: Any, scale: Any, bias: Any, mean: Any, variance: Any) -> Any:
        y = torch.batch_norm(x.reshape(rows), scale, bias, mean, variance, False, 0, epsilon, False)
        return y.reshape(shape)

    return compute
