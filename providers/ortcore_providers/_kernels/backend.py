"""The backend that runs a table of kernels."""

from __future__ import annotations

from collections.abc import Sequence

from ortcore_providers._contract.contexts import CompileContext, RunContext
from ortcore_providers._contract.roles import Backend, Claims, Declined, Program
from ortcore_providers._graph.data import Data
from ortcore_providers._graph.graph import Graph, Node
from ortcore_providers._kernels.claims import choose, group
from ortcore_providers._kernels.placement import Kernels, host_nodes, is_shape_query, is_view
from ortcore_providers._kernels.program import KernelProgram
from ortcore_providers._kernels.schedule import Schedule
from ortcore_providers._kernels.table import Kernel, KernelTable
from ortcore_providers._passes.driver import Rewrite, apply_rewrites

_STAYS_ELSEWHERE = "views and shape arithmetic stay with the nodes around them, which run elsewhere"


class KernelBackend(Backend):
    """Claims, compiles and runs whatever a table has kernels for.

    Subclass it to set `Backend`'s attributes, to keep a session's state for kernels to find as
    `call.backend`, to fuse with `rewrites`, to `decline` more, or to wrap each `run`.
    """

    rewrites: Sequence[Rewrite] = ()
    """Rewrites to apply wherever their results have kernels, unless optimisation is off."""
    _program_class = KernelProgram

    def __init__(self, kernels: KernelTable) -> None:
        self._table = kernels

    def run(
        self, program: KernelProgram, inputs: Sequence[Data], context: RunContext
    ) -> Sequence[Data]:
        """Run one of this backend's programs. Override it to batch, record or replay launches."""
        return program.launch(inputs, context)

    def decline(self, node: Node) -> Declined | None:
        """Return why no kernel takes `node`, or None if one does or if it is a view."""
        found = self._table._find(node)
        return found if isinstance(found, Declined) and not is_view(node) else None

    def claim(self, graph: Graph, nodes: Sequence[Node]) -> Claims:
        """Claim the nodes that have kernels, and the views and shape arithmetic around them."""
        kernels, reasons = self._match(nodes)
        host = host_nodes(nodes, kernels)
        chosen = choose(graph, nodes, kernels, host)
        claimed = [node for node in nodes if node in chosen]
        # Keep Shape and Size in their input's partition, and a view in its source's.
        tied = {node for node in claimed if node in host and not is_shape_query(node)}
        tied |= {
            node
            for node in claimed
            if (node in host or kernels[node] is None) and graph.producer(node.reads[0]) is None
        }
        return Claims(
            group(graph, claimed, tied),
            {
                node: _STAYS_ELSEWHERE if node in host else reasons.get(node, _STAYS_ELSEWHERE)
                for node in nodes
                if node not in chosen
            },
            {value.name: node in host for node in claimed for value in node.writes},
        )

    def compile(self, partition: Graph, context: CompileContext) -> Program | Declined:
        """Apply `rewrites`, prepare the kernels and place the weights."""
        if self.rewrites and context.optimize:
            partition = apply_rewrites(partition, self.rewrites, lambda new: not self.decline(new))
        kernels, reasons = self._match(partition.nodes)
        on_host = context.on_host
        given = [value for value in partition.inputs if on_host.get(value.name)]
        wanted = [v for node in partition.nodes for v in node.writes if on_host.get(v.name)]
        host = host_nodes(partition.nodes, kernels, given, wanted)
        for node, reason in reasons.items():
            if node not in host:
                return f"{node}: {reason}"
        return self._program_class(self, Schedule(partition, kernels, host, self, context))

    def _match(self, nodes: Sequence[Node]) -> tuple[Kernels, dict[Node, str]]:
        kernels: dict[Node, Kernel | None] = {}
        reasons = {}
        for node in nodes:
            found = self._table._find(node)
            if (reason := self.decline(node)) is not None:
                reasons[node] = reason
            elif isinstance(found, Kernel):
                kernels[node] = found
            elif is_view(node):
                kernels[node] = None
            else:
                reasons[node] = found
        return kernels, reasons
