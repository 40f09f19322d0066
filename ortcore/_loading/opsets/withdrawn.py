"""Schemas of the operators that onnxruntime runs in ONNX's domain, but that ONNX does not define.

Most were experimental until opset 10. `adapters.withdrawn` rewrites each as standard operators.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ortcore_providers._for_core import Schema


def _schema(
    defaults: Mapping[str, float] = {},
    required: Mapping[str, str] = {},
    optional: Mapping[str, str] = {},
    inputs: Sequence[str] = ("input",),
    optional_inputs: Sequence[str] = (),
) -> Schema:
    kinds = {name: type(value).__name__.upper() for name, value in defaults.items()}
    return Schema(
        1,
        inputs=[(name, "T", "single") for name in inputs]
        + [(name, "T", "optional") for name in optional_inputs],
        outputs=[("output", "T", "single")],
        counts=(len(inputs), len(inputs) + len(optional_inputs), 1, 1),
        types={"T": "float"},
        kinds={**kinds, **required, **optional},
        defaults=defaults,
        required=list(required),
    )


SCHEMAS = {
    "Affine": _schema({"alpha": 1.0, "beta": 0.0}),
    "Crop": _schema(required={"border": "INTS"}, optional={"scale": "INTS"}),
    "DynamicSlice": _schema(inputs=("data", "starts", "ends"), optional_inputs=("axes",)),
    "ImageScaler": _schema({"scale": 1.0}, optional={"bias": "FLOATS"}),
    "MeanVarianceNormalization": _schema({"across_channels": 0, "normalize_variance": 1}),
    "MemcpyFromHost": _schema(),
    "MemcpyToHost": _schema(),
    "ParametricSoftplus": _schema(required={"alpha": "FLOAT", "beta": "FLOAT"}),
    "Scale": _schema({"scale": 1.0}),
    "ScaledTanh": _schema(required={"alpha": "FLOAT", "beta": "FLOAT"}),
}
"""Each operator's only version. Its types are checked on the nodes that replace it."""
