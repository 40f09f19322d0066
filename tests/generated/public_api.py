"""Writes the snapshot of every public name and signature: `make docs-generated`."""

import enum
import importlib
import inspect
import re
import sys
import types
from pathlib import Path

PATH = Path(__file__).with_suffix(".txt")

MODULES = [
    "ortcore",
    "ortcore.backend",
    "ortcore.errors",
    "ortcore.ray",
    "ortcore.testing",
    "ortcore_onnxruntime",
    "ortcore_providers",
]
PROTOCOLS = {"__call__", "__enter__", "__array__", "__dlpack__", "__dlpack_device__", "__len__"}
# Of these native classes, the contract promises only the members named.
PARTLY_PUBLIC = {"Arena": {"allocate", "empty"}}


def signature(function):
    """Names, kinds and defaults. Annotations are left out, as they break no caller."""
    try:
        found = inspect.signature(function)
    except ValueError:  # A native function, whose docstring starts with its signature.
        names = re.findall(r"(\w+): ", function.__doc__.strip().splitlines()[0])
        return f"({', '.join(names)})"
    parameters = [
        each.replace(annotation=each.empty)
        for each in found.parameters.values()
        if not each.name.startswith("_")
    ]
    # The text of a default that is a function has its address, which differs in each process.
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(parameters)))


def member_names(kind):
    """Return the names that ortcore's classes define or annotate, other than an enum's values."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("ortcore")]
    names = {name for base in own for name in [*vars(base), *inspect.get_annotations(base)]}
    names = PARTLY_PUBLIC.get(kind.__name__, names)
    return sorted(names - set(getattr(kind, "__members__", ())))


def members(kind):
    if issubclass(kind, enum.Enum):
        yield from (f"{name} = {member.value!r}" for name, member in kind.__members__.items())
    for name in member_names(kind):
        if name.startswith("_") and name not in PROTOCOLS and name != "__init__":
            continue
        member = getattr(kind, name, None)
        if not (inspect.isroutine(member) and callable(member)):
            yield name
        elif name != "__init__" or not getattr(kind, "_is_protocol", False):
            required = " required" * (name in getattr(kind, "__abstractmethods__", ()))
            yield f"{name}{signature(member)}{required}"


def describe(name, thing):
    if not inspect.isclass(thing):
        yield name + (signature(thing) if inspect.isroutine(thing) else "")
    elif issubclass(thing, BaseException):
        yield f"{name}({', '.join(base.__name__ for base in thing.__bases__)})"
    else:
        yield name
        yield from (f"{name}.{member}" for member in members(thing))


def load(name):
    """`ortcore.ray` has the same names whether or not its extra is installed."""
    if name != "ortcore.ray" or "ray" in sys.modules:
        return importlib.import_module(name)
    sys.modules["ray"] = types.ModuleType("ray")
    try:
        return importlib.import_module(name)
    finally:
        del sys.modules["ray"]
        sys.modules.pop(name, None)


def render():
    lines = []
    for module in map(load, MODULES):
        for name in sorted(module.__all__):
            lines += describe(f"{module.__name__}.{name}", getattr(module, name))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PATH.write_text(render(), encoding="utf-8")
