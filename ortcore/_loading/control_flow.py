"""Types the operators that have bodies. Each rule builds the bodies and returns output types."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ortcore._loading import hints
from ortcore._loading.inference import Inference
from ortcore.errors import InvalidGraph
from ortcore_providers import (
    ElementType,
    Graph,
    Node,
    OptionalType,
    SequenceType,
    TensorType,
    Value,
    ValueType,
)

# Finding the shapes that a loop keeps takes several passes over its body, and so over the loops
# within it. These limits keep the total work small.
_REFINED_DEPTH = 2
_REFINING_PASSES = 3


@dataclass(eq=False, repr=False)
class Body:
    """A subgraph that is built once the types of its inputs are known."""

    name: str
    inputs: Sequence[str]
    declared: Sequence[ValueType | None]
    fill: Callable[[Any, Sequence[Value]], Sequence[Value]]
    """Given a `Builder` and the inputs, adds the nodes and returns the outputs."""
    output_shapes: Sequence[tuple[int, ...] | None] = ()


class BodyBuilder(Protocol):
    """What these rules need of `Builder`, which calls them."""

    inference: Inference
    depth: int

    def build(self, body: Body, types: Sequence[ValueType]) -> Graph: ...

    def rebuild(self, graph: Graph, types: Sequence[ValueType]) -> Graph: ...


def build_as_declared(builder: BodyBuilder, node: Node, attributes: dict[str, Any]) -> None:
    """Build the bodies of an operator that has no rule here, trusting their element types."""
    for key, body in attributes.items():
        if isinstance(body, Body):
            declared = [hints.without_shape(each) for each in body.declared if each is not None]
            if len(declared) < len(body.declared):
                raise InvalidGraph(f"{node} has a graph {key!r} whose inputs have no types.")
            attributes[key] = builder.build(body, declared)


def _if(
    builder: BodyBuilder, node: Node, attributes: dict[str, Any], count: int
) -> list[ValueType]:
    _expect(node, "condition", node.inputs[0], ElementType.BOOL)
    branches = []
    for key in ("then_branch", "else_branch"):
        attributes[key] = branch = _build(builder, node, attributes[key], [])
        _expect_count(node, f"outputs in its {key}", len(branch.outputs), count)
        branches.append([value.type for value in branch.outputs])
    for index, (a, b) in enumerate(zip(*branches, strict=True)):
        if not hints.same_kind(a, b):
            raise InvalidGraph(f"{node} gives output {index} type {a} if true, but {b} if not.")
    types = list(map(hints.either, *branches))
    if condition := builder.inference.analysis.integers(node.inputs[0]):
        taken = branches[0 if condition[0] else 1]
        return [t if isinstance(u, TensorType) else u for t, u in zip(taken, types, strict=True)]
    return types


def _loop(
    builder: BodyBuilder, node: Node, attributes: dict[str, Any], count: int
) -> list[ValueType]:
    _expect(node, "trip count", node.input(0), ElementType.INT64)
    _expect(node, "condition", node.input(1), ElementType.BOOL)
    before = [TensorType(ElementType.INT64, ()), TensorType(ElementType.BOOL, ())]
    body, state = _iterate(builder, node, attributes["body"], before, _types(node)[2:], [], 1)
    _adopt(attributes, body, 1 + len(state))
    _expect_count(node, "outputs in its body", len(body.outputs), 1 + count)
    _expect(node, "body's condition", body.outputs[0], ElementType.BOOL)
    return state + [_stacked(node, v, 0, None) for v in body.outputs[1 + len(state) :]]


def _scan(
    builder: BodyBuilder, node: Node, attributes: dict[str, Any], count: int
) -> list[ValueType]:
    scanned = attributes["num_scan_inputs"]
    carried = len(node.inputs) - scanned
    if scanned < 1 or not 0 <= carried <= count:
        raise InvalidGraph(
            f"{node} has num_scan_inputs={scanned}, with {len(node.inputs)} inputs and "
            f"{count} outputs."
        )
    for side, length in (("input", scanned), ("output", count - carried)):
        for key in (f"scan_{side}_axes", f"scan_{side}_directions"):
            attributes[key] = attributes.get(key) or (0,) * length
            _expect_count(node, f"entries in {key}", len(attributes[key]), length)
        if not set(attributes[f"scan_{side}_directions"]) <= {0, 1}:
            raise InvalidGraph(f"{node} has scan_{side}_directions other than 0 and 1.")
    tensors = [_tensor(node, entry) for entry in _types(node)]
    slices, steps = [], None
    for tensor, axis in zip(tensors[carried:], attributes["scan_input_axes"], strict=True):
        if tensor.shape is not None:
            shape = list(tensor.shape)
            steps = shape.pop(_axis(node, axis, len(shape)))
            tensor = TensorType(tensor.element_type, tuple(shape))
        slices.append(tensor)
    body, state = _iterate(builder, node, attributes["body"], [], tensors[:carried], slices, 0)
    _adopt(attributes, body, carried)
    _expect_count(node, "outputs in its body", len(body.outputs), count)
    stacks = zip(body.outputs[carried:], attributes["scan_output_axes"], strict=True)
    return state + [_stacked(node, value, axis, steps) for value, axis in stacks]


def _sequence_map(
    builder: BodyBuilder, node: Node, attributes: dict[str, Any], count: int
) -> list[ValueType]:
    types = _types(node)
    if not isinstance(types[0], SequenceType):
        raise InvalidGraph(f"{node} maps over a {types[0]}, but needs a sequence.")
    items = [hints.without_shape(t.element) if isinstance(t, SequenceType) else t for t in types]
    attributes["body"] = body = _build(builder, node, attributes["body"], items)
    _expect_count(node, "outputs in its body", len(body.outputs), count)
    return [SequenceType(_tensor(node, value.type)) for value in body.outputs]


def _iterate(
    builder: BodyBuilder,
    node: Node,
    body: Body,
    before: Sequence[ValueType],
    initial: Sequence[ValueType],
    after: Sequence[ValueType],
    first_output: int,
) -> tuple[Graph, list[ValueType]]:
    """Build a body that carries state, and return it with the types of the final state."""
    carried = slice(first_output, first_output + len(initial))
    start = list(initial)
    for index, declared in enumerate(body.declared[len(before) :][: len(start)]):
        if isinstance(declared, OptionalType):
            start[index] = OptionalType(hints.without_shape(hints.content(start[index])))
    widest = list(map(hints.without_shape, start))
    graph = general = _build(builder, node, body, [*before, *widest, *after])
    _expect_count(node, "state outputs in its body", len(graph.outputs[carried]), len(start))
    for given, result in zip(start, graph.outputs[carried], strict=True):
        if not hints.same_kind(given, result.type):
            raise InvalidGraph(f"{node} carries a {given}, but its body returns a {result.type}.")
    assumed = start
    for _ in range(_REFINING_PASSES if builder.depth < _REFINED_DEPTH else 0):
        if assumed == widest:
            break
        attempt = builder.rebuild(general, [*before, *assumed, *after])
        found = list(map(hints.either, assumed, [v.type for v in attempt.outputs[carried]]))
        if found == assumed:
            graph = attempt
            break
        assumed = found
    # With no iteration, the final state is the initial one. ONNX types it as the body's output.
    return graph, [
        hints.either(result.type, hints.content(given))
        for given, result in zip(start, graph.outputs[carried], strict=True)
    ]


def _adopt(attributes: dict[str, Any], body: Graph, first_item: int) -> None:
    """Put the built body in place, and keep what only its declaration says of its items' shapes.

    A declaration may be wrong, so it never enters a type. It is used only if no iteration runs.
    """
    shapes = dict(enumerate(attributes["body"].output_shapes[first_item:]))
    for index, item in enumerate(body.outputs[first_item:]):
        # A copy of a node has the attribute, and no declaration.
        declared = attributes.pop(f"item_shape_{index}", None) or shapes.get(index)
        inferred = (None,) * len(declared or ()) if item.shape is None else item.shape
        if declared and len(declared) == len(inferred):
            sizes = [
                a if isinstance(a, int) else b for a, b in zip(inferred, declared, strict=True)
            ]
            if item.shape is None or sizes != [a if isinstance(a, int) else 0 for a in inferred]:
                attributes[f"item_shape_{index}"] = tuple(sizes)
    attributes["body"] = body


def _build(builder: BodyBuilder, node: Node, body: Body, types: Sequence[ValueType]) -> Graph:
    _expect_count(node, "inputs in its body", len(body.inputs), len(types))
    for name, declared, given in zip(body.inputs, body.declared, types, strict=True):
        if declared is not None and not hints.same_kind(declared, given):
            raise InvalidGraph(f"{node} passes a {given} to {name!r}, declared as {declared}.")
    return builder.build(body, types)


def _stacked(node: Node, value: Value, axis: int, steps: int | str | None) -> TensorType:
    tensor = _tensor(node, value.type)
    if tensor.shape is None:
        return tensor
    axis = _axis(node, axis, len(tensor.shape) + 1)
    return TensorType(tensor.element_type, (*tensor.shape[:axis], steps, *tensor.shape[axis:]))


def _types(node: Node) -> list[ValueType]:
    """Return the types of a node's inputs. Only a Loop's first two can be omitted."""
    return [TensorType(ElementType.BOOL) if v is None else v.type for v in node.inputs]


def _axis(node: Node, axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidGraph(f"{node} scans axis {axis} of a tensor of rank {rank}.")
    return axis % rank


def _tensor(node: Node, value_type: ValueType) -> TensorType:
    if not isinstance(value_type, TensorType):
        raise InvalidGraph(f"{node} has a {value_type} where it needs a tensor.")
    return value_type


def _expect(node: Node, what: str, value: Value | None, element_type: ElementType) -> None:
    if value is not None and value.element_type is not element_type:
        raise InvalidGraph(f"{node} has a {what} of type {value.type}; expected {element_type}.")


def _expect_count(node: Node, what: str, count: int, expected: int) -> None:
    if count != expected:
        raise InvalidGraph(f"{node} has {count} {what}; expected {expected}.")


RULES: dict[str, Callable[[BodyBuilder, Node, dict[str, Any], int], list[ValueType]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}
