"""Runs ortcore's providers inside stock onnxruntime, which this package never imports.

onnxruntime loads `_library`, whose C++ implements its plugin interface and calls the modules here.

    provider   lists the devices and their memories, and opens a session on one
    operators  declares the operators that only the provider defines
    session    offers groups of nodes, and compiles them
    conversion turns onnxruntime's nodes into ortcore's
    grouping   finds the groups that onnxruntime can fuse
    kernel     runs one group
"""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING

from ortcore_providers import InvalidArgument, OrtError, import_atomically

if TYPE_CHECKING:
    from ortcore_onnxruntime._outbound.provider import ExportedProvider

PREFIX = "Ortcore"

# onnxruntime sends these names to its own code, also in builds that lack the provider.
_RESERVED_NAMES = frozenset(
    f"{stem}ExecutionProvider"
    for stem in [
        *("ACL", "ArmNN", "Azure", "CANN", "CoreML", "CPU", "CUDA", "Dml", "Dnnl", "Js"),
        *("MIGraphX", "Nnapi", "NvTensorRTRTX", "OpenVINO", "QNN", "Rknpu", "ROCM", "SNPE"),
        *("Tensorrt", "VitisAI", "VSINPU", "WebGpu", "WebNN", "Xnnpack"),
    ]
)


def get_library_path() -> str:
    """Return the path to give to `onnxruntime.register_execution_provider_library`.

    One library serves every ortcore provider. The name that it is registered under picks one.
    """
    spec = importlib.util.find_spec(f"{__name__}._library")
    if spec is None or spec.origin is None:
        raise ImportError("ortcore's library for onnxruntime is missing. Reinstall ortcore.")
    return spec.origin


def get_ep_name(provider: str) -> str:
    """Return the name that an ortcore provider has in onnxruntime.

    It is the provider's own, with the prefix `Ortcore` if onnxruntime already uses that name.
    """
    return PREFIX + provider if provider in _RESERVED_NAMES else provider


def export(name: str, host_version: str) -> ExportedProvider:
    """Return the provider that the library is being registered for."""
    if name in _RESERVED_NAMES:
        raise InvalidArgument(
            f"onnxruntime has its own {name}. Register ortcore's as {get_ep_name(name)!r}."
        )
    import_atomically(f"{__name__}.provider")
    from ortcore_onnxruntime._outbound.provider import ExportedProvider

    return ExportedProvider(name, host_version)


def describe(error: BaseException) -> tuple[bool, bytes]:
    """Return whether an error is the caller's fault, and its text, for onnxruntime's status."""
    text = str(error) if isinstance(error, OrtError) else f"{type(error).__name__}: {error}"
    return isinstance(error, InvalidArgument), text.encode(errors="backslashreplace")
