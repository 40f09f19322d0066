"""Makes pickles name classes by their public names, and opens pickles that used private ones."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import ForwardRef

from ortcore_providers._imports import import_atomically


def publish(package: str, things: Iterable[object]) -> None:
    """Make `package` the `__module__` of the classes and functions from its private modules.

    Pickles, tracebacks and `help` then show the public name, and private modules can move freely.
    """
    for thing in things:
        if isinstance(thing, type | FunctionType):
            module = thing.__module__
            if module.startswith(f"{package}._") and not module.endswith("._native"):
                if hasattr(thing, "__dataclass_fields__"):
                    # `typing.get_type_hints` would look for their names in the new module.
                    thing.__annotations__ = {
                        name: ForwardRef(hint, module=module) if isinstance(hint, str) else hint
                        for name, hint in inspect.get_annotations(thing).items()
                    }
                thing.__module__ = package


def redirect_pickles(package: str, modules: Iterable[str], **moved: str) -> None:
    """Resolve names in the private `modules` that version 1 of the pickles refers to.

    Each then serves the public names of `package`, and those that have `moved` to "module:name".
    """

    def find(otherwise: Callable[[str], object] | None, name: str) -> object:
        if name in moved:
            module, _, new_name = moved[name].partition(":")
            return getattr(import_atomically(module), new_name)
        if otherwise is not None:
            with contextlib.suppress(AttributeError):
                return otherwise(name)
        if name in sys.modules[package].__all__:
            return getattr(sys.modules[package], name)
        raise AttributeError(name)

    for name in (f"{package}.{each}" for each in modules):
        namespace = vars(sys.modules.setdefault(name, ModuleType(name)))
        namespace["__getattr__"] = functools.partial(find, namespace.get("__getattr__"))
