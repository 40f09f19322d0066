"""Builds small models, and computes their expected results with the oracle."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ortcore.testing._checks.oracle import compute
from ortcore.testing._compare import is_float
from ortcore_providers import Array, ElementType

_OPSET, _IR_VERSION = 24, 11
_MANY = 4096

Operand: TypeAlias = str | Array | float | list[int] | None
"""A value's name, a weight, a float32 scalar, int64 parameters, or an input that is left out."""


class RandomArrays:
    """Random operands, the same at every run of a case."""

    def __init__(self, seed: str, dtype: Any = np.float32) -> None:
        self.dtype = np.dtype(dtype)
        self.generator = np.random.default_rng(zlib.crc32(seed.encode()))

    def __call__(self, *shape: int, scale: float = 1, positive: bool = False) -> Array:
        """Floats of about `scale` in size, or integers small enough that nothing overflows."""
        if self.dtype.kind == "b":
            return self.flags(*shape)
        if is_float(self.dtype):
            values = self._floats(shape) * scale
            return np.asarray(np.abs(values) + 0.25 if positive else values).astype(self.dtype)
        low = 1 if positive else 0 if self.dtype.kind == "u" else -9
        return np.asarray(self.generator.integers(low, 10, shape)).astype(self.dtype)

    def _floats(self, shape: tuple[int, ...]) -> Array:
        if max(shape, default=0) < _MANY and np.prod(shape) < 64 * _MANY:
            return self.generator.standard_normal(shape)
        # Long sums of sixteenths are exact. The extremes go where a kernel that stops early misses
        # them, at the end of the longest axis.
        values = self.generator.integers(-32, 33, shape, np.int8) / np.float32(16)
        if values.size:
            end = np.moveaxis(values, int(np.argmax(shape)), 0)[-1:]
            end.flat[0], end.flat[-1] = -5, 5
        return np.asarray(values)

    def of(self, dtype: Any) -> RandomArrays:
        """Return a source of another type, which draws on the same random numbers."""
        other = copy.copy(self)
        other.dtype = np.dtype(dtype)
        return other

    def flags(self, *shape: int) -> Array:
        return np.asarray(self.generator.random(shape) < 0.5)

    def indices(self, size: int, *shape: int) -> Array:
        """Indices of both signs, of which the last is the largest."""
        indices = np.asarray(self.generator.integers(-size, size, shape))
        if indices.size > 2:
            indices.flat[-1] = size - 1
        return indices

    def quantised(self, *shape: int) -> Array:
        """Integers from the type's whole range."""
        limits = np.iinfo(self.dtype)
        return np.asarray(self.generator.integers(limits.min, limits.max, shape, self.dtype, True))

    def choice(self, values: Sequence[Any], *shape: int) -> Array:
        return np.asarray(self.generator.choice(np.array(values, self.dtype), shape), self.dtype)


@dataclass(slots=True)
class Step:
    """A node of a `ModelBuilder`. An input that is left out has an empty name."""

    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


class ModelBuilder:
    """Builds a graph. A value is its name, and an array given as an operand becomes a weight."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.weights: dict[str, Array] = {}
        self.feed: dict[str, Array] = {}
        """The values of the inputs that `fed` made."""
        self._inputs: dict[str, tuple[Any, Sequence[int | str]]] = {}
        self._outputs: dict[str, np.dtype[Any]] = {}

    def input(self, name: str, dtype: Any, shape: Sequence[int | str]) -> str:
        self._inputs[name] = dtype, shape
        return name

    def fed(self, array: Array, name: str = "") -> str:
        """Add an input with the type and shape of `array`, and keep that in `feed`."""
        name = name or f"x{len(self.feed)}"
        self.feed[name] = np.asarray(array)
        return self.input(name, array.dtype, array.shape)

    def weight(self, array: Array, name: str = "") -> str:
        name = name or f"w{len(self.weights)}"
        self.weights[name] = array
        return name

    def __call__(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        return self.several(1, operator, *operands, **attributes)[0]

    def several(
        self, count: int, operator: str, *operands: Operand, **attributes: Any
    ) -> list[str]:
        inputs = [self._name(each) for each in operands]
        while not inputs[-1]:
            inputs.pop()
        stem = f"{operator.rpartition('.')[2].lower()}{len(self.steps) or ''}"
        outputs = [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]
        self.steps.append(Step(operator, inputs, outputs, attributes))
        return outputs

    def _name(self, operand: Operand) -> str:
        if operand is None or isinstance(operand, str):
            return operand or ""
        return self.weight(np.asarray(operand, np.float32 if type(operand) is float else None))

    def model(self, outputs: Sequence[str], dtype: Any, named: bool = True) -> onnx.ModelProto:
        """Finish the graph with these outputs. `dtype` is their type, or a list of their types."""
        dtypes = dtype if isinstance(dtype, list) else [dtype] * len(outputs)
        self._outputs = dict(zip(outputs, map(np.dtype, dtypes), strict=True))
        nodes, opsets = [], {"": _OPSET}
        for step in self.steps:
            domain, _, op_type = step.operator.rpartition(".")
            opsets.setdefault(domain, 1)
            name = step.outputs[0] if named else ""
            node = op_type, step.inputs, step.outputs, name, None, domain
            nodes.append(helper.make_node(*node, **step.attributes))
        graph = helper.make_graph(
            nodes,
            "check",
            [_declare(name, *type_) for name, type_ in self._inputs.items()],
            [_declare(name, each, None) for name, each in self._outputs.items()],
            [numpy_helper.from_array(array, name) for name, array in self.weights.items()],
        )
        imports = [helper.make_opsetid(*each) for each in opsets.items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=_IR_VERSION)

    def values(
        self,
        feed: Mapping[str, Array],
        disturb: Callable[[Step, list[Any]], list[Any]] = lambda step, operands: operands,
    ) -> dict[str, Array]:
        """Compute every value, unrounded. `disturb` may change what a step reads."""
        values = {**self.weights, **feed}
        for step in self.steps:
            operands = disturb(step, [values[name] if name else None for name in step.inputs])
            results = compute(step.operator, operands, step.attributes)
            values.update(zip(step.outputs, results, strict=False))
        return values

    def evaluate(self, feed: Mapping[str, Array]) -> list[Array]:
        values = self.values(feed)
        with np.errstate(all="ignore"):
            return [values[name].astype(dtype) for name, dtype in self._outputs.items()]


def _declare(name: str, dtype: Any, shape: Sequence[int | str] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, ElementType.of(dtype), shape)
