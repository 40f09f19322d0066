"""Finds the real onnxruntime, if it is installed, so that its model tools run on the stand-in."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

from ortcore._compat.environment import FOLDER, silence_telemetry
from ortcore.errors import NotImplemented

TOOLS = ("datasets", "quantization", "tools", "transformers")
"""onnxruntime's subpackages that are plain Python over its public API."""

QUANTIZERS = (
    *(f"quantize_matmul_{kind}" for kind in ("2bits", "4bits", "8bits", "bnb4")),
    *(f"quantize_qdq_matmul_{kind}" for kind in ("2bits", "4bits")),
    "pack_fp4_weights_for_cuda_moe_gemm",
)
"""The native functions with which those tools pack weights. They run no model."""


@functools.cache
def folder() -> str | None:
    """Return the folder of the real package, or None if it is not installed."""
    elsewhere = [each for each in sys.path if not str(each).endswith("_compat/stand-in")]
    spec = PathFinder.find_spec("onnxruntime", elsewhere)
    if spec and spec.origin and spec.submodule_search_locations:
        return os.path.dirname(spec.origin)
    return None


def search_path() -> list[str]:
    """Return the stand-in's `__path__`."""
    return [folder() or os.path.join(FOLDER, "onnxruntime")]


def missing_message(name: str) -> str:
    """Return the error message for a name that needs the real package."""
    return (
        f"{name} comes from the real onnxruntime package, which is not installed. Run "
        "`pip install onnxruntime`; sessions will still run on ortcore."
    )


def quantizer(name: str) -> Callable[..., Any]:
    """Wrap one of `QUANTIZERS`, so that the native library loads only when it is called."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        if (installed := folder()) is None:
            raise NotImplemented(missing_message(name))
        if (function := getattr(_native_module(installed), name, None)) is None:
            raise NotImplemented(f"The onnxruntime in {installed} has no {name}. Upgrade it.")
        return function(*arguments, **keywords)

    call.__name__ = call.__qualname__ = name
    return call


@functools.cache
def _native_module(installed: str) -> ModuleType:
    # Under its own name, it would replace the stand-in's module in `sys.modules`.
    capi = os.path.join(installed, "capi")
    spec = PathFinder.find_spec(f"{__package__}.onnxruntime_pybind11_state", [capi])
    if spec is None or spec.loader is None:
        raise NotImplemented(f"{capi} has no native module for this Python. Reinstall onnxruntime.")
    silence_telemetry(os.environ)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
