"""The modules that stand in for onnxruntime's, made from ortcore's own objects."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING

from ortcore import _api as api
from ortcore import errors
from ortcore._api.session import model_compiler
from ortcore._compat import no_ops, real_package
from ortcore._compat.no_ops import VERSION
from ortcore._compat.type_helper import TypeHelper
from ortcore._compat.unsupported import NATIVE, placeholders

if TYPE_CHECKING:
    from importlib.abc import Loader

BINDING_HELPERS = "onnxruntime.transformers.io_binding_helper"
_ORIGIN = os.path.join(os.path.dirname(errors.__file__), "__init__.py")


def _exported(module: ModuleType) -> dict[str, object]:
    return {name: getattr(module, name) for name in module.__all__}


def _build() -> dict[str, object]:
    return {"__version__": VERSION, "package_name": "onnxruntime"}


def _api() -> dict[str, object]:
    return {
        **no_ops.NAMES,
        **_exported(api),
        **_exported(model_compiler),
        "errors": errors,
        **_build(),
        "version": VERSION,
        "cuda_version": "",
    }


@functools.cache
def _native() -> dict[str, object]:
    return {
        **_api(),
        **placeholders(NATIVE),
        **{name: real_package.quantizer(name) for name in real_package.QUANTIZERS},
        **_exported(errors),
        **no_ops.ERRORS,
        **api.ArenaExtendStrategy.__members__,
        "SparseBlockSparseView": api.SparseIndexView,
        "SparseCooView": api.SparseIndexView,
        "get_default_session_options": api.SessionOptions,
    }


def _backend() -> dict[str, object]:
    backend = importlib.import_module("ortcore.backend")
    aliases = {"OnnxRuntimeBackend": backend.Backend, "OnnxRuntimeBackendRep": backend.BackendRep}
    return {**_exported(backend), **aliases}


def _binding_helpers() -> dict[str, object]:
    refused = ["CudaSession", "GpuBinding", "GpuBindingManager", "IOBindingHelper"]
    remedies = dict.fromkeys(refused, "Use session.io_binding().")
    return {"TypeHelper": TypeHelper, **placeholders(remedies)}


CONTENTS: dict[str, Callable[[], dict[str, object]]] = {
    "onnxruntime": _api,
    "onnxruntime.backend": _backend,
    "onnxruntime.backend.backend": _backend,
    "onnxruntime.backend.backend_rep": _backend,
    "onnxruntime.capi": dict,
    "onnxruntime.capi._pybind_state": _native,
    "onnxruntime.capi.build_and_package_info": _build,
    "onnxruntime.capi.onnxruntime_inference_collection": lambda: {
        **_api(),
        "Session": api.InferenceSession,
    },
    "onnxruntime.capi.onnxruntime_pybind11_state": _native,
    # These two are used only if the real modules are missing or cannot be imported.
    "onnxruntime.transformers": dict,
    BINDING_HELPERS: _binding_helpers,
}


def children(name: str) -> list[str]:
    return [other for other in CONTENTS if other.rpartition(".")[0] == name]


def spec(name: str, loader: Loader | None) -> ModuleSpec:
    # Without an origin, libraries would take it for a namespace package, and so not installed.
    made = ModuleSpec(name, loader, origin=_ORIGIN, is_package=bool(children(name)))
    if name == "onnxruntime":
        made.submodule_search_locations = real_package.search_path()
    return made


@functools.cache
def module(name: str) -> ModuleType:
    """Return one of `CONTENTS`. It is not added to `sys.modules`."""
    made = ModuleType(name, f"ortcore, standing in for {name}.")
    vars(made).update(CONTENTS[name](), __file__=_ORIGIN)
    made.__spec__ = spec(name, None)
    made.__package__ = made.__spec__.parent
    if (folders := made.__spec__.submodule_search_locations) is not None:
        made.__path__ = folders
    for child in children(name):
        # As in the real package, only `capi` is imported along with its parent.
        if child.startswith("onnxruntime.capi"):
            setattr(made, child.rpartition(".")[2], module(child))
    return made
