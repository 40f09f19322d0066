"""Decides which nodes OpenVINO computes as ONNX specifies. It accepts many more than those.

It silently reads a newer operator as the last version that it knows, and computes int64 as int32
and float64 as float32. So data must be float32 or bool here. Integers are accepted only as sizes,
as Gather's indices, and as the input of a Cast to float32.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ortcore_providers import Array, ElementType, Graph, Node, Value

Check = Sequence[Any]
"""The name of a test and its settings. It is plain data, so that it is saved with a program."""

MAX_EXACT_INTEGER = 2**24
"""OpenVINO divides integers as float32, which holds them up to here."""

_INTEGERS = (ElementType.INT32, ElementType.INT64)
_WRAPPING = {"Add": operator.add, "Mul": operator.mul, "Sub": operator.sub}
_ARITHMETIC = {"Add", "Div", "Mul", "Pow", "Reciprocal", "Sqrt", "Sub"}
_VIEWS = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_ON_SIZES = _VIEWS | {"Add", "Cast", "Concat", "Div", "Equal", "Expand", "Gather", "Mul"}
_ON_SIZES |= {"Range", "Shape", "Size", "Slice", "Sub", "Where"}
_ON_DATA = """
    Abs And AveragePool BatchNormalization Ceil Clip Conv ConvTranspose Cos DepthToSpace Elu Erf
    Floor Gelu Gemm GlobalAveragePool Greater GreaterOrEqual HardSigmoid HardSwish
    InstanceNormalization LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax MatMul
    MaxPool Mish Neg Not Or Pow PRelu Reciprocal ReduceMean ReduceSum Relu
    Round Selu Sigmoid Sign Sin Softmax Softplus Split Sqrt Swish Tanh Tile Transpose Xor
"""
CHECKED = _ON_SIZES.union(_ON_DATA.split())
"""Add an operator once `ortcore check` passes with it. Exp, Max, Min and their reductions do not:
they lose NaNs and infinities. `_nan.py` repairs those that networks cannot do without."""


def refusals(graph: Graph, free: Sequence[Node]) -> dict[Node, str]:
    """Return a reason for each unclaimed node that OpenVINO may compute wrongly."""
    sizes: set[Value] = set()
    for node in graph.nodes:
        if _makes_sizes(node, sizes):
            sizes.update(node.writes)
    floats = castable_integers(graph, free)
    return {
        node: reason
        for node in free
        if (reason := _type_fault(node, sizes, floats) or _known_bug(graph, node))
    }


def castable_integers(graph: Graph, nodes: Sequence[Node]) -> set[Value]:
    """Return the integers that can be passed as float32, since `nodes` only cast them."""
    found: set[Value] = set()
    casting: set[Node] = set()
    for node in reversed(nodes):
        result = node.writes[0]
        view = node.operator in _VIEWS and all(value.constant for value in node.reads[1:])
        cast = node.operator == "Cast" and result.element_type is ElementType.FLOAT
        if cast or node.operator == "Shape" or (view and result in found):
            casting.add(node)
            source = node.reads[0]
            inner = source.element_type in _INTEGERS and not graph.is_output(source)
            if inner and not source.constant and casting.issuperset(graph.consumers(source)):
                found.add(source)
    return found


def untie_transposed_weights(graph: Graph) -> Graph:
    """Give a weight another name where it is read transposed.

    OpenVINO would otherwise pack a square one once, and use that for both ways of reading it.
    """
    twins: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        transposed = node.attributes.get("transB") or node.operator == "ConvTranspose"
        if transposed and (weight := node.inputs[1]) and weight.constant:
            twin = twins.setdefault(weight, replace(weight))
            node = replace(node, inputs=(node.inputs[0], twin, *node.inputs[2:]))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def checks(graph: Graph) -> Iterator[tuple[Node, Sequence[Value], Check]]:
    """Yield the operands for which OpenVINO would give a wrong result in place of an error."""
    for node in graph.nodes:
        operands = [value for value in node.inputs if value is not None]
        if node.operator == "Gather":
            yield node, operands[1:], ["outside", _axis_size(node) or 0]
        elif node.operator == "Div" and operands[0].element_type in _INTEGERS:
            yield node, operands[:1], ["outside", MAX_EXACT_INTEGER]
            yield node, operands[1:], ["zero"]
        elif node.operator in _WRAPPING and operands[0].element_type in _INTEGERS:
            yield node, operands, ["overflow", node.operator]


def _outside(limit: int, array: Array) -> str | None:
    if not array.size or (-limit <= int(array.min()) and int(array.max()) < limit):
        return None
    return f"takes {-limit} to {limit - 1}, but was given {array.min()} to {array.max()}"


def _zero(divisor: Array) -> str | None:
    return None if divisor.all() else "divides an integer by zero"


def _overflow(name: str, a: Array, b: Array) -> str | None:
    fits = (abs(_WRAPPING[name](a.astype(float), b)) < 2**31).all()
    return None if fits else "makes a size of 2**31 or more, which OpenVINO would wrap around"


_TESTS: dict[str, Callable[..., str | None]] = {
    "outside": _outside,
    "zero": _zero,
    "overflow": _overflow,
}


def check_fault(check: Check, arrays: Sequence[Array]) -> str | None:
    """Say what is wrong with some arrays, as a phrase that can follow a node's name."""
    return _TESTS[check[0]](*check[1:], *arrays)


def _is_size(value: Value, sizes: set[Value]) -> bool:
    if value.constant is None or value.element_type not in _INTEGERS:
        return value in sizes
    return not _outside(MAX_EXACT_INTEGER, value.constant.numpy())


def _operands(node: Node) -> tuple[Value, ...]:
    """Leave out Slice's constant bounds: they are often 2**63 - 1, and are rightly clamped."""
    clamped = node.inputs[1:3] if node.operator == "Slice" else ()
    return tuple(value for value in node.reads if not (value.constant and value in clamped))


def _makes_sizes(node: Node, sizes: set[Value]) -> bool:
    if node.operator in ("Shape", "Size"):
        return True
    exact = all(value.element_type in (*_INTEGERS, ElementType.BOOL) for value in node.writes)
    return exact and node.operator in _ON_SIZES and all(_is_size(v, sizes) for v in _operands(node))


def _type_fault(node: Node, sizes: set[Value], floats: set[Value]) -> str | None:
    if node.operator not in CHECKED:
        return f"OpenVINO's {node.operator} has not been checked against ONNX's"
    for value in (*_operands(node), *node.writes):
        if value.shape is None:
            return f"the rank of {value.name!r} is unknown, and OpenVINO needs it"
        if 0 in value.shape:
            return f"{value.name!r} is always empty, which OpenVINO may misread or crash on"
        if value.element_type in _INTEGERS:
            # Shape looks at no element, and `checks` covers the indices of Gather.
            harmless = node.operator in ("Gather", "Shape", "Size") and value is node.reads[-1]
            harmless |= value in floats and node.reads[0] in floats
            if not (harmless or _is_size(value, sizes)):
                return f"{value.name!r} is integer data, which OpenVINO would narrow"
        elif value.element_type not in (ElementType.FLOAT, ElementType.BOOL):
            return f"{value.name!r} is a {value.type}, and OpenVINO is trusted with float32 only"
    return None


def _axis_size(node: Node) -> int | None:
    shape, axis = node.reads[0].shape or (), node.attributes["axis"]
    size = shape[axis] if -len(shape) <= axis < len(shape) else None
    return size if isinstance(size, int) else None


def _makes_bool(node: Node) -> bool:
    return node.writes[0].element_type is ElementType.BOOL


def _scalar_adds_axes(node: Node) -> bool:
    """Whether a float constant of one element gives the result its rank."""
    others = [value for value in node.reads if not (value.constant and value.constant.size == 1)]
    ranks = [len(value.shape or ()) for value in others]
    result = node.writes[0]
    is_float = result.element_type is ElementType.FLOAT
    return is_float and bool(ranks) and len(result.shape or ()) > max(ranks)


def _is_almost_gelus(value: Value) -> bool:
    """Whether a constant is near enough to that of GELU's cubic term for OpenVINO to match it."""
    if value.constant is None or value.constant.size != 1:
        return False
    return bool(1e-6 < abs(value.constant.numpy().item() - 0.044715) <= 1e-3)


def _is_broadcast_back(graph: Graph, reduction: Node) -> bool:
    """Whether a reduction drops axes, and arithmetic then combines it with a higher rank."""
    rank = len(reduction.writes[0].shape or ())
    if reduction.attributes["keepdims"] or not rank:
        return False
    reached = {reduction.writes[0]}
    for node in graph.nodes:
        if node.operator in _ARITHMETIC and reached.intersection(node.reads):
            reached.update(node.writes)
    return any(len(value.shape or ()) > rank for value in reached)


def _known_bug(graph: Graph, node: Node) -> str | None:
    match node.operator:
        case "Gather" if not _axis_size(node):
            return "OpenVINO does not check indices, and the size of the axis is unknown"
        case "AveragePool" | "MaxPool" if node.attributes["ceil_mode"]:
            return "under ceil_mode, OpenVINO and ONNX disagree on the last window"
        case "Split" if not node.input(1) and (_axis_size(node) or -1) % len(node.outputs):
            return "OpenVINO's parts are equal, and the axis is not known to divide evenly"
        case "Cast" if node.reads[0].element_type is ElementType.FLOAT and _makes_bool(node):
            return "OpenVINO casts NaN to false"
        case "Add" | "Sub" | "Mul" | "Div" | "Pow" | "Where" if _scalar_adds_axes(node):
            return "OpenVINO's fusions drop the axes of a constant with one element"
        case "ReduceMean" | "ReduceSum" if _is_broadcast_back(graph, node):
            return "OpenVINO may fuse it into a normalisation as if keepdims were 1"
        case "Mul" if any(map(_is_almost_gelus, node.reads)):
            return "OpenVINO may fuse it into a GELU, whose constant is slightly different"
        case "Gemm" if len(node.reads[0].shape or ()) != 2:
            return "OpenVINO's Gemm predates vectors and batches"
    return None
