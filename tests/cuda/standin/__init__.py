"""Stand-ins for the driver, NVML, cuBLASLt and cuDNN, built against NVIDIA's headers.

A process that has loaded them has two GPUs for good, so tests start one with `environment()`.
"""

import concurrent.futures
import ctypes
import functools
import hashlib
import importlib.util
import os
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
BUILD = ROOT / "build" / "cuda-standin"
SOURCES = {
    "libcuda.so.1": ["devices.cpp", "streams.cpp", "fibers.cpp"],
    "libcublasLt.so.13": ["cublaslt.cpp"],
    "libcudnn.so.9": ["cudnn.cpp"],
    "libnvidia-ml.so.1": ["nvml.cpp"],
}
HEADERS = ("cuda.h", "cublasLt.h", "cudnn.h", "crt/host_config.h", "nv/target")
# A GPU faults on a load that is not aligned to its size, where a CPU would let it pass.
ALIGNED = ("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error")
ENTRY = """
extern "C" void standin_entry(const void* given) { static_cast<const Kernel*>(given)->run(); }
extern "C" { unsigned long standin_nbytes = sizeof(Kernel); }
"""


def include_folders():
    wheels = importlib.util.find_spec("nvidia")
    roots = wheels.submodule_search_locations if wheels else ()
    patterns = ("*/include", "*/include/cccl")
    return [folder for root in roots for pattern in patterns for folder in Path(root).glob(pattern)]


def missing():
    """Say why the tests without a GPU cannot run here, or return None."""
    folders = include_folders()
    if not all(map(importlib.util.find_spec, ("cuda", "pynvml"))) or not all(
        any((folder / header).exists() for folder in folders) for header in HEADERS
    ):
        return "the cuda and cuda-test extras are not installed: `make test-cuda` installs them"
    return None


def compile_library(target, *arguments, text=None):
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        command = ["g++", "-shared", "-fPIC", "-pipe", *map(str, arguments), "-o", f"{scratch}/a"]
        done = subprocess.run(command, input=text, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr
        os.replace(f"{scratch}/a", target)


@functools.cache
def libraries():
    """Build the stand-ins unless that has been done, and return their folder."""
    files = sorted([*HERE.glob("*.cpp"), HERE / "standin.h", HERE / "driver.h"])
    folder = BUILD / hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]
    flags = ["-std=c++20", "-O1", "-Wall", "-Werror", "-Wno-deprecated-declarations"]
    flags += [f"-isystem{path}" for path in include_folders()]

    def build(name):
        if not (folder / name).exists():
            sources = [HERE / source for source in SOURCES[name]]
            compile_library(folder / name, *flags, f"-Wl,-soname,{name}", *sources)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(build, SOURCES))
    return folder


def environment(**settings):
    """The environment of a Python process that, like any that it starts, has the stand-ins."""
    paths = [HERE / "startup", ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    folders = [libraries(), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith("CUDA_")},
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, folders)),  # For a process without `site`.
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "ORTCORE_TEST_CUDA": "standin",
        "STANDIN_FOLDER": str(libraries()),
        **settings,
    }


@functools.cache
def driver():
    library = ctypes.CDLL("libcuda.so.1")
    library.standin_counter.restype = ctypes.c_long
    library.standin_take_violations.restype = ctypes.c_char_p
    return library


def counter(name):
    """How often a function has been called, or something else that a stand-in counts."""
    return driver().standin_counter(name.encode())


def take_violations():
    return driver().standin_take_violations().decode()


def image(source, architecture, cache=None):
    """Check that NVRTC compiles a kernel, and return the path of its build for the CPU."""
    from ortcore_cuda._compiler import compile_image

    text = (HERE / "shim.h").read_text() + source + ENTRY
    path = BUILD / "kernels" / f"{hashlib.sha256(text.encode()).hexdigest()}.so"
    if not path.exists():
        # NVRTC is told not to contract either, which test_real_libraries.py checks in its PTX.
        flags = ["-std=c++17", "-nostdlib", "-ffp-contract=off", *ALIGNED, "-xc++", "-", "-lgcc"]
        compile_library(path, *flags, text=text)
    if "STANDIN_NO_NVRTC" not in os.environ and not path.with_suffix(".checked").exists():
        for each in (80, 90):
            assert compile_image(source, each).startswith(b"\x7fELF")
        path.with_suffix(".checked").touch()
    return os.fsencode(path) + b"\0"
