"""The import hook that serves onnxruntime's submodules."""

from __future__ import annotations

from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from ortcore._compat import modules
from ortcore._compat.unsupported import refusal


class _Importer(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in modules.CONTENTS and modules.remedy_for(name) is None:
            return None
        return modules.spec(name, self)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        if remedy := modules.remedy_for(spec.name):
            # With no `name`, the message also survives `from onnxruntime import quantization`.
            raise ModuleNotFoundError(refusal(spec.name, remedy))
        return modules.module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """It was complete when it was made."""


IMPORTER = _Importer()
