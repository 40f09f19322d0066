"""What `ortcore` needs from this package beyond its public names. Providers must not use it.

It is the only private module here that the core may import.
"""

from collections.abc import Callable, Sequence

from ortcore_providers._contract.contexts import ProvisionalShape
from ortcore_providers._contract.disk_cache import CACHE_DIR
from ortcore_providers._contract.external_allocator import Function
from ortcore_providers._contract.roles import Backend
from ortcore_providers._graph.builder import trimmed
from ortcore_providers._graph.element_types import Array
from ortcore_providers._graph.graph import (
    ML_OPSET,
    Graph,
    Node,
    cached_property,
    without_dead_nodes,
)
from ortcore_providers._graph.schemas import Parameter, Schema, find_schema, standard_operators
from ortcore_providers._graph.value_types import Dimension
from ortcore_providers._imports import delaying_fork, import_atomically, import_on_use
from ortcore_providers._native import (
    FastIoCheck,
    Lock,
    Pages,
    ProtobufDecoder,
    Statistics,
    byte_count,
    call_off_main_thread,
    consume_dlpack,
    describe_dlpack,
    export_dlpack,
    finalizer,
    overlap,
)
from ortcore_providers._operators.analysis import ShapeAnalysis
from ortcore_providers._operators.host import can_evaluate, constant_shapes, evaluate
from ortcore_providers._operators.index import OPERATORS, RANDOM_OPERATORS
from ortcore_providers._operators.symbolic import Sizes
from ortcore_providers._passes.half_precision import MOVEMENT
from ortcore_providers._public_names import publish, redirect_pickles
from ortcore_providers._threads import WorkerPool

__all__ = [
    "CACHE_DIR",
    "ML_OPSET",
    "MOVEMENT",
    "OPERATORS",
    "RANDOM_OPERATORS",
    "Dimension",
    "FastIoCheck",
    "Function",
    "Lock",
    "Pages",
    "Parameter",
    "ProtobufDecoder",
    "ProvisionalShape",
    "Schema",
    "ShapeAnalysis",
    "Sizes",
    "Statistics",
    "WorkerPool",
    "byte_count",
    "cached_property",
    "call_off_main_thread",
    "can_evaluate",
    "constant_shapes",
    "consume_dlpack",
    "delaying_fork",
    "describe_dlpack",
    "evaluate",
    "export_dlpack",
    "finalizer",
    "find_schema",
    "import_on_use",
    "overlap",
    "publish",
    "redirect_pickles",
    "run_reference",
    "standard_operators",
    "supposing",
    "trimmed",
    "without_dead_nodes",
]


def supposing(backend: Backend, has_kernel: Callable[[Node], bool]) -> Backend:
    """Return a backend that claims as `backend` would if it had kernels for some more nodes."""
    import_atomically("ortcore_providers._kernels.supposing")
    from ortcore_providers._kernels.supposing import Supposing

    return Supposing(backend, has_kernel)


def run_reference(node: Node) -> Sequence[Array] | None:
    """Compute a node of constants on the reference provider. Return None if it declines."""
    import_atomically("ortcore_providers._reference.interpreter")
    from ortcore_providers._reference.interpreter import decline, prepare

    if decline(node) is not None:
        return None
    tensors = {value: value.constant.read() for value in node.reads if value.constant}
    return prepare(Graph((node,), (), node.writes), tensors.__getitem__).run([])
