"""The import hook that serves onnxruntime's submodules."""

from __future__ import annotations

import importlib.util
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, cast

from ortcore._compat import modules, real_package

if TYPE_CHECKING:
    from importlib.abc import Loader


class _Importer:
    """A finder and a loader. `importlib.abc`, which has their base classes, is slow to import."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        loader = cast("Loader", self)
        if _is_tool(name):
            # Python finds the real ones by itself, through the stand-in's `__path__`.
            return None if _uses_real_module(name) else modules.spec(name, loader)
        return modules.spec(name, loader) if name in modules.CONTENTS else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        if spec.name not in modules.CONTENTS:
            # With no `name`, the message also survives `from onnxruntime import quantization`.
            raise ModuleNotFoundError(real_package.missing_message(spec.name))
        return modules.module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """Do nothing: `create_module` returns a complete module."""


def _is_tool(name: str) -> bool:
    package, _, rest = name.partition(".")
    return package == "onnxruntime" and rest.partition(".")[0] in real_package.TOOLS


def _uses_real_module(name: str) -> bool:
    if name == modules.BINDING_HELPERS and importlib.util.find_spec("torch") is None:
        return False  # The real module needs PyTorch, and our TypeHelper does not.
    return real_package.folder() is not None


IMPORTER = _Importer()
