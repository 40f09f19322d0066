"""Keeps float16 and bfloat16 values in float32 between operators that compute in float32.

Rounding after each operator would overflow float16 in the middle of an L2 normalisation or a
variance. So the result of arithmetic stays in float32 for as long as other arithmetic may read it.
Values that are only stored and moved, such as an embedding table or a KV cache, stay narrow.
"""

from __future__ import annotations

import dataclasses
from collections import ChainMap, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Graph, Node, Value
from ortcore_providers._graph.value_types import OptionalType, SequenceType, TensorType, ValueType

_HALVES = (ElementType.FLOAT16, ElementType.BFLOAT16)
_CASTS = ("Cast", "CastLike")
# These read little or nothing of their first input, so it is never converted for them.
_SELECTIONS = frozenset(
    {"Gather", "GatherElements", "GatherND", "SequenceAt", "Slice"}
    | {"OptionalHasElement", "SequenceLength", "Shape", "Size"}
)
MOVEMENT = _SELECTIONS | {
    *("Compress", "Concat", "DepthToSpace", "Dropout", "Expand", "Flatten", "Identity"),
    *("MaxUnpool", "OneHot", "Pad", "Reshape", "Resize", "ReverseSequence", "ScatterElements"),
    *("ScatterND", "SpaceToDepth", "Split", "Squeeze", "TensorScatter", "Tile", "Transpose"),
    *("Trilu", "Unique", "Unsqueeze", "Where", "Optional", "OptionalGetElement"),
    *("ConcatFromSequence", "SequenceConstruct", "SequenceErase", "SequenceInsert"),
    "SplitToSequence",
}
"""Operators that work the same in either width, and can pass their inputs' elements on."""


def widen_halves(
    graph: Graph,
    computes: Callable[[Node], bool],
    widen_constant: Callable[[Value], Value],
    stored: Callable[[Node], Collection[Value]] | None = None,
) -> Graph:
    """Return `graph` with its float16 and bfloat16 arithmetic in float32, bodies included.

    `computes` says whether a node does arithmetic that can be given float32 instead, and
    `widen_constant` returns the float32 form of a constant. The graph's inputs and outputs keep
    their types. Each changed node has the node that it stands for in `origins`.

    `stored` returns those of such a node's inputs and outputs that its kernel can take as they
    are, such as a KV cache. They stay narrow, unless one of them is the result of arithmetic.

    Two operators of the domain `ortcore` may appear, each with one input and one output:

    | Operator | Does |
    | --- | --- |
    | `ConvertFloats` | Gives a tensor, sequence or optional the output's element type. |
    | `RoundToFloat16` | Rounds, giving float32, but keeps what would become 0 or infinite. |
    """
    if not any(_is_half(v) for node in graph.walk() for v in node.reads + node.writes):
        return graph
    rewriter = _Rewriter(graph, computes, widen_constant, stored or (lambda node: ()))
    return rewriter.rewrite(graph, [False] * len(graph.inputs), [False] * len(graph.outputs))


def _wider(declared: ValueType) -> ValueType:
    if isinstance(declared, TensorType) and declared.element_type in _HALVES:
        return TensorType(ElementType.FLOAT, declared.shape)
    if isinstance(declared, SequenceType | OptionalType):
        return dataclasses.replace(declared, element=_wider(declared.element))
    return declared


def _is_half(value: Value | None) -> bool:
    return value is not None and _wider(value.type) != value.type


def _converts(node: Node) -> bool:
    return node.operator in _CASTS and node.reads[0].element_type is not node.writes[0].element_type


def _state_count(node: Node) -> int:
    """Count what a loop carries from one iteration to the next, with a Loop's condition."""
    return len(node.attributes["body"].inputs) - int(node.attributes.get("num_scan_inputs", 1))


def _flows(node: Node) -> Iterator[tuple[Value | None, Value | None]]:
    """Yield the pairs of values where a node passes elements from the first to the second."""
    if node.operator == "If":
        for branch in node.subgraphs:
            yield from zip(branch.outputs, node.outputs, strict=False)
    elif node.operator in ("Loop", "Scan"):
        body, count, skip = node.attributes["body"], _state_count(node), node.operator == "Loop"
        state = body.inputs[skip : skip + count]
        yield from zip(node.inputs, body.inputs, strict=False)
        yield from zip(body.outputs, state, strict=False)
        yield from zip([*state, *body.outputs[count:]][skip:], node.outputs, strict=False)
    elif node.operator in _CASTS and not _converts(node):
        yield node.reads[0], node.writes[0]
    elif node.operator in MOVEMENT:
        # Link everything through the first result, to keep the number of pairs linear.
        yield from ((value, node.writes[0]) for value in node.reads)
        for other in node.writes[1:]:
            yield from ((node.writes[0], other), (other, node.writes[0]))


def _reachable(starts: Iterable[Value], edges: dict[Value, list[Value]]) -> set[Value]:
    found = set(filter(_is_half, starts))
    pending = list(found)
    while pending:
        new = set(edges.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found


def _needing_float32(graph: Graph, arithmetic: Mapping[Node, Collection[Value]]) -> set[Value]:
    """Return the values on a path from one arithmetic node to another, except stored ones."""
    forwards: dict[Value, list[Value]] = defaultdict(list)
    backwards: dict[Value, list[Value]] = defaultdict(list)
    for node in graph.walk():
        for source, target in () if node in arithmetic else _flows(node):
            if source and target and _is_half(source) and _is_half(target):
                forwards[source].append(target)
                backwards[target].append(source)
    casts = [node for node in graph.walk() if _converts(node)]
    operands = _reachable(
        (v for n, stored in arithmetic.items() for v in n.reads if v not in stored), backwards
    )
    converted = _reachable((node.reads[0] for node in casts), backwards)
    results = [v for node, stored in arithmetic.items() for v in node.writes if v not in stored]
    # As in onnxruntime, a Cast to float16 overflows only if no arithmetic reads its result.
    results += [n.writes[0] for n in casts if n.writes[0] in operands and _may_overflow(n)]
    return _reachable(results, forwards) & (operands | converted)


def _may_overflow(cast: Node) -> bool:
    source = cast.reads[0].element_type
    is_wide = source is not None and source.bits >= 16 and source.dtype.kind != "c"
    return is_wide and cast.writes[0].element_type is ElementType.FLOAT16


class _Rewriter:
    def __init__(
        self,
        graph: Graph,
        computes: Callable[[Node], bool],
        widen_constant: Callable[[Value], Value],
        stored: Callable[[Node], Collection[Value]],
    ) -> None:
        self._arithmetic = {
            node: stored(node)
            for node in graph.walk()
            if any(map(_is_half, node.reads + node.writes)) and computes(node)
        }
        self._needed = _needing_float32(graph, self._arithmetic)
        self._widen_constant = widen_constant
        self._written_wide: dict[Value, Value] = {}
        self._rounded: set[Value] = set()  # The results of RoundToFloat16.
        # Each value's copy in the other width. A copy made in a body is only visible there.
        self._converted: ChainMap[Value, Value] = ChainMap()
        self._nodes: list[Node] = []
        self._origin = graph.nodes[0]

    def rewrite(
        self, graph: Graph, wide_inputs: Sequence[bool], wide_outputs: Sequence[bool]
    ) -> Graph:
        outer = self._nodes, self._converted, self._origin
        self._nodes, self._converted = [], self._converted.new_child()
        inputs = tuple(map(self._write, graph.inputs, wide_inputs))
        for node in graph.nodes:
            self._origin = node
            self._add(node)
        outputs = []
        for value, wide in zip(graph.outputs, wide_outputs, strict=True):
            self._origin = graph.producer(value) or self._origin
            outputs.append(self._read(value, wide))
        result = Graph(tuple(self._nodes), inputs, tuple(outputs), graph.name, graph.opsets)
        self._nodes, self._converted, self._origin = outer
        return result

    def _add(self, node: Node) -> None:
        if node.operator in ("If", "Loop", "Scan"):
            self._add_control_flow(node)
        elif node.operator in _CASTS:
            self._add_cast(node)
        else:
            wide = (
                node in self._arithmetic
                or not self._needed.isdisjoint(node.writes)
                or (node.operator in _SELECTIONS and node.inputs[0] in self._written_wide)
            )
            bodies = {
                name: self.rewrite(body, [False] * len(body.inputs), [False] * len(body.outputs))
                for name, body in node.attributes.items()
                if isinstance(body, Graph)
            }
            stored = self._arithmetic.get(node, ())
            if any(value in self._written_wide for value in stored):
                stored = ()
            reads = [wide and value not in stored for value in node.inputs]
            writes = [wide and value not in stored for value in node.outputs]
            self._replace(node, reads, writes, bodies)

    def _add_cast(self, node: Node) -> None:
        x, y = node.reads[0], node.writes[0]
        if not _is_half(x) and y not in self._needed and node.operator == "Cast":
            self._nodes.append(node)
            return
        wide = y in self._needed
        if _converts(node):
            source = self._read(x, x in self._written_wide and x not in self._rounded)
        else:
            source = self._read(x, wide)
        result = self._write(y, wide)
        if wide and _converts(node):
            self._rounded.add(y)
            self._append("RoundToFloat16", source, result)
        else:
            attributes = {**node.attributes, "to": int(result.element_type or 0)}
            origins = node.origins or (node,)
            self._nodes.append(
                Node("Cast", (source,), (result,), attributes, "", node.name, origins)
            )

    def _add_control_flow(self, node: Node) -> None:
        inputs = [False] * len(node.inputs)
        results = [value in self._needed for value in node.outputs]
        if node.operator == "If":
            bodies = {}
            for name in ("then_branch", "else_branch"):
                branch = node.attributes[name]
                bodies[name] = self.rewrite(branch, [], _padded(results, len(branch.outputs)))
        else:
            body, count, skip = node.attributes["body"], _state_count(node), node.operator == "Loop"
            inputs = [value in self._needed for value in body.inputs]
            outputs = inputs[skip : skip + count] + results[count - skip :]
            outputs = _padded(outputs, len(body.outputs))
            results = outputs[skip:]
            bodies = {"body": self.rewrite(body, inputs, outputs)}
        self._replace(node, inputs, results, bodies)

    def _replace(
        self, node: Node, reads: Sequence[bool], writes: Sequence[bool], bodies: dict[str, Graph]
    ) -> None:
        """Add a node, with the inputs and outputs that are marked in float32."""
        inputs = tuple(v and self._read(v, w) for v, w in zip(node.inputs, reads, strict=False))
        outputs = tuple(v and self._write(v, w) for v, w in zip(node.outputs, writes, strict=False))
        if bodies or (inputs, outputs) != (node.inputs, node.outputs):
            node = dataclasses.replace(
                node,
                inputs=inputs,
                outputs=outputs,
                attributes={**node.attributes, **bodies},
                origins=node.origins or (node,),
            )
        self._nodes.append(node)

    def _write(self, value: Value, wide: bool) -> Value:
        if not wide or not _is_half(value):
            return value
        self._written_wide[value] = Value(value.name, _wider(value.type))
        return self._written_wide[value]

    def _read(self, value: Value, wide: bool) -> Value:
        written = self._written_wide.get(value, value)
        if not _is_half(value) or wide == (written is not value):
            return written
        if value.constant is not None:
            return self._widen_constant(value)
        if value not in self._converted:
            self._converted[value] = Value(value.name, _wider(value.type) if wide else value.type)
            self._append("ConvertFloats", written, self._converted[value])
        return self._converted[value]

    def _append(self, op_type: str, source: Value, result: Value) -> None:
        node = self._origin
        origins = node.origins or (node,)
        self._nodes.append(Node(op_type, (source,), (result,), {}, "ortcore", node.name, origins))


def _padded(flags: list[bool], length: int) -> list[bool]:
    return (flags + [False] * length)[:length]
