"""Changes a pattern in one place, into a graph that a careless matcher takes for the pattern."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortcore.testing._checks.model_builder import ModelBuilder, RandomArrays, Step
from ortcore.testing._compare import is_float
from ortcore_providers import Array

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Max", "Min")
_QUANTISERS = ("QuantizeLinear", "DequantizeLinear")
_SIBLINGS = {
    "Add": "Sub",
    "Sub": "Add",
    "Mul": "Div",
    "Div": "Mul",
    "Max": "Min",
    "Greater": "Less",
    "Relu": "Sigmoid",
    "Sigmoid": "Tanh",
    "Erf": "Tanh",
    "ReduceMean": "ReduceSum",
    "Softmax": "LogSoftmax",
}
_WINDOW = {"strides": [[2, 1]], "pads": [[1, 0, 0, 1]]}
_ATTRIBUTES: dict[str, Mapping[str, list[Any]]] = {
    "Conv": {**_WINDOW, "dilations": [[1, 2]], "auto_pad": ["SAME_UPPER"]},
    "MaxPool": _WINDOW,
    "AveragePool": {**_WINDOW, "count_include_pad": [1]},
    "Gemm": {"transA": [1], "transB": [1], "alpha": [0.5], "beta": [0.5]},
    "Pad": {"mode": ["reflect"]},
    "LeakyRelu": {"alpha": [0.375]},
    "HardSigmoid": {"alpha": [0.2], "beta": [0.25]},
    "BatchNormalization": {"epsilon": [0.25]},
    "LayerNormalization": {"epsilon": [0.25], "axis": [1]},
    **{name: {"axis": [0, -2, -1]} for name in ("Softmax", "Concat", "Split")},
    **{name: {"keepdims": [0]} for name in ("ReduceMean", "ReduceSum", "ReduceMax")},
}


@dataclass(frozen=True, slots=True)
class Graph:
    """A pattern, or a near miss of one."""

    net: ModelBuilder
    outputs: list[str]
    change: str = ""


class Mutator:
    """Each public method yields the near misses of one kind."""

    def __init__(self, original: Graph, x: RandomArrays) -> None:
        self._original = original
        self._net = original.net
        self._values = original.net.values(original.net.feed)
        self._x = x

    def _edit(self, index: int, change: str) -> tuple[Graph, Step]:
        net = copy.deepcopy(self._net)
        step = net.steps[index]
        return Graph(net, list(self._original.outputs), f"{step.outputs[0]!r} {change}"), step

    def _replace(
        self, index: int, slot: int, change: str, array: Array, fed: bool = False
    ) -> Graph:
        graph, step = self._edit(index, f"has {change} as its input {slot}")
        step.inputs += [""] * (slot + 1 - len(step.inputs))
        step.inputs[slot] = graph.net.fed(array) if fed else graph.net.weight(array)
        return graph

    def _operands(self) -> Iterator[tuple[int, Step, int, str, Array]]:
        for index, step in enumerate(self._net.steps):
            for slot, name in enumerate(step.inputs):
                if name:
                    yield index, step, slot, name, self._values[name]

    def _like(self, array: Array, *shape: int) -> Array:
        """Other values, of the same sign if `array` has only one."""
        return self._x(*shape, positive=bool((array > 0).all()))

    def operands(self) -> Iterator[Graph]:
        """Another value where the pattern reads one twice, or needs a constant."""
        reads = [name for step in self._net.steps for name in step.inputs]
        for index, _, slot, name, array in self._operands():
            if name in self._net.weights and is_float(array.dtype) and slot < 3:
                yield self._replace(index, slot, "a run-time value", array * np.float32(1.25), True)
            elif reads.count(name) > 1 and is_float(array.dtype):
                yield self._replace(
                    index, slot, "another value", self._like(array, *array.shape), True
                )
        for index, step in enumerate(self._net.steps):
            if step.operator in (*_ARITHMETIC, "MatMul", "Concat"):
                graph, edited = self._edit(index, "has its operands swapped")
                edited.inputs.reverse()
                yield graph
                if step.inputs[0] not in self._net.weights:
                    graph, edited = self._edit(index, "reads its first operand twice")
                    edited.inputs[1] = edited.inputs[0]
                    yield graph
        if reads.count("x0") > 1:
            yield self._from_a_split("x0")

    def _from_a_split(self, name: str) -> Graph:
        """The values that take the place of one input differ, but come from the same node."""
        net, array = copy.deepcopy(self._net), self._values[name]
        first, second = f"{name}_first", f"{name}_second"
        readers = [step for step in net.steps if name in step.inputs]
        for step in readers:
            half = second if step is readers[-1] else first
            step.inputs = [half if each == name else each for each in step.inputs]
        net.fed(np.concatenate([array, self._like(array, *array.shape)], -1), name)
        net.steps.insert(0, Step("Split", [name], [first, second], {"axis": -1, "num_outputs": 2}))
        return Graph(net, list(self._original.outputs), f"the halves of {name!r} stand for it")

    def operators(self) -> Iterator[Graph]:
        """A similar operator, other attributes, and optional inputs added or left out."""
        for index, step in enumerate(self._net.steps):
            if sibling := _SIBLINGS.get(step.operator):
                graph, edited = self._edit(index, f"is a {sibling}")
                edited.operator = sibling
                yield graph
                if sibling in ("Sub", "Div"):  # The matcher of an Add or a Mul takes either order.
                    graph, edited = self._edit(index, f"is a {sibling}, with its operands swapped")
                    edited.operator, edited.inputs = sibling, edited.inputs[::-1]
                    yield graph
            choices = dict(_ATTRIBUTES.get(step.operator, {}))
            if perm := step.attributes.get("perm"):
                swaps = [[*perm[:i], *perm[i : i + 2][::-1], *perm[i + 2 :]] for i in range(4)]
                choices["perm"] = swaps[: len(perm) - 1]
            for name, values in choices.items():
                for value in values:
                    graph, edited = self._edit(index, f"has {name}={value}")
                    edited.attributes[name] = value
                    if name == "auto_pad":
                        edited.attributes.pop("pads", None)
                    yield graph
            if step.operator in ("Conv", "Gemm", "Clip", "LayerNormalization"):
                if len(step.inputs) == 3:
                    graph, edited = self._edit(index, "lacks its last input")
                    edited.inputs.pop()
                    yield graph
                else:
                    yield self._replace(
                        index, 2, "a bias", self._x(len(self._values[step.inputs[1]]))
                    )

    def constants(self) -> Iterator[Graph]:
        """Other scalars, axes and pads."""
        for index, step, slot, name, array in self._operands():
            if name not in self._net.weights or step.operator in _QUANTISERS:
                continue
            others: list[Any] = []
            if is_float(array.dtype) and not array.ndim:
                is_exponent = step.operator == "Pow"
                others = [array + 2] if is_exponent else [array * 1.5 + 0.25, array * 1.02, -array]
            elif step.operator.startswith("Reduce"):
                others = [[1], [-2, -1]] if array.size == 1 else [[1, 2], [3]]
            elif step.operator == "Pad":
                others = [
                    array * [1, 1, 0, 2, 1, 1, 1, 0],
                    array + np.eye(8)[0],
                    -array * np.eye(8)[2],
                ]
            elif step.operator == "Slice":
                others = [array + 1, array - 1]
            for other in (np.asarray(each, array.dtype) for each in others):
                if (other != array).any():
                    yield self._replace(index, slot, str(other.tolist()), other)

    def broadcasts(self) -> Iterator[Graph]:
        """An operand along another axis, or of another rank."""
        for index, step, slot, name, array in self._operands():
            is_leaf = name in self._net.weights or (name in self._net.feed and slot)
            if not is_leaf or not (
                step.operator in _ARITHMETIC or (step.operator, slot) == ("Gemm", 2)
            ):
                continue
            full = self._values[step.outputs[0]].shape
            along = [(size, *[1] * axis) for axis, size in enumerate(reversed(full))]
            shapes = [*along, full, (), (2, *[1] * len(full))]
            if not array.ndim:
                shapes = [along[0], (1,) * (len(full) + 1)]
            for shape in dict.fromkeys(each for each in shapes if each != array.shape):
                other = self._like(array, *shape)
                other.flat[0] = array.flat[0]  # A matcher may look at the first element alone.
                yield self._replace(
                    index, slot, f"the shape {list(shape)}", other, name in self._net.feed
                )

    def readers(self) -> Iterator[Graph]:
        """An intermediate result that is needed outside the pattern."""
        for index, step in enumerate(self._net.steps):
            if (name := step.outputs[0]) in self._original.outputs:
                continue
            graph, _ = self._edit(index, "is also an output")
            graph.outputs.append(name)
            yield graph
            if is_float(self._values[name].dtype):
                graph, _ = self._edit(index, "has a second reader")
                graph.outputs.append(graph.net("Relu" if index % 2 else "Neg", name))
                yield graph

    def quantisation(self) -> Iterator[Graph]:
        """Other scales and zero points, none, and one for each index of an axis."""
        for index, step in enumerate(self._net.steps):
            if step.operator not in _QUANTISERS:
                continue
            source, scale, *zeros = (self._values[name] for name in step.inputs)
            yield self._replace(index, 1, "another scale", scale * np.float32(1.5))
            for zero in zeros:
                yield self._replace(index, 2, "another zero point", np.asarray(zero + 19))
                graph, edited = self._edit(index, "has no zero point")
                edited.inputs.pop()
                yield graph
            for axis, size in itertools.islice(enumerate(source.shape), 2):
                scales = scale * np.linspace(1, 2, size, dtype=np.float32)
                for spread in (0, 5)[: 1 + (bool(zeros) and step.inputs[0] in self._net.weights)]:
                    graph = self._replace(index, 1, f"scales along axis {axis}", scales)
                    edited = graph.net.steps[index]
                    edited.attributes["axis"] = axis
                    edited.inputs[2:] = [
                        graph.net.weight((zero + spread * np.arange(size)).astype(zero.dtype))
                        for zero in zeros
                    ]
                    yield graph


MUTATIONS: dict[str, Callable[[Mutator], Iterator[Graph]]] = {
    name: method for name, method in vars(Mutator).items() if callable(method) and name[0] != "_"
}
