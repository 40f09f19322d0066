"""What `ortcore` needs from this package beyond its public names. Providers must not use it.

It is the only private module here that the core may import.
"""

from ortcore_providers._contract.disk_cache import CACHE_DIR
from ortcore_providers._contract.external_allocator import Function
from ortcore_providers._graph.value_types import Dimension
from ortcore_providers._imports import delaying_fork
from ortcore_providers._native import (
    FastIoCheck,
    Lock,
    Pages,
    Statistics,
    byte_count,
    call_off_main_thread,
    consume_dlpack,
    describe_dlpack,
    export_dlpack,
    finalizer,
    overlap,
)
from ortcore_providers._public_names import publish, redirect_pickles
from ortcore_providers._threads import WorkerPool

__all__ = [
    "CACHE_DIR",
    "Dimension",
    "FastIoCheck",
    "Function",
    "Lock",
    "Pages",
    "Statistics",
    "WorkerPool",
    "byte_count",
    "call_off_main_thread",
    "consume_dlpack",
    "delaying_fork",
    "describe_dlpack",
    "export_dlpack",
    "finalizer",
    "overlap",
    "publish",
    "redirect_pickles",
]
