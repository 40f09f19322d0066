"""Schemas of the operators that onnxruntime runs in ONNX's domain, but that ONNX does not define.

Most were experimental until opset 10. `adapters.withdrawn` rewrites each as standard operators.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnx import helper
from onnx.defs import OpSchema

from ortcore._loading.opsets.schemas import Schema

_FLOAT, _FLOATS, _INTS = OpSchema.AttrType.FLOAT, OpSchema.AttrType.FLOATS, OpSchema.AttrType.INTS


class _Definition(NamedTuple):
    defaults: Mapping[str, float] = {}
    required: Mapping[str, OpSchema.AttrType] = {}
    optional: Mapping[str, OpSchema.AttrType] = {}
    inputs: Sequence[str] = ("input",)
    optional_inputs: Sequence[str] = ()


_DEFINITIONS = {
    "Affine": _Definition({"alpha": 1.0, "beta": 0.0}),
    "Crop": _Definition(required={"border": _INTS}, optional={"scale": _INTS}),
    "DynamicSlice": _Definition(inputs=("data", "starts", "ends"), optional_inputs=("axes",)),
    "ImageScaler": _Definition({"scale": 1.0}, optional={"bias": _FLOATS}),
    "MeanVarianceNormalization": _Definition({"across_channels": 0, "normalize_variance": 1}),
    "MemcpyFromHost": _Definition(),
    "MemcpyToHost": _Definition(),
    "ParametricSoftplus": _Definition(required={"alpha": _FLOAT, "beta": _FLOAT}),
    "Scale": _Definition({"scale": 1.0}),
    "ScaledTanh": _Definition(required={"alpha": _FLOAT, "beta": _FLOAT}),
}


def find(operator: str) -> Schema | None:
    """Return an operator's only version. Its types are checked on the nodes that replace it."""
    return _operator(operator) if operator in _DEFINITIONS else None


@functools.cache
def _operator(op_type: str) -> Schema:
    defaults, required, optional, inputs, optional_inputs = _DEFINITIONS[op_type]
    formal, omissible = OpSchema.FormalParameter, OpSchema.FormalParameterOption.Optional
    schema = OpSchema(
        op_type,
        "",
        1,
        inputs=[formal(name, "T") for name in inputs]
        + [formal(name, "T", param_option=omissible) for name in optional_inputs],
        outputs=[formal("output", "T")],
        type_constraints=[("T", ["tensor(float)"], "")],
        attributes=[
            *(OpSchema.Attribute(k, helper.make_attribute(k, v)) for k, v in defaults.items()),
            *(OpSchema.Attribute(k, kind) for k, kind in required.items()),
            *(OpSchema.Attribute(k, kind, required=False) for k, kind in optional.items()),
        ],
    )
    return Schema(schema)
