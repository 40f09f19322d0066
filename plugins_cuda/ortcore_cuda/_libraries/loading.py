"""Finding NVIDIA's libraries, and declaring their functions."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ortcore_providers import Unavailable

_FILES = {"nvrtc": "libnvrtc.so.13", "cublasLt": "libcublasLt.so.13", "cudnn": "libcudnn.so.9"}


def _in_wheels(pattern: str) -> list[str]:
    wheels = importlib.util.find_spec("nvidia")
    folders = (wheels.submodule_search_locations if wheels else None) or ()
    return [str(path) for folder in folders for path in Path(folder).glob(f"*/lib/{pattern}")]


@functools.cache
def load(name: str) -> ctypes.CDLL:
    """Return the copy that is already loaded, by PyTorch say; else pip's; else the system's."""
    file = _FILES[name]
    try:
        # NVRTC opens its other half by name, and does not look beside itself.
        for path in _in_wheels("libnvrtc-builtins.so.13.*") if name == "nvrtc" else ():
            ctypes.CDLL(path)
        with contextlib.suppress(OSError):
            return ctypes.CDLL(file, os.RTLD_NOLOAD)
        return ctypes.CDLL([*_in_wheels(file), file][0])
    except OSError as error:
        raise Unavailable(
            f"CUDAExecutionProvider lacks a library ({error}). Run pip install 'ortcore[cuda]'."
        ) from None


def declare(name: str, signatures: Mapping[str, Sequence[Any]]) -> Any:
    """Return a library with typed functions. A signature is the result, then the arguments."""
    library = load(name)
    for symbol, (result, *arguments) in signatures.items():
        function = getattr(library, symbol)
        function.restype, function.argtypes = result, arguments
    return library
