"""Turns a partition into one native plan."""

from __future__ import annotations

from collections.abc import Sequence

from ortcore_cpu import _native
from ortcore_cpu._lowering import lower_partition
from ortcore_cpu._table import load_table
from ortcore_providers import (
    ArenaConfig,
    Backend,
    CompileContext,
    Data,
    Fail,
    Graph,
    Node,
    Program,
    RunContext,
)


class CpuBackend(Backend):
    def __init__(self, arena: ArenaConfig | None = None) -> None:
        _native.instruction_set()  # A wrong ORTCORE_CPU_ISA fails here, not in the first run.
        self.arena = arena
        self._table = load_table(whole=False)

    def decline(self, node: Node) -> str | None:
        return self._table.decline(node)

    def compile(self, partition: Graph, context: CompileContext) -> Program:
        return CpuProgram(lower_partition(partition, self._table, context))


class CpuProgram(Program):
    def __init__(self, plan: _native.Plan) -> None:
        self._plan: _native.Plan | None = plan

    def run(self, inputs: Sequence[Data], context: RunContext) -> Sequence[Data]:
        if self._plan is None:
            raise Fail("The program has been closed.")
        return self._plan.run(inputs, context)

    def close(self) -> None:
        self._plan = None
