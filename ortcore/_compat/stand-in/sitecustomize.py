"""Run at the start of every Python process under `ortcore exec`. It imports nothing of ortcore.

Some libraries find onnxruntime's files through its module spec without importing it, as
onnxruntime-genai does for the C library. So the spec must name the real folder from the start.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

HERE = os.path.dirname(__file__)


def find_shadowed(name: str) -> ModuleSpec | None:
    """Find the module that this folder hides."""
    later = sys.path[sys.path.index(HERE) :] if HERE in sys.path else sys.path
    spec = PathFinder.find_spec(name, [folder for folder in later if folder != HERE])
    return spec if spec and spec.origin else None


class StandInFinder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "onnxruntime":
            return None
        spec = PathFinder.find_spec(name, [HERE])
        if spec and (real := find_shadowed(name)) and real.submodule_search_locations:
            spec.submodule_search_locations = real.submodule_search_locations
        return spec


sys.meta_path.insert(0, StandInFinder)

if (hidden := find_shadowed("sitecustomize")) and hidden.loader:
    import importlib.util

    sys.modules["sitecustomize"] = importlib.util.module_from_spec(hidden)
    hidden.loader.exec_module(sys.modules["sitecustomize"])
