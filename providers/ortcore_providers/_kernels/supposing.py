"""A stand-in for a backend that claims as if it had more kernels, for `ortcore explain`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ortcore_providers._contract.contexts import CompileContext
from ortcore_providers._contract.roles import Backend, Claims, Declined
from ortcore_providers._graph.graph import Graph, Node
from ortcore_providers._kernels.backend import KernelBackend
from ortcore_providers._kernels.placement import Kernels
from ortcore_providers._kernels.table import KernelTable


class Supposing(KernelBackend):
    """Claims what `real` does, and the nodes for which `has_kernel` is true."""

    def __init__(self, real: Backend, has_kernel: Callable[[Node], bool]) -> None:
        super().__init__(KernelTable())
        self.lowerings = real.lowerings
        self._real = real
        self._has_kernel = has_kernel

    def decline(self, node: Node) -> Declined | None:
        return None if self._has_kernel(node) else self._real.decline(node)

    def claim(self, graph: Graph, nodes: Sequence[Node]) -> Claims:
        if type(self._real).claim is KernelBackend.claim:
            return super().claim(graph, nodes)  # Views follow the supposed kernels too.
        claims = self._real.claim(graph, nodes)
        taken = {node for group in claims.groups for node in group}
        more = [(node,) for node in nodes if node not in taken and self._has_kernel(node)]
        return Claims([*claims.groups, *more], claims.reasons, claims.on_host)

    def compile(self, partition: Graph, context: CompileContext) -> Declined:
        return "its kernels are only supposed"

    def _match(self, nodes: Sequence[Node]) -> tuple[Kernels, dict[Node, str]]:
        assert isinstance(self._real, KernelBackend)
        kernels, reasons = self._real._match(nodes)
        supposed = {}
        for node in filter(self._has_kernel, list(reasons)):
            if node.operator not in self._table._kernels:
                self._table.kernel(node.operator, rule=lambda *_: ((), None))(lambda *_: None)
            supposed[node] = self._table._kernels[node.operator][0]
            del reasons[node]
        return {**kernels, **supposed}, reasons
