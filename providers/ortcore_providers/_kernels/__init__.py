"""Makes a backend out of a table of kernels.

At load time, `claims` chooses the nodes, `placement` decides which are shape arithmetic for the
host, and `schedule` orders the rest. For each new set of input shapes, `plan` applies the shape
rules and builds the `steps` that `program` then runs.
"""

from ortcore_providers._kernels.backend import KernelBackend
from ortcore_providers._kernels.program import KernelProgram
from ortcore_providers._kernels.steps import Call
from ortcore_providers._kernels.strides import StridedView, merge_axes, strides_of
from ortcore_providers._kernels.table import KernelTable
from ortcore_providers._operators.index import shape_rule
from ortcore_providers._passes.qdq_claims import claim_qdq_groups, group_qdq_nodes

__all__ = [
    "Call",
    "KernelBackend",
    "KernelProgram",
    "KernelTable",
    "StridedView",
    "claim_qdq_groups",
    "group_qdq_nodes",
    "merge_axes",
    "shape_rule",
    "strides_of",
]
