"""The API reference is built from docstrings, so every public name and member needs one."""

import ast
import functools
import inspect
import itertools
import sys
from pathlib import Path

import pytest

from tests.generated import public_api


def documented_variables(path):
    """Return the assigned names that a string follows, as `NAME` or `Class.name`."""

    def find(scope, prefix):
        for first, second in itertools.pairwise(getattr(scope, "body", ())):
            is_string = isinstance(second, ast.Expr) and isinstance(second.value, ast.Constant)
            if is_string and isinstance(first, ast.Assign | ast.AnnAssign):
                target = first.targets[0] if isinstance(first, ast.Assign) else first.target
                yield prefix + ast.unparse(target).removeprefix("self.")
        for child in ast.iter_child_nodes(scope):
            if isinstance(child, ast.ClassDef | ast.FunctionDef):
                yield from find(
                    child, f"{child.name}." if isinstance(child, ast.ClassDef) else prefix
                )

    return set(find(ast.parse(path.read_bytes()), ""))


@functools.cache
def documented_in(package):
    """Look in the whole package, since a public name does not tell which module defines it."""
    folder = Path(sys.modules[package.partition(".")[0]].__file__).parent
    return set().union(*map(documented_variables, folder.rglob("*.py")))


def has_text(thing, name):
    """Dataclasses and pybind11 make up a docstring from the signature, which does not count."""
    lines = (getattr(thing, "__doc__", None) or "").splitlines()
    return any(line.strip() and not line.startswith(f"{name}(") for line in lines)


def member_is_documented(kind, name):
    """An override may rely on the docstring of the member that it overrides."""
    for base in kind.__mro__:
        if not base.__module__.startswith("ortcore"):
            continue
        if f"{base.__name__}.{name}" in documented_in(base.__module__):
            return True
        if f" {name}: " in (base.__doc__ or "").partition("Attributes:")[2]:
            return True
        member = vars(base).get(name)
        is_code = inspect.isroutine(member) or isinstance(member, property)
        if is_code and has_text(getattr(member, "__func__", member), name):
            return True
    return False


def undocumented(module):
    for name in module.__all__:
        thing = getattr(module, name)
        if inspect.ismodule(thing) and thing.__doc__:
            continue
        is_ours = getattr(thing, "__module__", "").startswith("ortcore")
        if not (is_ours and (inspect.isclass(thing) or inspect.isroutine(thing))):
            if name not in documented_in(module.__name__) | documented_in("ortcore_providers"):
                yield name
            continue
        if not has_text(thing, thing.__name__):
            yield name
        for member in public_api.member_names(thing) if inspect.isclass(thing) else ():
            if not member.startswith("_") and not member_is_documented(thing, member):
                yield f"{name}.{member}"


@pytest.mark.parametrize("name", public_api.MODULES)
def test_every_public_name_and_member_has_a_docstring(name):
    assert list(undocumented(public_api.load(name))) == []
