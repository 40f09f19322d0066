"""The activations that recurrent layers and onnxruntime's fused layers name in an attribute."""

from __future__ import annotations

import math
from collections.abc import Mapping

from ortcore_providers._graph.graph import Value
from ortcore_providers._lowerings.builder import LoweringBuilder

_SCALED = {"ScaledTanh": "Tanh", "ParametricSoftplus": "Softplus"}  # alpha * f(beta * x)
_PARAMETERS: dict[str, dict[str, float]] = {
    **{name: {} for name in ("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish")},
    **{name: {"alpha": 1.0, "beta": 1.0} for name in _SCALED},
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "Clip": {"min": -math.inf, "max": math.inf},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "Selu": {"alpha": 1.6732632, "gamma": 1.050701},
    "ThresholdedRelu": {"alpha": 1.0},
}
_NAMES = {name.lower(): name for name in _PARAMETERS}


def default_parameters(name: str) -> dict[str, float]:
    """Return an activation's parameters in order, with ONNX's defaults."""
    if name.lower() not in _NAMES:
        raise ValueError(f"the activation is {name!r}, not one of {', '.join(sorted(_PARAMETERS))}")
    return dict(_PARAMETERS[_NAMES[name.lower()]])


def activate(build: LoweringBuilder, name: str, parameters: Mapping[str, float], x: Value) -> Value:
    name = _NAMES[name.lower()]
    if name == "Clip":
        return build.add(name, x, *parameters.values())
    if name == "Affine":
        return build.add("Add", build.add("Mul", x, parameters["alpha"]), parameters["beta"])
    if name in _SCALED:
        y = build.add(_SCALED[name], build.add("Mul", x, parameters["beta"]))
        return build.add("Mul", y, parameters["alpha"])
    return build.add(name, x, **parameters)
