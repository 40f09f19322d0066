"""From nodes to native steps."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ortcore_cpu import _native
from ortcore_cpu._numpy_step import NumpyStep
from ortcore_cpu._table import Table
from ortcore_cpu._types import HALVES
from ortcore_providers import (
    Array,
    Buffer,
    CompileContext,
    Constant,
    ElementType,
    Fail,
    Graph,
    Node,
    OptionalType,
    Profiler,
    SequenceType,
    Tensor,
    TensorType,
    Value,
    apply_rewrites,
    widen_halves,
)

if TYPE_CHECKING:
    from ortcore_cpu._native import _Kernel, _Step

Operands: TypeAlias = Sequence[Value | None]

_OMITTED = -1


@dataclasses.dataclass(frozen=True, slots=True)
class Body:
    """A lowered graph, to give to a step as an attribute."""

    number: int
    outputs: tuple[Value, ...]


class Emitter:
    """What a lowering function writes its node's steps to.

    A constant becomes a weight only when a step reads it, so one that is packed is not also kept.
    """

    def __init__(self, plan: _native.Plan, table: Table, context: CompileContext) -> None:
        self.context = context
        self._plan = plan
        self._table = table
        self._slots: dict[Value, int] = {}
        self._sources: dict[int, list[int]] = {}  # The slots whose bytes a slot may share.
        self._widened: dict[Value, Value] = {}
        self._halves: dict[Value, Value] = {}  # The reverse of that.
        self._steps: list[_Step] = []
        self._records: list[tuple[str, Sequence[Node]]] = []
        self._node = Node("", (), ())

    def step(
        self,
        name: str,
        inputs: Operands,
        outputs: Operands,
        attributes: Mapping[str, Any] | None = None,
        *,
        view: bool = False,
    ) -> None:
        """Add the native step registered as `name`.

        An attribute is a number, a string, a sequence of either, a `Body`, or None for none.
        `view` says that the first output is all the bytes of the first input, so that whatever
        writes those can write them straight to where the partition's output goes.
        """
        given = attributes or {}
        bodies = {key: value.number for key, value in given.items() if isinstance(value, Body)}
        plain = {
            key: value for key, value in given.items() if value is not None and key not in bodies
        }
        self._add(name, name, inputs, outputs, plain, bodies)
        if view and inputs and outputs:
            self.shares(outputs[0], inputs[0])

    def numpy(self, kernel: Callable[..., Any], inputs: Operands, outputs: Operands) -> None:
        """Add a step that calls `kernel(*inputs)` with the GIL.

        A tensor comes as a read-only array, good only during the call; a sequence as a list or
        `SequenceVersion` of `Tensor`; an omitted input or empty optional as None. Return a result,
        or a tuple of them. Arrays are converted to the output's type and copied, and a list may mix
        them with tensors.
        """
        types = [None if value is None else value.type for value in outputs]
        step = NumpyStep(kernel, self._label(), types)
        self._add(f"{self._node.op_type} (NumPy)", step, inputs, outputs, {}, {})

    def lower(self, node: Node) -> None:
        """Add the steps of another node, as part of the current one."""
        entry = self._table.find(node)
        if isinstance(entry, str):
            raise Fail(f"The CPU provider cannot lower {node}: {entry}.")
        # `widen_halves` has done this for the graph's own nodes, but not for a lowering's parts.
        if entry.widen and any(v.element_type in HALVES for v in node.reads + node.writes):
            inputs = tuple(value and self._widen(value) for value in node.inputs)
            outputs = tuple(
                self.temporary(ElementType.FLOAT) if v and v.element_type in HALVES else v
                for v in node.outputs
            )
            entry.lower(dataclasses.replace(node, inputs=inputs, outputs=outputs), self)
            for wide, narrow in zip(outputs, node.outputs, strict=True):
                if narrow is not None and wide is not narrow:
                    self.step("Cast", [wide], [narrow], {"to": narrow.element_type})
        else:
            entry.lower(node, self)

    def cast(self, value: Value, element_type: ElementType) -> Value:
        """Return a tensor in another element type, converting it if it is not in that one."""
        if value.element_type is element_type:
            return value
        result = Value(value.name, TensorType(element_type, value.shape))
        self.lower(Node("Cast", (value,), (result,), {"to": element_type}))
        return result

    def body(self, graph: Graph) -> Body:
        """Lower a control-flow body."""
        outer = self._steps, self._node
        self._steps = []
        inputs = self._slots_of(graph.inputs)
        for node in graph.nodes:
            self._node = node
            self.lower(node)
        number = self._plan.add_list(self._steps, inputs, self._slots_of(graph.outputs))
        self._steps, self._node = outer
        return Body(number, graph.outputs)

    def temporary(self, element_type: ElementType | None) -> Value:
        """Make a value for one step to write and later ones to read."""
        return Value(self._node.name, TensorType(element_type or ElementType.UINT8))

    def constant(self, array: Array | np.generic) -> Value:
        return Value.from_numpy(self._node.name, np.asarray(array))

    def packed(
        self,
        sources: Sequence[Value],
        layout: str,
        nbytes: int,
        pack: Callable[[Sequence[Array], Array], None],
        element_type: ElementType = ElementType.UINT8,
    ) -> Value:
        """As `CompileContext.packed_weight`, but return a flat tensor for steps to read."""
        buffer = self.packed_bytes(sources, layout, nbytes, pack)
        value = self.temporary(element_type)
        tensor = Tensor(buffer, element_type, [nbytes * 8 // element_type.bits])
        self._plan.add_weight(self._slot_of(value), tensor)
        return value

    def packed_bytes(
        self,
        sources: Sequence[Value],
        layout: str,
        nbytes: int,
        pack: Callable[[Sequence[Array], Array], None],
    ) -> Buffer:
        """As `CompileContext.packed_weight`, but a widened source goes by the model's own.

        A cache knows that one's digest, and so need not read it.
        """
        stored = [self._halves.get(value, value) for value in sources]

        def widen_and_pack(arrays: Sequence[Array], target: Array) -> None:
            pairs = zip(sources, arrays, strict=True)
            pack([x.astype(np.float32) if v in self._halves else x for v, x in pairs], target)

        return self.context.packed_weight(stored, layout, nbytes, widen_and_pack)

    def shares(self, result: Value | None, source: Value | None) -> None:
        """Say that `result` may be all the bytes of `source`. It only ever saves a copy."""
        if result is not None and source is not None:
            self._sources.setdefault(self._slot_of(result), []).append(self._slot_of(source))

    def _add(
        self,
        name: str,
        kernel: str | _Kernel,
        inputs: Operands,
        outputs: Operands,
        attributes: dict[str, Any],
        bodies: dict[str, int],
    ) -> None:
        slots = self._slots_of(inputs), self._slots_of(outputs)
        self._steps.append((len(self._records), self._label(), kernel, *slots, attributes, bodies))
        self._records.append((name, self._node.origins or (self._node,)))

    def _label(self) -> str:
        origins = self._node.origins
        if len(origins) < 2:
            return str(origins[0] if origins else self._node)
        return f"The fused {self._node.op_type} from {origins[0]} to {origins[-1]}"

    def _slots_of(self, values: Operands) -> list[int]:
        return [_OMITTED if value is None else self._slot_of(value) for value in values]

    def _slot_of(self, value: Value) -> int:
        slot = self._slots.get(value)
        if slot is None:
            slot = self._slots[value] = len(self._slots)
            if value.constant is not None:
                self._plan.add_weight(slot, self._weight(value, value.constant))
        return slot

    def _weight(self, value: Value, constant: Constant) -> Tensor:
        if constant.element_type is ElementType.STRING:
            return constant.read()
        if value not in self._halves or not constant.size:
            return self.context.weight(value)

        def copy(sources: Sequence[Array], target: Array) -> None:
            target.view(np.float32)[:] = sources[0].ravel()

        buffer = self.packed_bytes([value], "as float32", constant.nbytes, copy)
        return Tensor(buffer, ElementType.FLOAT, constant.shape)

    def _widen(self, value: Value) -> Value:
        if value.element_type not in HALVES:
            return value
        narrow = value.constant
        if narrow is None:
            return self.cast(value, ElementType.FLOAT)
        if value not in self._widened:
            constant = Constant(
                ElementType.FLOAT,
                narrow.shape,
                lambda: Tensor.from_numpy(narrow.numpy().astype(np.float32)),
            )
            self._widened[value] = Value(
                value.name, TensorType(ElementType.FLOAT, narrow.shape), constant
            )
            self._halves[self._widened[value]] = value
        return self._widened[value]

    def _prepare(self, partition: Graph) -> Graph:
        """Return the graph to lower, with its bodies: fused, and with float32 arithmetic."""
        graph = self._fuse(partition) if self.context.optimize else partition
        return _with_lists(widen_halves(graph, self._computes, self._widen), partition)

    def _computes(self, node: Node) -> bool:
        entry = self._table.find(node)
        return not isinstance(entry, str) and entry.widen

    def _fuse(self, graph: Graph) -> Graph:
        for rules in self._table.fusion_passes():
            graph = apply_rewrites(graph, rules, lambda node: not self._table.decline(node))
        if not any(node.subgraphs for node in graph.nodes):
            return graph
        return dataclasses.replace(graph, nodes=tuple(map(self._fuse_bodies, graph.nodes)))

    def _fuse_bodies(self, node: Node) -> Node:
        if not node.subgraphs:
            return node
        attributes = {
            name: self._fuse(value) if isinstance(value, Graph) else value
            for name, value in node.attributes.items()
        }
        return dataclasses.replace(node, attributes=attributes, origins=node.origins or (node,))

    def _finish(self, outputs: Sequence[Value]) -> None:
        pending = list(enumerate(self._slots_of(outputs)))[::-1]
        destinations = [_OMITTED] * len(self._slots)
        while pending:
            index, slot = pending.pop()
            if destinations[slot] == _OMITTED:
                destinations[slot] = index
                pending.extend((index, source) for source in self._sources.get(slot, ()))
        self._plan.finish(destinations, _Reporter(self._records))


def _with_lists(graph: Graph, partition: Graph) -> Graph:
    """Make each output that may be a `SequenceVersion` the list that the contract asks for."""
    nodes, outputs = list(graph.nodes), list(graph.outputs)
    for index, value in enumerate(partition.outputs):
        content = value.type.element if isinstance(value.type, OptionalType) else value.type
        if isinstance(content, SequenceType) and isinstance(content.element, TensorType):
            source, outputs[index] = outputs[index], Value(value.name, value.type)
            origin = partition.producer(value) or partition.nodes[-1]
            nodes.append(
                Node("ToList", (source,), (outputs[index],), {}, "ortcore_cpu", origins=(origin,))
            )
    return dataclasses.replace(graph, nodes=tuple(nodes), outputs=tuple(outputs))


class _Reporter:
    def __init__(self, records: Sequence[tuple[str, Sequence[Node]]]) -> None:
        self._records = records

    def __call__(self, profiler: Profiler, step: int, start_ns: int, end_ns: int) -> None:
        profiler.record(*self._records[step], start_ns, end_ns)


def lower_partition(partition: Graph, table: Table, context: CompileContext) -> _native.Plan:
    flush = context.config.get("session.set_denormal_as_zero") == "1"
    plan = _native.Plan(context.threads, flush)
    emit = Emitter(plan, table, context)
    emit._finish(emit.body(emit._prepare(partition)).outputs)
    return plan
