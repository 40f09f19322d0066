"""From CUDA source to a function on a GPU, through NVRTC and a cache on disk."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from ortcore_cuda._driver import Gpu, cu, invoke
from ortcore_cuda._libraries.loading import load
from ortcore_providers import Fail

_LOG = logging.getLogger("ortcore.cuda")
# An entry is this header, which holds the format's version, then a SHA-256, then the image.
_HEADER = b"ortcore CUDA kernel 1\n"
_FLAGS = ("--std=c++17", "--no-cache")  # Ours makes the driver's cache redundant.


def cache_folder(config: Mapping[str, str]) -> Path:
    root = config.get("session.cache_dir") or os.environ.get("ORTCORE_CACHE_DIR")
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ortcore")
    return Path(root or default, "cuda")


def _nvrtc(function: Any, *arguments: Any) -> Any:
    results = function(*arguments)
    if results[0]:
        raise Fail(f"{function.__name__} returned {results[0].name}.")
    return results[-1]


@functools.cache
def compiler_version() -> str:
    load("nvrtc")
    _, major, minor = nvrtc.nvrtcVersion()
    return f"NVRTC {major}.{minor}"


def compile_image(source: str, architecture: int) -> bytes:
    """Return a cubin; or PTX, for the driver to finish, if the GPU is newer than NVRTC."""
    load("nvrtc")
    known = max(a for a in _nvrtc(nvrtc.nvrtcGetSupportedArchs) if a <= architecture)
    target, kind = (
        (f"sm_{known}", "CUBIN") if known == architecture else (f"compute_{known}", "PTX")
    )
    flags = [flag.encode() for flag in (*_FLAGS, f"--gpu-architecture={target}")]
    program = _nvrtc(nvrtc.nvrtcCreateProgram, source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        if status:
            log = _read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise Fail(f"NVRTC could not compile a kernel for {target} ({status.name}):\n{log}")
        return _read(program, kind)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(program: Any, what: str) -> bytes:
    # The bindings fill the object that they are given, so it must not be one that Python shares.
    size = _nvrtc(getattr(nvrtc, f"nvrtcGet{what}Size"), program)
    result = b" " * max(size, 2)
    _nvrtc(getattr(nvrtc, f"nvrtcGet{what}"), program, result)
    return result[:size]


def cached_image(source: str, architecture: int, folder: Path) -> bytes:
    """Return `compile_image`'s result. An entry that is damaged, or another's, is made again."""
    key = hashlib.sha256(repr((compiler_version(), _FLAGS, architecture, source)).encode())
    path = folder / f"{key.hexdigest()}.kernel"

    def prefix(image: bytes) -> bytes:
        return _HEADER + hashlib.sha256(key.digest() + image).digest()

    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        image = entry[len(_HEADER) + key.digest_size :]
        if entry.startswith(prefix(image)):
            return image
    image = compile_image(source, architecture)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch, path.name)
            draft.write_bytes(prefix(image) + image)
            draft.replace(path)
    except OSError as error:
        _LOG.warning("A compiled kernel cannot be kept in %s: %s", folder, error)
    return image


class Functions:
    """The kernels that are loaded on one GPU. Sessions share them, and they are never unloaded."""

    def __init__(self, gpu: Gpu) -> None:
        load("nvrtc")
        self._gpu = gpu
        self._loaded: dict[str, Any] = {}

    def load(self, source: str, name: str, folder: Path) -> Any:
        if source not in self._loaded:
            image = cached_image(source, self._gpu.architecture, folder)
            with self._gpu.lock:  # Loading may wait for the whole device.
                module = invoke(cu.cuModuleLoadData, image)
                self._loaded[source] = invoke(cu.cuModuleGetFunction, module, name.encode())
        return self._loaded[source]
