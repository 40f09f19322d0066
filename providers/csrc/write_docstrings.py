"""Write the docstrings of `_native.pyi` as C++ constants, for the bindings to give to `help`.

The build runs `write_docstrings.py STUB HEADER`. `Buffer.slice` becomes `doc::Buffer_slice`.
"""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path


def constants(scope: ast.Module | ast.ClassDef, prefix: str = "") -> Iterator[str]:
    for node in scope.body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and (text := ast.get_docstring(node)):
            yield f'constexpr char {prefix}{node.name.strip("_")}[] = R"doc({text})doc";'
        if isinstance(node, ast.ClassDef):
            yield from constants(node, f"{node.name}_")


if __name__ == "__main__":
    stub, header = map(Path, sys.argv[1:])
    # A property's setter has no docstring, so no name is defined twice.
    lines = ["#pragma once", "namespace doc {", *constants(ast.parse(stub.read_bytes())), "}\n"]
    header.write_text("\n".join(lines), encoding="utf-8")
