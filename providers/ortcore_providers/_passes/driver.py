"""The rewrite driver. Rules only propose replacements, and it makes the edits in linear time."""

from __future__ import annotations

import dataclasses
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from ortcore_providers._contract.roles import Declined
from ortcore_providers._errors import Fail
from ortcore_providers._graph.builder import NodeBuilder
from ortcore_providers._graph.element_types import Array
from ortcore_providers._graph.graph import Graph, Node, Value, cached_property
from ortcore_providers._graph.value_types import TensorType
from ortcore_providers._operators.analysis import ShapeAnalysis
from ortcore_providers._operators.symbolic import Size, Sizes

Replacement: TypeAlias = Node | Sequence[Node] | Declined | None
_Function: TypeAlias = Callable[[Node, "RewriteContext"], Replacement]

_LOG = logging.getLogger("ortcore.rewrites")
_MAX_STEPS = 1000  # For one of the graph's nodes. Only rules that undo each other get that far.


@dataclasses.dataclass(eq=False, repr=False)
class Rewrite:
    """A rule for `apply_rewrites` or `KernelBackend.rewrites`. Make one with `rewrite`."""

    _operators: tuple[str, ...]
    _function: _Function


def rewrite(*operators: str) -> Callable[[_Function], Rewrite]:
    """Make a rule of `function(node, context)`, for the nodes with these `Node.operator` names.

    The function is given the last node of its pattern, and looks back through `context`. It
    returns nodes, in order, that write that node's outputs; or `Declined` if the pattern is there
    but a guard fails; or None. It edits nothing. An `Identity` stands for "no node at all".
    """
    return lambda function: Rewrite(operators, function)


def apply_rewrites(
    graph: Graph, rules: Iterable[Rewrite], accept: Callable[[Node], bool] | None = None
) -> Graph:
    """Return `graph` with the rules applied and dead nodes removed, and its interface unchanged.

    Nodes are offered in order, each to the rules in order, and what replaces one is offered in
    turn. A replacement is used only if `accept` agrees to all of its nodes. New nodes list those
    that they stand for in `Node.origins`. Control-flow bodies are left as they are. The reasons
    for declining go to the logger "ortcore.rewrites", at debug level.
    """
    return _Editor(graph, rules, accept).run()


class RewriteContext:
    """What a rule may ask about the graph, as it stands after the earlier rewrites."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._producers: dict[Value, Node] = {}
        self._readers: defaultdict[Value, int] = defaultdict(int)
        self._analysis = ShapeAnalysis()
        self._serials = itertools.count(1)

    def producer(self, value: Value | None, *operators: str) -> Node | None:
        """Return the node that writes `value`, if it is one of `operators` or none are given."""
        node = None if value is None else self._producers.get(value)
        return node if node is None or not operators or node.operator in operators else None

    def readers(self, value: Value | None) -> int:
        """Count the nodes that read `value`. Being an output of the graph counts as one."""
        return 0 if value is None else self._readers[value]

    def private_producer(self, value: Value | None, *operators: str) -> Node | None:
        """As `producer`, but only if `value` has one reader, so that fusing it repeats no work."""
        return self.producer(value, *operators) if self.readers(value) == 1 else None

    def shape(self, value: Value | None) -> Sizes | None:
        """Return a tensor's sizes: numbers, or symbols that are equal only if the sizes are."""
        return self._analysis.shape(value)

    def contents(self, value: Value | None) -> tuple[Size | None, ...] | None:
        """Return what a short list of integers holds, in terms of `shape`; None where unknown."""
        return self._analysis.contents(value)

    def scalar(self, value: Value | None, beside: Value | None) -> float | None:
        """Return a one-element constant, if broadcasting it adds no axis to `beside`."""
        constant = None if value is None else value.constant
        if constant is None or constant.size != 1 or constant.element_type.dtype.kind in "Oc":
            return None
        fits = len(constant.shape) <= len(self.shape(beside) or ())
        return float(constant.numpy().item()) if fits else None

    def builder(self, node: Node) -> NodeBuilder:
        """Return a builder for the nodes that replace `node`. The rule returns its `nodes`."""
        return NodeBuilder(node, self._new_name)

    def new_value(self, like: Value) -> Value:
        """Make a value for a new node to write, with the element type of `like`."""
        element_type = like.element_type
        value_type = like.type if element_type is None else TensorType(element_type)
        return Value(self._new_name(like.name), value_type)

    def new_constant(self, name: str, array: Array) -> Value:
        """Make a constant, with a name that starts with `name` and is not in use."""
        return Value.from_numpy(self._new_name(name), array)

    @cached_property
    def _names(self) -> set[str]:
        return {value.name for node in self._graph.nodes for value in node.reads + node.writes}

    def _new_name(self, stem: str) -> str:
        while (name := f"{stem}~{next(self._serials)}") in self._names:
            pass
        return name


class _Editor:
    """Applies the rules. It keeps exact reader counts, to remove a node as soon as it is dead."""

    def __init__(
        self, graph: Graph, rules: Iterable[Rewrite], accept: Callable[[Node], bool] | None
    ) -> None:
        self._graph = graph
        self._accept = accept
        self._rules: dict[str, list[_Function]] = {}
        for rule in rules:
            for operator in rule._operators:
                self._rules.setdefault(operator, []).append(rule._function)
        self._context = RewriteContext(graph)
        self._readers = self._context._readers
        self._producers = self._context._producers
        self._placed: dict[Node, None] = {}
        self._anchors: dict[Node, Node] = {}  # The original node at which each one was made.
        self._aliases: dict[Value, Value] = {}  # What to read in place of a dropped node's output.
        self._renames: dict[Value, Value] = {}  # What to write, where that output must stay.
        # Outputs and captures must stay the values that they are.
        self._pinned = {v for n in graph.nodes for body in n.subgraphs for v in body.captures}
        self._pinned.update(graph.outputs)
        # The positions of the original nodes that each live node replaces. Those of a dropped
        # Identity wait in `_dropped`, and go to the next reader of its output.
        self._origins: dict[Node, list[int]] = {}
        self._dropped: dict[Value, list[int]] = {}

    def run(self) -> Graph:
        nodes = self._graph.nodes
        self._count(self._graph.outputs, 1)
        for position in reversed(range(len(nodes))):
            if self._is_live(nodes[position]):
                self._origins[nodes[position]] = [position]
                self._count(nodes[position].reads, 1)
        operators = {node.operator for node in nodes}
        if len(self._origins) == len(nodes) and operators.isdisjoint(["Identity", *self._rules]):
            return self._graph
        for original in nodes:
            self._rewrite(original)
        return dataclasses.replace(self._graph, nodes=tuple(map(self._finish, self._placed)))

    def _count(self, values: Iterable[Value], readers: int) -> None:
        for value in values:
            self._readers[value] += readers

    def _rewrite(self, original: Node) -> None:
        pending = [original] if original in self._origins else []
        for _ in range(_MAX_STEPS):
            if not pending:
                return
            node = self._redirect(pending.pop())
            self._anchors[node] = original
            pending.extend(reversed(self._visit(node)))
        raise Fail(f"The rewrites of {original} never end: rules undo each other.")

    def _finish(self, node: Node) -> Node:
        nodes, positions = self._graph.nodes, self._origins[node]
        is_original = len(positions) == 1 and nodes[positions[0]] is node
        if is_original and self._renames.keys().isdisjoint(node.writes):
            return node
        anchor, sources = self._anchors[node], [nodes[position] for position in sorted(positions)]
        return dataclasses.replace(
            node,
            outputs=tuple(value and self._renames.get(value, value) for value in node.outputs),
            name=node.name or anchor.name,
            origins=tuple(origin for n in sources or [anchor] for origin in n.origins or (n,)),
        )

    def _is_live(self, node: Node) -> bool:
        return any(map(self._readers.get, node.writes))

    def _redirect(self, node: Node) -> Node:
        """Make a node read the values that stand in for those of dropped nodes."""
        if not self._aliases or self._aliases.keys().isdisjoint(node.reads):
            return node
        inputs = tuple(value and self._aliases.get(value, value) for value in node.inputs)
        new = dataclasses.replace(node, inputs=inputs)
        self._count([self._aliases.get(value, value) for value in node.reads], -1)
        self._count(new.reads, 1)
        dropped = [self._dropped.pop(value, []) for value in node.reads]
        self._origins[new] = _merge([self._origins.pop(node), *dropped])
        return new

    def _visit(self, node: Node) -> Sequence[Node]:
        """Place or drop a node, or return those that replace it."""
        if not self._is_live(node):
            self._release(node)
            return ()
        if self._can_drop(node):
            self._drop(node)
            return ()
        self._context._analysis.visit(node)
        for function in self._rules.get(node.operator, ()):
            if nodes := self._ask(function, node):
                for new in nodes:
                    self._count(new.reads, 1)
                    self._origins[new] = []
                main = max(reversed(nodes), key=lambda new: new.operator != "Reshape")
                # The other new nodes inherit the origins of removed nodes with the same operator.
                successors = {new.operator: new for new in nodes if new.operator != main.operator}
                self._origins[main] = self._release(node, successors)
                return nodes
        self._placed[node] = None
        for value in node.writes:
            self._producers[value] = node
        return ()

    def _ask(self, function: _Function, node: Node) -> Sequence[Node]:
        answer = function(node, self._context)
        if answer is None:
            return ()
        if isinstance(answer, Declined):
            _LOG.debug("%s declined %s: %s", function.__name__, node, answer)
            return ()
        nodes = [answer] if isinstance(answer, Node) else answer
        written = {value for new in nodes for value in new.writes}
        for value in node.writes:
            if self._readers[value] and value not in written:
                raise Fail(
                    f"The rule {function.__name__} replaced {node} with nodes that do not write "
                    f"its output {value.name!r}."
                )
        if self._accept and not all(self._can_drop(new) or self._accept(new) for new in nodes):
            _LOG.debug("%s declined %s: the result was not accepted", function.__name__, node)
            return ()
        return nodes

    def _can_drop(self, node: Node) -> bool:
        if node.operator != "Identity":
            return False
        source, result = node.reads[0], node.writes[0]
        private = self._readers[source] == 1 and source in self._producers
        return private or result not in self._pinned

    def _drop(self, identity: Node) -> None:
        source, result = identity.reads[0], identity.writes[0]
        if result in self._pinned:
            # The source keeps its one reader, so that its producer stays alive.
            self._renames[source] = result
            writer = self._producers[source]
            self._origins[writer] = _merge([self._origins[writer], self._origins.pop(identity)])
            return
        self._aliases[result] = source
        self._readers[source] += self._readers.pop(result)
        origins = self._release(identity)
        producer = self._producers.get(source)
        if producer is not None and len(self._origins[producer]) > 1:
            self._origins[producer] = _merge([self._origins[producer], origins])
        else:
            self._dropped[result] = origins

    def _release(self, last: Node, successors: Mapping[str, Node] | None = None) -> list[int]:
        """Remove a node and all that only it needed. Return the origins that are not inherited."""
        dying, origins = [last], []
        while dying:
            node = dying.pop()
            if successors and node is not last and (successor := successors.get(node.operator)):
                self._origins[successor] = _merge(
                    [self._origins[successor], self._origins.pop(node)]
                )
            else:
                origins.append(self._origins.pop(node))
            for value in node.reads:
                self._readers[value] -= 1
                producer = None if self._readers[value] else self._producers.get(value)
                if producer is not None and not self._is_live(producer):
                    del self._placed[producer]
                    for output in producer.writes:
                        del self._producers[output]
                    dying.append(producer)
        return _merge(origins)


def _merge(lists: list[list[int]]) -> list[int]:
    """Join lists into the longest of them, so that a chain of merges stays linear."""
    longest = max(lists, key=len)
    for other in lists:
        if other is not longest:
            longest.extend(other)
    return longest
