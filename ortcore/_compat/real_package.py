"""Finds the real onnxruntime, if it is installed, so that its model tools run on the stand-in."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader, PathFinder
from types import ModuleType
from typing import Any

from ortcore._compat.environment import FOLDER, silence_telemetry
from ortcore.errors import NotImplemented, Unavailable
from ortcore_providers import call_importing

TOOLS = ("datasets", "quantization", "tools", "transformers")
"""onnxruntime's subpackages that are plain Python over its public API."""

QUANTIZERS = (
    *(f"quantize_matmul_{kind}" for kind in ("2bits", "4bits", "8bits", "bnb4")),
    *(f"quantize_qdq_matmul_{kind}" for kind in ("2bits", "4bits")),
    "pack_fp4_weights_for_cuda_moe_gemm",
)
"""The native functions with which those tools pack weights. They run no model."""

_NATIVE_MODULE = "onnxruntime.capi.onnxruntime_pybind11_state"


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
        if (function := getattr(native_module(), name, None)) is None:
            raise NotImplemented(f"The onnxruntime in {installed} has no {name}. Upgrade it.")
        return function(*arguments, **keywords)

    call.__name__ = call.__qualname__ = name
    return call


@functools.cache
def native_module() -> ModuleType:
    """Return its native module, with telemetry off, or raise `Unavailable` with the remedy.

    The Python package is not imported, so the name `onnxruntime` can be the stand-in's, before or
    after this. A process that also imports the real package gets the same native module.
    """
    if (module := _imported_native_module()) is not None:
        return module
    if (installed := folder()) is None:
        raise Unavailable(
            "onnxruntime is not installed. Run `pip install 'ortcore[onnxruntime]'`, or install "
            "another build of it, such as onnxruntime-gpu."
        )
    capi = os.path.join(installed, "capi")
    try:
        return call_importing(functools.partial(_load_native_module, capi))
    except ImportError as error:
        raise Unavailable(
            f"The native module in {capi} cannot be loaded: {error}. Reinstall onnxruntime."
        ) from None


def is_loaded() -> bool:
    """Whether the native module is in this process already."""
    return native_module.cache_info().currsize > 0 or _imported_native_module() is not None


def _imported_native_module() -> ModuleType | None:
    module = sys.modules.get(_NATIVE_MODULE)
    is_real = isinstance(getattr(module, "__loader__", None), ExtensionFileLoader)
    return module if is_real else None


def _load_native_module(capi: str) -> ModuleType:
    # Under any other name, a later import of the real package would register its classes twice.
    spec = PathFinder.find_spec(_NATIVE_MODULE, [capi])
    if spec is None or spec.loader is None:
        raise ImportError("there is none for this Python")
    silence_telemetry(os.environ)
    stand_in = sys.modules.get(_NATIVE_MODULE)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    # A build with a pybind11 before 3.0 puts itself in `sys.modules`.
    if stand_in is None:
        sys.modules.pop(_NATIVE_MODULE, None)
    else:
        sys.modules[_NATIVE_MODULE] = stand_in
    module.disable_telemetry_events()
    return module
