"""The builder that lowerings are written with."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ortcore_providers._graph.builder import NodeBuilder, Outputs
from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Graph, Node, Value, without_dead_nodes
from ortcore_providers._graph.value_types import TensorType
from ortcore_providers._lowerings.folding import fold
from ortcore_providers._lowerings.sizes import RunTimeSize, Size, larger
from ortcore_providers._operators.analysis import ShapeAnalysis

Operand: TypeAlias = Value | RunTimeSize | float | Sequence[Size] | None

HALVES = (ElementType.FLOAT16, ElementType.BFLOAT16)
FLOATS = (ElementType.FLOAT, ElementType.DOUBLE, *HALVES)
END = 2**63 - 1
"""The `ends` of a Slice that goes to the end of its axis."""
MAX_NODES = 4096
"""A lowering that needs more declines, so that a small model cannot make a load slow."""

_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
# ONNX's defaults, except that a size of 0 in a Reshape means 0.
_DEFAULTS: dict[str, dict[str, Any]] = {
    **{f"Reduce{n}": {"keepdims": 1, "noop_with_empty_axes": 0} for n in _REDUCTIONS.split()},
    **{name: {"axis": 0, "keepdims": 1, "select_last_index": 0} for name in ("ArgMax", "ArgMin")},
    **{name: {"axis": 0} for name in ("Gather", "GatherElements", "Split")},
    **{name: {"axis": -1} for name in ("LogSoftmax", "OneHot", "Softmax")},
    **{name: {"auto_pad": "NOTSET", "group": 1} for name in ("Conv", "ConvTranspose")},
    "Cast": {"saturate": 1, "round_mode": "up"},
    "CumSum": {"exclusive": 0, "reverse": 0},
    "GatherND": {"batch_dims": 0},
    "Gelu": {"approximate": "none"},
    "Gemm": {"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0},
    "IsInf": {"detect_negative": 1, "detect_positive": 1},
    "Mod": {"fmod": 0},
    "Pad": {"mode": "constant"},
    "Range": {"stash_type": 1},
    "Reshape": {"allowzero": 1},
    "ScatterElements": {"axis": 0, "reduction": "none"},
    "ScatterND": {"reduction": "none"},
    "Shape": {"start": 0},
    "TopK": {"axis": -1, "largest": 1, "sorted": 1},
    "Trilu": {"upper": 1},
}


class LoweringBuilder(NodeBuilder):
    """A `NodeBuilder` that infers each new value's shape, and folds nodes of constants.

    A list operand may mix integers and `RunTimeSize`s, and a lone `RunTimeSize` is a scalar, typed
    as a number is. The common operators' attributes have their defaults. Whatever cannot answer,
    such as `rank` for an unknown rank, raises ValueError, and so declines the node.
    """

    def __init__(self, node: Node) -> None:
        # A value's name is unique in its model, so those made from it are too.
        prefix, numbers = f"{node.writes[0].name}::{node.op_type}::", itertools.count()
        super().__init__(node, lambda role: f"{prefix}{role}_{next(numbers)}")
        self._analysis = ShapeAnalysis()
        self._run_time_sizes: dict[object, RunTimeSize] = {}
        self._count = 0
        self.lowered_from = node.lowered_from or str(node)

    def new_name(self, role: str) -> str:
        return self._unique(role)

    def add(self, operator: str, /, *inputs: Operand, **attributes: Any) -> Value:
        """Add a node, and return its output. `into` may give the output's element type."""
        return super().add(operator, *self._operands(operator, inputs), **attributes)

    def add_many(
        self, count: int, operator: str, /, *inputs: Operand, **fields: Any
    ) -> list[Value]:
        """Add a node with `count` outputs. `into` may list them, or their element types."""
        types, operands = fields.pop("into", None), self._operands(operator, inputs)
        if types is None:
            return super().add_many(count, operator, *operands, **fields)
        outputs = tuple(each if isinstance(each, Value) else self.value(each) for each in types)
        domain, _, op_type = operator.rpartition(".")
        node = Node(op_type, tuple(self._values(operator, operands)), outputs, fields, domain)
        return list(filter(None, self._append(node)))

    def wants(self, index: int) -> bool:
        """Return whether the lowered node has this output."""
        return index < len(self.outputs) and self.outputs[index] is not None

    def rank(self, x: Value) -> int:
        """Return the number of axes of `x`."""
        if x.shape is None:
            raise ValueError(f"the rank of {x.name!r} is unknown")
        return len(x.shape)

    def axis(self, x: Value, axis: int) -> int:
        """Return an axis of `x`, counted from the front."""
        if not -self.rank(x) <= axis < self.rank(x):
            raise ValueError(f"{x.name!r} has no axis {axis}")
        return axis % self.rank(x)

    def size(self, x: Value, axis: int) -> Size:
        """Return the size of one axis, which needs no known rank."""
        key: object = (x, axis)
        if (shape := self._analysis.shape(x)) is not None:
            key = shape[self.axis(x, axis)]
            if isinstance(key, int):
                return key
        if key not in self._run_time_sizes:
            end = {} if axis == -1 else {"end": axis + 1}
            vector = self.add(
                "Shape", x, into=self.value(ElementType.INT64, (1,)), start=axis, **end
            )
            self._run_time_sizes[key] = RunTimeSize(self, vector)
        return self._run_time_sizes[key]

    def sizes(self, x: Value) -> list[Size]:
        """Return the size of each axis."""
        return [self.size(x, axis) for axis in range(self.rank(x))]

    def shape(self, x: Value) -> Value:
        """Return the shape of `x` as a vector, which needs no known rank."""
        if x.shape is not None and all(isinstance(size, int) for size in x.shape):
            return self.constant(x.shape)
        return self.add("Shape", x)

    def fixed(self, size: Size, what: str) -> int:
        """Return a size that the lowering must know now. `what` names it in the reason."""
        if isinstance(size, RunTimeSize):
            raise ValueError(f"{what} is not known before the run")
        return size

    def integers(self, x: Value) -> list[int]:
        """Return the elements of an operand that must be constant, such as a list of axes."""
        if x.constant is None:
            raise ValueError(f"{x.name!r} is not constant")
        return [int(element) for element in x.constant.numpy().ravel()]

    def elements(self, x: Value) -> list[Size]:
        """Return the elements of a scalar, or a vector of fixed length, constant or not."""
        if x.constant is not None:
            return list(self.integers(x))
        length = self.fixed(self.size(x, 0), f"the length of {x.name!r}") if self.rank(x) else 1
        x = self.reshape(self.cast(x, ElementType.INT64), [length])
        return [RunTimeSize(self, self.slice(x, 0, i, i + 1)) for i in range(length)]

    def vector(self, sizes: Sequence[Size]) -> Value:
        """Return sizes as an int64 vector."""
        if not any(isinstance(size, RunTimeSize) for size in sizes):
            return self.constant(sizes)
        parts = [size.vector if isinstance(size, RunTimeSize) else [size] for size in sizes]
        return self.concat(self._values("Concat", parts), 0)

    def scalar(
        self, number: Size | float, element_type: ElementType | None = ElementType.INT64
    ) -> Value:
        """Return a number or a size as a tensor with no axes."""
        if isinstance(number, RunTimeSize) and element_type is not None:
            return self.cast(self.reshape(number.vector, []), element_type)
        return self.constant(number, element_type)

    def full(self, shape: Value | Sequence[Size], number: float, like: Value) -> Value:
        """Return a tensor of one number, with the element type of `like`."""
        return self.add("Expand", self.scalar(number, like.element_type), shape)

    def arange(self, size: Size, trailing: int = 0) -> Value:
        """Return 0 to `size - 1` in int64, followed by `trailing` axes of size 1."""
        numbers = self.add("Range", self.scalar(0), self.scalar(size), self.scalar(1))
        return self.reshape(numbers, [size, *[1] * trailing])

    def reshape(self, x: Value, sizes: Sequence[Size]) -> Value:
        """Reshape. Give every size, since a -1 fails on an empty tensor."""
        return x if x.shape == tuple(sizes) else self.add("Reshape", x, sizes)

    def shaped_like(self, x: Value, like: Value) -> Value:
        """Return `x`, such that the run fails if broadcasting has made it larger than `like`."""
        shape = self._analysis.shape(like)
        is_proved = shape is not None and shape == self._analysis.shape(x)
        return x if is_proved else self.add("Reshape", x, self.shape(like))

    def transpose(self, x: Value, perm: Sequence[int]) -> Value:
        """Transpose, unless `perm` changes nothing."""
        return x if list(perm) == sorted(perm) else self.add("Transpose", x, perm=tuple(perm))

    def slice(self, x: Value, axis: int, start: Size, end: Size = END, step: int = 1) -> Value:
        """Slice along one axis."""
        return self.add("Slice", x, [start], [end], [axis], [step])

    def concat(self, parts: Sequence[Value | None], axis: int) -> Value:
        """Concatenate the parts that are not None."""
        first, *others = filter(None, parts)
        return self.add("Concat", first, *others, axis=axis) if others else first

    def widened(self, x: Value) -> Value:
        """Return a 16-bit float as float32, and anything else as it is."""
        return self.cast(x, ElementType.FLOAT) if x.element_type in HALVES else x

    def floating(self, x: Value) -> Value:
        """Return `x` widened, or as float64 if it holds integers."""
        return self.widened(x) if x.element_type in FLOATS else self.cast(x, ElementType.DOUBLE)

    def cast_like(self, x: Value, like: Value) -> Value:
        """Return `x` in the element type of `like`."""
        return self.cast(x, like.element_type or self.element_type())

    def scaled(self, x: Value, factor: Size | float) -> Value:
        """Multiply by a number or a size, unless that is 1."""
        return x if factor == 1 else self.add("Mul", x, factor)

    def divisor(self, peak: Value) -> Value:
        """Return what to divide magnitudes up to `peak` by, so that their powers stay in range.

        That is `peak` itself, or 1 where it is zero or not finite.
        """
        is_usable = self.add("And", self.add("Less", 0, peak), self.add("Less", peak, math.inf))
        return self.add("Where", is_usable, peak, 1)

    def padded(self, x: Value, axis: int, before: Size, after: Size, fill: Value | float) -> Value:
        """Put a scalar before and after one axis. A negative amount adds nothing."""
        value = fill if isinstance(fill, Value) else self.scalar(fill, x.element_type)
        sizes, axis = self.sizes(x), self.axis(x, axis)
        first, last = (
            None if n == 0 else self.add("Expand", value, [*sizes[:axis], n, *sizes[axis + 1 :]])
            for n in (larger(before, 0), larger(after, 0))
        )
        return self.concat([first, x, last], axis)

    def body(self, compute: Callable[..., Sequence[Value]], *types: TensorType) -> Graph:
        """Return the body of an If, Loop or Scan: what `compute` adds, given inputs of `types`."""
        outer = self.nodes, self._run_time_sizes
        self.nodes, self._run_time_sizes = [], dict(self._run_time_sizes)
        inputs = tuple(Value(self.new_name("input"), each) for each in types)
        outputs = tuple(compute(*inputs))
        graph = Graph(tuple(self.nodes), inputs, outputs, self.new_name("body"))
        self.nodes, self._run_time_sizes = outer
        return without_dead_nodes(graph)

    def _operands(self, operator: str, operands: Sequence[Any]) -> list[Any]:
        def converted(operand: Any) -> Any:
            if isinstance(operand, RunTimeSize):
                return self.scalar(operand, self._typed(operator, operands).element_type)
            return self.vector(operand) if isinstance(operand, Sequence) else operand

        return list(map(converted, operands))

    def _append(self, node: Node) -> Outputs:
        self._count += 1
        if self._count > MAX_NODES:
            raise ValueError(f"it would take more than {MAX_NODES} nodes")
        attributes: Mapping[str, Any] = {**_DEFAULTS.get(node.operator, {}), **node.attributes}
        name = f"{self._node.name or self.op_type}/{node.op_type}_{self._count}"
        node = dataclasses.replace(
            node, attributes=attributes, name=name, lowered_from=self.lowered_from
        )
        with np.errstate(all="ignore"):
            if folded := fold(node):
                return [folded]
        outputs = tuple(
            self._analysis.new_value(value.name, value.type, sizes)
            if value is not None and isinstance(value.type, TensorType)
            else value
            for value, sizes in zip(node.outputs, self._analysis.output_shapes(node), strict=True)
        )
        self.nodes.append(dataclasses.replace(node, outputs=outputs))
        self._analysis.follow(self.nodes[-1])
        return outputs
