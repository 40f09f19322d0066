"""Methods that onnxruntime has and ortcore refuses, with what to use instead."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from ortcore.errors import NotImplemented

ADAPTERS = "Feed the adapter's weights as inputs, or with SessionOptions.add_initializer."
COMPILED = "Load the ONNX model itself; the config entry session.cache_dir speeds that up."


def refusal(name: str, remedy: str) -> str:
    return f"{name} is not supported by ortcore. {remedy}"


def unsupported_method(name: str, remedy: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplemented(refusal(name, remedy))

    refuse.__name__, refuse.__doc__ = name, refusal(name, remedy)
    return refuse
