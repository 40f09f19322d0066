"""Builds small models, and computes their expected results with the oracle."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ortcore.testing._checks.oracle import ORACLE
from ortcore.testing._compare import is_float
from ortcore_providers import Array, ElementType

_OPSET, _IR_VERSION = 23, 11


class RandomArrays:
    """Random operands, the same at every run of a case."""

    def __init__(self, seed: str, dtype: Any = np.float32) -> None:
        self.dtype = np.dtype(dtype)
        self._generator = np.random.default_rng(zlib.crc32(seed.encode()))

    def __call__(self, *shape: int, scale: float = 1, positive: bool = False) -> Array:
        """Floats of about `scale` in size, or integers small enough that nothing overflows."""
        if self.dtype.kind == "b":
            return self.flags(*shape)
        if is_float(self.dtype):
            values = self._generator.standard_normal(shape) * scale
            return np.asarray(np.abs(values) + 0.25 if positive else values).astype(self.dtype)
        low = 1 if positive else 0 if self.dtype.kind == "u" else -9
        return np.asarray(self._generator.integers(low, 10, shape)).astype(self.dtype)

    def flags(self, *shape: int) -> Array:
        return np.asarray(self._generator.random(shape) < 0.5)

    def indices(self, size: int, *shape: int) -> Array:
        return np.asarray(self._generator.integers(-size, size, shape))


class ModelBuilder:
    """Builds a graph. A value is its name, and an array given as an operand becomes a weight."""

    def __init__(self) -> None:
        self._inputs: list[onnx.ValueInfoProto] = []
        self._weights: dict[str, Array] = {}
        self._nodes: list[tuple[str, list[str], list[str], dict[str, Any]]] = []
        self._outputs: dict[str, np.dtype[Any]] = {}

    def input(self, name: str, dtype: Any, shape: Sequence[int | str]) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, ElementType.of(dtype), shape))
        return name

    def weight(self, array: Array, name: str = "") -> str:
        name = name or f"w{len(self._weights)}"
        self._weights[name] = array
        return name

    def __call__(self, operator: str, *operands: str | Array, **attributes: Any) -> str:
        return self.several(1, operator, *operands, **attributes)[0]

    def several(
        self, count: int, operator: str, *operands: str | Array, **attributes: Any
    ) -> list[str]:
        inputs = [each if isinstance(each, str) else self.weight(each) for each in operands]
        stem = f"{operator.lower()}{len(self._nodes) or ''}"
        outputs = [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]
        self._nodes.append((operator, inputs, outputs, attributes))
        return outputs

    def model(self, outputs: Sequence[str], dtype: Any) -> onnx.ModelProto:
        """Finish the graph with these outputs, which are all of one type."""
        self._outputs = dict.fromkeys(outputs, np.dtype(dtype))
        graph = helper.make_graph(
            [
                helper.make_node(operator, inputs, results, results[0], **attributes)
                for operator, inputs, results, attributes in self._nodes
            ],
            "check",
            self._inputs,
            [helper.make_tensor_value_info(name, ElementType.of(dtype), None) for name in outputs],
            [numpy_helper.from_array(array, name) for name, array in self._weights.items()],
        )
        opsets = [helper.make_opsetid("", _OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)

    def evaluate(self, feed: Mapping[str, Array]) -> list[Array]:
        values = {
            name: array.astype(np.float64) if is_float(array.dtype) else array
            for name, array in {**self._weights, **feed}.items()
        }
        with np.errstate(all="ignore"):
            for operator, inputs, outputs, attributes in self._nodes:
                result = ORACLE[operator](*(values[name] for name in inputs), **attributes)
                results = result if isinstance(result, list) else [result]
                values.update(zip(outputs, map(np.asarray, results), strict=True))
            return [values[name].astype(dtype) for name, dtype in self._outputs.items()]
