"""Lists PyTorch's devices without importing it, which takes seconds, or starting a driver.

PyTorch's `version.py` says what it was built for, and the kernel's files say what GPUs there are.
PyTorch itself is asked when a device is first used.
"""

from __future__ import annotations

import importlib.util
import itertools
import os
import re
from pathlib import Path

from ortcore_providers import Device, Unavailable, call_importing
from ortcore_torch._accelerator import Accelerator
from ortcore_torch._cpu import Cpu
from ortcore_torch._hardware import AMD, NVIDIA

ROOT = Path("/")
_OLDEST = (2, 11)  # As in the torch extra.


def torch_devices() -> dict[str, Device]:
    """Return the devices by PyTorch's names for them. The CPU is numbered after the GPUs."""
    build, gpus = _build(), []
    if build.get("hip"):
        gpus = _amd_gpus()
    elif build.get("cuda"):
        count = _visible(len(list(ROOT.glob("dev/nvidia[0-9]*"))), "CUDA_VISIBLE_DEVICES")
        gpus = [Accelerator("cuda", index, NVIDIA) for index in range(count)]
    return {**{gpu.target: gpu for gpu in gpus}, "cpu": Cpu(len(gpus))}


def rocm_devices() -> list[Accelerator]:
    build = _build()
    if not build.get("hip"):
        raise Unavailable(
            f"PyTorch {build.get('__version__')} is not a ROCm build: install one from "
            "https://pytorch.org/get-started/locally/"
        )
    if not os.access(ROOT / "dev/kfd", os.R_OK | os.W_OK):
        raise Unavailable(
            "/dev/kfd cannot be opened: install the amdgpu driver, join the group render, and "
            "start a container with --device /dev/kfd --device /dev/dri"
        )
    if not (gpus := _amd_gpus()):
        raise Unavailable(
            "the amdgpu driver offers no GPU: check rocminfo, HIP_VISIBLE_DEVICES and "
            "ROCR_VISIBLE_DEVICES"
        )
    return gpus


def _build() -> dict[str, str]:
    """Return the strings in `torch.version`, such as `hip`, or raise `Unavailable`."""
    packages = "torch", "array_api_compat"
    torch, compat = call_importing(lambda: list(map(importlib.util.find_spec, packages)))
    if torch is None or torch.origin is None or compat is None:
        raise Unavailable("the torch extra is not installed: run pip install 'ortcore[torch]'")
    text = Path(torch.origin).with_name("version.py").read_text()
    build = dict(re.findall(r"^(\w+)[^=\n]*= '(.*)'$", text, re.MULTILINE))
    version = build.get("__version__", "")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        raise Unavailable(
            f"PyTorch is version {version}, but {_OLDEST[0]}.{_OLDEST[1]} or later is needed: "
            "see https://pytorch.org/get-started/locally/"
        )
    return build


def _amd_gpus() -> list[Accelerator]:
    count = sum(map(_is_usable_gpu, ROOT.glob("sys/class/kfd/kfd/topology/nodes/*/properties")))
    count = _visible(count, "ROCR_VISIBLE_DEVICES")
    is_set = "HIP_VISIBLE_DEVICES" in os.environ
    count = _visible(count, "HIP_VISIBLE_DEVICES" if is_set else "CUDA_VISIBLE_DEVICES")
    return [Accelerator("cuda", index, AMD) for index in range(count)]


def _is_usable_gpu(node: Path) -> bool:
    """A node with no SIMD units is a CPU. A container also sees GPUs that it cannot open."""
    try:
        properties = dict(re.findall(r"(\w+) (\d+)", node.read_text()))
    except OSError:
        return False
    render = ROOT / f"dev/dri/renderD{properties.get('drm_render_minor')}"
    return properties.get("simd_count", "0") != "0" and os.access(render, os.R_OK | os.W_OK)


def _visible(count: int, variable: str) -> int:
    """The drivers read a list of indices or UUIDs, and stop at the first that is not valid."""
    if (setting := os.getenv(variable)) is None:
        return count
    names = set(map(str, range(count)))
    items = (item.strip() for item in setting.split(","))
    valid = itertools.takewhile(lambda x: x in names or x.startswith(("GPU-", "MIG-")), items)
    return min(len(set(valid)), count)
