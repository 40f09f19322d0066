"""The backend, which compiles a partition to one native plan, and the program that runs it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ortcore_cpu import _native, _table
from ortcore_cpu._lowering import Emitter, Records
from ortcore_cpu._passes import fuse
from ortcore_providers import (
    ArenaConfig,
    Backend,
    CompileContext,
    Data,
    Fail,
    Graph,
    Node,
    OptionalType,
    Program,
    RunContext,
    SequenceType,
    StepDescription,
    TensorType,
    Value,
    import_atomically,
    widen_halves,
)

if TYPE_CHECKING:
    from ortcore_cpu._described import DescribedPlan


class CpuBackend(Backend):
    def __init__(self, arena: ArenaConfig | None = None) -> None:
        _native.instruction_set()  # A wrong ORTCORE_CPU_ISA fails here, not in the first run.
        self.arena = arena

    def decline(self, node: Node) -> str | None:
        return _table.decline(node)

    def compile(self, partition: Graph, context: CompileContext) -> Program:
        flush_denormals = context.config.get("session.set_denormal_as_zero") == "1"
        plan = _native.Plan(context.threads, flush_denormals)
        emit = Emitter(plan, context, _table.lower_node)
        graph = fuse(partition) if context.optimize else partition
        graph = _with_lists(
            widen_halves(graph, _table.widens, emit.widen, _table.stored_values), partition
        )
        outputs, describer = (
            emit.body(_shape_queries_first(graph)).outputs,
            _Describer(emit.records),
        )
        return CpuProgram(plan, emit.finish(graph.inputs, outputs, describer.report), describer)


def _shape_queries_first(graph: Graph) -> Graph:
    """Read the inputs' shapes first, since only an input's last reader may update it in place."""
    inputs = set(graph.inputs)

    def is_later(node: Node) -> bool:
        return node.operator not in ("Shape", "Size") or node.inputs[0] not in inputs

    return dataclasses.replace(graph, nodes=tuple(sorted(graph.nodes, key=is_later)))


def _with_lists(graph: Graph, partition: Graph) -> Graph:
    """Make each output that may be a `SequenceVersion` the list that the contract asks for."""
    nodes, outputs = list(graph.nodes), list(graph.outputs)
    for index, value in enumerate(partition.outputs):
        content = value.type.element if isinstance(value.type, OptionalType) else value.type
        if isinstance(content, SequenceType) and isinstance(content.element, TensorType):
            if (producer := partition.producer(value)) and producer.operator == "SequenceConstruct":
                continue
            source, outputs[index] = outputs[index], Value(value.name, value.type)
            origin = producer or partition.nodes[-1]
            nodes.append(
                Node("ToList", (source,), (outputs[index],), {}, "ortcore_cpu", origins=(origin,))
            )
    return dataclasses.replace(graph, nodes=tuple(nodes), outputs=tuple(outputs))


class _Describer:
    """Puts off describing a plan until that is asked for."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._made: list[DescribedPlan] = []  # If threads race, all use the first.

    def described(self) -> DescribedPlan:
        if not self._made:
            import_atomically("ortcore_cpu._described")
            from ortcore_cpu._described import DescribedPlan

            self._made.append(DescribedPlan(self._records))
        return self._made[0]

    def report(self, *timing: Any) -> None:
        self.described().report(*timing)


class CpuProgram(Program):
    def __init__(
        self, plan: _native.Plan, aliases: Mapping[int, int], describer: _Describer
    ) -> None:
        self.aliases = aliases
        self._describer: _Describer | None = describer
        self._plan: _native.Plan | None = plan

    def run(self, inputs: Sequence[Data], context: RunContext) -> Sequence[Data]:
        if self._plan is None:
            raise Fail("The program has been closed.")
        return self._plan.run(inputs, context)

    def describe_steps(self) -> Sequence[StepDescription]:
        return () if self._describer is None else self._describer.described().steps()

    def close(self) -> None:
        self._plan = self._describer = None
