"""One session's use of one of onnxruntime's providers."""

from __future__ import annotations

from collections.abc import Container, Sequence

from ortcore_onnxruntime._inbound import libraries
from ortcore_onnxruntime._inbound.claims import Prober
from ortcore_onnxruntime._inbound.export import Started, one_node_graph, start
from ortcore_onnxruntime._inbound.program import create_program, is_transferable
from ortcore_onnxruntime._inbound.runtime import CPU, Target, call
from ortcore_providers import (
    Backend,
    Claims,
    CompileContext,
    Declined,
    Graph,
    Node,
    OrtError,
    OutOfMemory,
    Program,
)


class BridgedBackend(Backend):
    """Makes an onnxruntime session for each partition."""

    def __init__(self, target: Target, operators: Container[str] | None) -> None:
        """With `operators`, it takes only those."""
        self._target = target
        self._operators = operators
        self._prober = Prober(target)
        # Binding copies inputs to the device outside onnxruntime's own lock. On WebGPU, two threads
        # that do so at once crash the process.
        self.concurrent = target.provider == CPU
        # On its CPU provider, a lowering would be slower than the next provider's own kernel.
        self.lowerings = target.provider != CPU and operators is None
        # A missing driver or a bad option must be an error, not a reason to decline every node.
        doing = f"start its {target.provider}"
        call(doing, lambda: start(target, one_node_graph(), target.settings()))
        libraries.open_targets[self] = target

    def use_operator_libraries(self, paths: Sequence[str]) -> None:
        self._target = self._target._replace(operator_libraries=tuple(paths))
        self._prober = Prober(self._target)

    def claim(self, graph: Graph, nodes: Sequence[Node]) -> Claims:
        reasons = {
            node: "it runs only the operators of the session's custom operator libraries"
            for node in nodes
            if self._operators is not None and node.operator not in self._operators
        }
        reasons |= self._prober.refusals(graph, [node for node in nodes if node not in reasons])
        return Claims([(node,) for node in nodes if node not in reasons], reasons)

    def compile(self, partition: Graph, context: CompileContext) -> Program | Declined:
        if not is_transferable(partition.inputs, partition.outputs):
            return "onnxruntime's Python API cannot pass its partition's types in one run"
        try:
            started = call("load its partition", self._start, partition, context)
        except OutOfMemory:
            raise
        except OrtError as error:
            return str(error)
        return create_program(started, partition, on_cpu=self._target.provider == CPU)

    def close(self) -> None:
        libraries.open_targets.pop(self, None)

    def _start(self, partition: Graph, context: CompileContext) -> Started:
        # Each session has its own threads. They are of no use to another provider, and they must
        # not spin between runs, while ortcore's own threads work on the next partition.
        threads = context.threads if self._target.provider == CPU else 1
        settings = self._target.settings(threads, context.optimize)
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        return start(self._target, partition, settings)
