"""Activations, means and scatters."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.nn import functional

from ortcore_providers import ArrayOperation, ArrayTable, Node
from ortcore_torch._operators.common import Function

OPERATORS = ArrayTable()
_UNARY = {
    "Erf": torch.erf,
    "Reciprocal": torch.reciprocal,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
}


@OPERATORS.operator(*_UNARY)
def unary(op: ArrayOperation) -> Function:
    function: Function = _UNARY[op.node.op_type]
    return function


def _unknown_approximation(node: Node) -> str | None:
    name = node.attributes["approximate"]
    return None if name in ("none", "tanh") else f"the approximation {name!r} is unknown"


@OPERATORS.operator("Gelu", decline=_unknown_approximation)
def gelu(op: ArrayOperation) -> Function:
    return functools.partial(functional.gelu, approximate=op.attributes["approximate"])


@OPERATORS.operator("Swish")
def swish(op: ArrayOperation) -> Function:
    alpha = op.attributes["alpha"]
    return functional.silu if alpha == 1 else lambda x: x * torch.sigmoid(alpha * x)


@OPERATORS.operator("LeakyRelu")
def leaky_relu(op: ArrayOperation) -> Function:
    return functools.partial(functional.leaky_relu, negative_slope=op.attributes["alpha"])


@OPERATORS.operator("Clip")
def clip(op: ArrayOperation) -> Function:
    def compute(x: Any, *bounds: Any) -> Any:
        scalars = [None if bound is None else bound.reshape(()) for bound in bounds]
        return torch.clamp(x, *scalars) if bounds else x

    return compute


@OPERATORS.operator("Softmax")
def softmax(op: ArrayOperation) -> Function:
    """LogSoftmax is left to its lowering, since PyTorch's rounds a result near zero to 0."""
    return functools.partial(torch.softmax, dim=op.geometry)


@OPERATORS.operator("ReduceMean", "GlobalAveragePool")
def mean(op: ArrayOperation) -> Function:
    axes, keep = op.geometry, bool(op.attributes.get("keepdims", 1))
    return (lambda x: x.mean(axes, keep)) if axes else lambda x: x


_REDUCTIONS = {"none": None, "add": "sum", "mul": "prod"}


def _other_reduction(node: Node) -> str | None:
    """On a GPU, PyTorch's amax and amin do not promise to keep a NaN."""
    name = node.attributes["reduction"]
    return None if name in _REDUCTIONS else f"it has no reduction {name!r}"


@OPERATORS.operator("ScatterElements", decline=_other_reduction)
def scatter_elements(op: ArrayOperation) -> Function:
    axis, reduction = op.geometry, _REDUCTIONS[op.attributes["reduction"]]
    if reduction is None:
        return op.with_checked_indices(lambda x, at, new: x.scatter(axis, at, new))
    return op.with_checked_indices(lambda x, at, new: x.scatter_reduce(axis, at, new, reduction))
