"""All that the author of an ortcore provider imports."""

import typing as _typing

from ortcore_providers import _strings  # noqa: F401 (Native code would import it in mid-run.)
from ortcore_providers._allocator import Allocator, ArenaConfig, HostAllocator, MemoryKind
from ortcore_providers._constant import Constant
from ortcore_providers._contexts import CompileContext, Profiler, RunContext
from ortcore_providers._contract import (
    CONTRACT_VERSION,
    Backend,
    Claims,
    Declined,
    Device,
    DeviceIdentity,
    DeviceType,
    Program,
    Provider,
    Stream,
    TypeRule,
    hookimpl,
)
from ortcore_providers._data import Data, Sparse
from ortcore_providers._disk_cache import DiskCache
from ortcore_providers._element_types import Array, ElementType
from ortcore_providers._errors import (
    Cancelled,
    DeviceLost,
    Fail,
    InvalidArgument,
    OrtError,
    OutOfMemory,
    Unavailable,
)
from ortcore_providers._export import to_onnx
from ortcore_providers._external_allocator import ExternalAllocator
from ortcore_providers._graph import OPSET, Graph, Node, Value
from ortcore_providers._half_precision import widen_halves
from ortcore_providers._headers import get_include
from ortcore_providers._imports import call_importing, import_atomically
from ortcore_providers._native import Arena, Buffer, Cancellation, Tensor, uninterruptible
from ortcore_providers._rewrites import (
    STANDARD_REWRITES,
    Rewrite,
    RewriteContext,
    apply_rewrites,
    rewrite,
)
from ortcore_providers._value_types import (
    MapType,
    OptionalType,
    SequenceType,
    SparseType,
    TensorType,
    ValueType,
)

if _typing.TYPE_CHECKING:
    from ortcore_providers._kernels.backend import KernelBackend
    from ortcore_providers._kernels.program import KernelProgram
    from ortcore_providers._kernels.rules import shape_rule
    from ortcore_providers._kernels.rules.windows import Window
    from ortcore_providers._kernels.steps import Call
    from ortcore_providers._kernels.table import KernelTable
else:

    def __getattr__(name: str) -> object:
        """Import kernel tables on first use, as a session on the CPU needs none."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_atomically("ortcore_providers._kernels"), name)


__all__ = [
    "CONTRACT_VERSION",
    "OPSET",
    "STANDARD_REWRITES",
    "Allocator",
    "Arena",
    "ArenaConfig",
    "Array",
    "Backend",
    "Buffer",
    "Call",
    "Cancellation",
    "Cancelled",
    "Claims",
    "CompileContext",
    "Constant",
    "Data",
    "Declined",
    "Device",
    "DeviceIdentity",
    "DeviceLost",
    "DeviceType",
    "DiskCache",
    "ElementType",
    "ExternalAllocator",
    "Fail",
    "Graph",
    "HostAllocator",
    "InvalidArgument",
    "KernelBackend",
    "KernelProgram",
    "KernelTable",
    "MapType",
    "MemoryKind",
    "Node",
    "OptionalType",
    "OrtError",
    "OutOfMemory",
    "Profiler",
    "Program",
    "Provider",
    "Rewrite",
    "RewriteContext",
    "RunContext",
    "SequenceType",
    "Sparse",
    "SparseType",
    "Stream",
    "Tensor",
    "TensorType",
    "TypeRule",
    "Unavailable",
    "Value",
    "ValueType",
    "Window",
    "apply_rewrites",
    "call_importing",
    "get_include",
    "hookimpl",
    "import_atomically",
    "rewrite",
    "shape_rule",
    "to_onnx",
    "uninterruptible",
    "widen_halves",
]
