"""Closes the gap in import-linter's contracts, which must ignore imports of the package itself."""

import ast
from pathlib import Path

import ortcore_providers

ROOT = Path(ortcore_providers.__file__).parent


def imported_from_the_package(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module == "ortcore_providers":
            yield from (alias.name for alias in node.names)


def test_inner_modules_import_only_the_extension_from_the_package():
    # The simulated provider uses the public names, as any provider does. Nothing imports it back.
    paths = [path for path in ROOT.glob("*/**/*.py") if "_simulated" not in path.parts]
    paths += ROOT.glob("_[a-z]*.py")
    names = {name for path in paths for name in imported_from_the_package(path)}
    assert names == {"_native"}
