"""The simulated device's backend."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence

from ortcore_providers import ArenaConfig, Data, KernelBackend, KernelProgram, Node, RunContext
from ortcore_providers._simulated.kernels import KERNELS
from ortcore_providers._simulated.memory import AddressSpace
from ortcore_providers._simulated.options import SimulatedOptions
from ortcore_providers._simulated.stream import submit


class SimulatedBackend(KernelBackend):
    def __init__(self, space: AddressSpace, options: SimulatedOptions) -> None:
        super().__init__(KERNELS)
        self.space = space
        self._latency_s = options.latency_ms / 1000
        allowed = options.operator_names
        self._excluded = set() if allowed is None else set(KERNELS.operators) - allowed
        if options.memory_limit is not None:
            self.arena = ArenaConfig(limit=options.memory_limit, exact=True)

    def decline(self, node: Node) -> str | None:
        if node.operator in self._excluded:
            return f"{node.operator} is not in the 'operators' option"
        return super().decline(node)

    def run(
        self, program: KernelProgram, inputs: Sequence[Data], context: RunContext
    ) -> Sequence[Data]:
        if self._latency_s:
            submit(context.stream, functools.partial(time.sleep, self._latency_s))
        return super().run(program, inputs, context)
