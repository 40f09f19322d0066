"""Methods that onnxruntime has and ortcore refuses, with what to use instead."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from ortcore.errors import NotImplemented

ADAPTERS = "Feed the adapter's weights as inputs, or with SessionOptions.add_initializer."
COMPILED = "Embed the programs in the compiled model, or keep its side files beside it."
COMPATIBILITY = "Load the compiled model: an error names whatever does not fit."


def refusal(name: str, remedy: str) -> str:
    return f"{name} is not supported by ortcore. {remedy}"


def unsupported_method(name: str, remedy: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplemented(refusal(name, remedy))

    refuse.__name__, refuse.__doc__ = name, refusal(name, remedy)
    return refuse
