"""From CUDA source to a function on a GPU, through NVRTC and a cache on disk."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping
from typing import Any

from cuda.bindings import nvrtc

from ortcore_cuda._driver import Gpu, cu, invoke
from ortcore_cuda._libraries.loading import load
from ortcore_providers import DiskCache, Fail

_LOG = logging.getLogger("ortcore.cuda")
_FLAGS = (
    "--std=c++17",
    "--no-cache",  # Ours makes the driver's cache redundant.
    # Contraction would skip the rounding between a Mul and an Add, so that fusing them changed the
    # result. A kernel that wants a fused multiply-add calls fmaf.
    "--fmad=false",
)


def kernel_cache(config: Mapping[str, str]) -> DiskCache | None:
    return DiskCache.from_config(config, on_by_default=True, warn=_LOG.warning)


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


def cached_image(source: str, architecture: int, cache: DiskCache | None) -> bytes:
    """Return `compile_image`'s result, from the cache if it is there."""
    key = ("CUDA kernel", compiler_version(), _FLAGS, architecture, source)
    if cache and (entry := cache.read(key)) is not None:
        return entry.numpy().tobytes()
    image = compile_image(source, architecture)
    if cache:
        cache.write(key, image)
    return image


class Functions:
    """The kernels that are loaded on one GPU. Sessions share them, and they are never unloaded."""

    def __init__(self, gpu: Gpu) -> None:
        load("nvrtc")
        self._gpu = gpu
        self._loaded: dict[str, Any] = {}

    def load(self, source: str, name: str, cache: DiskCache | None) -> Any:
        if source not in self._loaded:
            image = cached_image(source, self._gpu.architecture, cache)
            with self._gpu.lock:  # Loading may wait for the whole device.
                module = invoke(cu.cuModuleLoadData, image)
                self._loaded[source] = invoke(cu.cuModuleGetFunction, module, name.encode())
        return self._loaded[source]
