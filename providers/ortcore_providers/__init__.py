"""The public interface for writing an ortcore provider."""

import typing as _typing

from ortcore_providers import _imports, _public_names
from ortcore_providers._contract.allocator import Allocator, ArenaConfig, HostAllocator, MemoryKind
from ortcore_providers._contract.bridge import Bridge
from ortcore_providers._contract.contexts import CompileContext, Profiler, RunContext
from ortcore_providers._contract.disk_cache import DiskCache
from ortcore_providers._contract.external_allocator import ExternalAllocator
from ortcore_providers._contract.headers import get_include
from ortcore_providers._contract.roles import (
    CONTRACT_VERSION,
    Backend,
    Claims,
    Declined,
    Device,
    DeviceIdentity,
    DeviceType,
    Program,
    Provider,
    TypeRule,
    hookimpl,
)
from ortcore_providers._contract.steps import StepDescription
from ortcore_providers._contract.stream import Stream
from ortcore_providers._errors import (
    Cancelled,
    DeviceLost,
    Fail,
    InvalidArgument,
    OrtError,
    OutOfMemory,
    Unavailable,
)
from ortcore_providers._graph import strings as _strings  # noqa: F401 (Native code needs it.)
from ortcore_providers._graph.builder import DerivedConstant, NodeBuilder
from ortcore_providers._graph.constant import Constant
from ortcore_providers._graph.data import Data, Sparse
from ortcore_providers._graph.element_types import Array, ElementType
from ortcore_providers._graph.export import to_onnx
from ortcore_providers._graph.graph import OPSET, Graph, Node, Value
from ortcore_providers._graph.value_types import (
    MapType,
    OptionalType,
    SequenceType,
    SparseType,
    TensorType,
    ValueType,
)
from ortcore_providers._imports import call_importing, import_atomically
from ortcore_providers._native import (
    Arena,
    Buffer,
    Cancellation,
    Tensor,
    finalizer,
    uninterruptible,
)
from ortcore_providers._operators.index import PRIMITIVES
from ortcore_providers._passes import (
    DECODER_REWRITES,
    MOVEMENT_REWRITES,
    STANDARD_REWRITES,
    Epilogue,
    Rewrite,
    RewriteContext,
    apply_rewrites,
    fold_into_convolution,
    rewrite,
)
from ortcore_providers._passes.half_precision import widen_halves

if _typing.TYPE_CHECKING:
    from ortcore_providers._contract.gpu_options import GpuOptions
    from ortcore_providers._kernels.arrays import (
        ArrayBackend,
        ArrayDevice,
        ArrayLibrary,
        ArrayOperation,
        ArrayTable,
    )
    from ortcore_providers._kernels.backend import KernelBackend
    from ortcore_providers._kernels.program import KernelProgram
    from ortcore_providers._kernels.steps import Call
    from ortcore_providers._kernels.strides import StridedView, merge_axes, strides_of
    from ortcore_providers._kernels.table import KernelTable
    from ortcore_providers._lowerings.index import lower
    from ortcore_providers._operators.geometry import (
        AttentionSizes,
        Axis,
        AxisPadding,
        AxisSamples,
        Diagonal,
        FillValue,
        MatMulSizes,
        Permutation,
        Progression,
        ReducedAxes,
        Repeats,
        SliceRanges,
        SplitPoints,
        Window,
    )
    from ortcore_providers._operators.index import shape_rule
    from ortcore_providers._passes.qdq import QdqGroup, Quantized
    from ortcore_providers._passes.qdq_claims import claim_qdq_groups, group_qdq_nodes
    from ortcore_providers._passes.quantization import QDQ_REWRITES, fuse_block_weights
else:

    def __dir__():
        return list({*globals(), *__all__})

    # Most sessions on the CPU need none of these.
    __getattr__ = _imports.import_on_use(
        __name__,
        "_operators.geometry",
        "_passes.quantization",
        "_contract.gpu_options",
        "_lowerings.index",
        "_kernels",
        "_kernels.arrays",
    )


__all__ = [
    "CONTRACT_VERSION",
    "DECODER_REWRITES",
    "MOVEMENT_REWRITES",
    "OPSET",
    "PRIMITIVES",
    "QDQ_REWRITES",
    "STANDARD_REWRITES",
    "Allocator",
    "Arena",
    "ArenaConfig",
    "Array",
    "ArrayBackend",
    "ArrayDevice",
    "ArrayLibrary",
    "ArrayOperation",
    "ArrayTable",
    "AttentionSizes",
    "Axis",
    "AxisPadding",
    "AxisSamples",
    "Backend",
    "Bridge",
    "Buffer",
    "Call",
    "Cancellation",
    "Cancelled",
    "Claims",
    "CompileContext",
    "Constant",
    "Data",
    "Declined",
    "DerivedConstant",
    "Device",
    "DeviceIdentity",
    "DeviceLost",
    "DeviceType",
    "Diagonal",
    "DiskCache",
    "ElementType",
    "Epilogue",
    "ExternalAllocator",
    "Fail",
    "FillValue",
    "GpuOptions",
    "Graph",
    "HostAllocator",
    "InvalidArgument",
    "KernelBackend",
    "KernelProgram",
    "KernelTable",
    "MapType",
    "MatMulSizes",
    "MemoryKind",
    "Node",
    "NodeBuilder",
    "OptionalType",
    "OrtError",
    "OutOfMemory",
    "Permutation",
    "Profiler",
    "Program",
    "Progression",
    "Provider",
    "QdqGroup",
    "Quantized",
    "ReducedAxes",
    "Repeats",
    "Rewrite",
    "RewriteContext",
    "RunContext",
    "SequenceType",
    "SliceRanges",
    "Sparse",
    "SparseType",
    "SplitPoints",
    "StepDescription",
    "Stream",
    "StridedView",
    "Tensor",
    "TensorType",
    "TypeRule",
    "Unavailable",
    "Value",
    "ValueType",
    "Window",
    "apply_rewrites",
    "call_importing",
    "claim_qdq_groups",
    "finalizer",
    "fold_into_convolution",
    "fuse_block_weights",
    "get_include",
    "group_qdq_nodes",
    "hookimpl",
    "import_atomically",
    "lower",
    "merge_axes",
    "rewrite",
    "shape_rule",
    "strides_of",
    "to_onnx",
    "uninterruptible",
    "widen_halves",
]

_public_names.publish(__name__, map(globals().get, __all__))
_public_names.redirect_pickles(
    __name__, ["_allocator", "_contract", "_element_types", "_graph", "_value_types"]
)
