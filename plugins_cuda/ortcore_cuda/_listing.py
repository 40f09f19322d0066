"""Listing the GPUs as CUDA would number them, without starting the driver in this process.

A process that has called cuInit leaves its forked children with no GPU, and many programs list
providers only to run on the CPU. NVML answers where it can tell what CUDA would say. Elsewhere a
short-lived child process asks the driver itself.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
import sys
from typing import Any, NamedTuple

import pynvml

from ortcore_cuda import _probe
from ortcore_cuda._driver import check_started, cu

_PROBE_TIMEOUT_S = 120  # Without persistence mode, the driver takes seconds for each GPU.


class ListedGpu(NamedTuple):
    name: str
    architecture: int


def list_gpus() -> list[ListedGpu]:
    """Return the visible GPUs by ordinal, or raise `Unavailable` if the driver does not start."""
    # Only a driver that has been started, by PyTorch say, answers this. Its numbering is then
    # fixed, whatever has happened to the environment since.
    status, _ = cu.cuDeviceGetCount()
    if not status:
        status, gpus = _probe.ask_driver()
    else:
        with contextlib.suppress(pynvml.NVMLError):  # A Jetson or a container may have no NVML.
            if (listed := _ask_nvml()) is not None:
                return listed
        status, gpus = _ask_child()
    check_started(cu.CUresult(status))
    return [ListedGpu(*gpu) for gpu in gpus]


def _ask_nvml() -> list[ListedGpu] | None:
    """Return None where only the driver knows which GPUs it will offer, or in what order."""
    pynvml.nvmlInit()
    try:
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        gpus = {}
        for handle in sorted(handles, key=_bus_address):
            if _is_partitioned(handle):
                return None
            major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
            listed = ListedGpu(pynvml.nvmlDeviceGetName(handle), 10 * major + minor)
            gpus[pynvml.nvmlDeviceGetUUID(handle)] = listed
    finally:
        pynvml.nvmlShutdown()
    return _visible(gpus) if gpus else None


def _bus_address(handle: Any) -> tuple[int, int, int]:
    pci = pynvml.nvmlDeviceGetPciInfo(handle)
    return pci.domain, pci.bus, pci.device


def _is_partitioned(handle: Any) -> bool:
    """Whether MIG is on. Which of its instances CUDA offers changes from driver to driver."""
    try:
        return bool(pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE)
    except pynvml.NVMLError_NotSupported:
        return False


def _visible(gpus: dict[str, ListedGpu]) -> list[ListedGpu] | None:
    """Apply CUDA_VISIBLE_DEVICES to the GPUs, which are given by UUID in the order of the bus."""
    # By default CUDA puts first the GPU that it judges fastest, which matters unless all are alike.
    order_is_known = os.getenv("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len(set(gpus.values())) == 1
    if (setting := os.getenv("CUDA_VISIBLE_DEVICES")) is None:
        return list(gpus.values()) if order_is_known else None
    chosen: list[str] = []
    for item in setting.split(",") if setting else ():
        if re.fullmatch("-?[0-9]{1,9}", item):
            if not 0 <= int(item) < len(gpus):
                break  # CUDA ignores an invalid index, and all that follows it.
            matches = [list(gpus)[int(item)]] if order_is_known else []
        else:
            matches = [uuid for uuid in gpus if item.startswith("GPU-") and uuid.startswith(item)]
        if len(matches) != 1 or matches[0] in chosen:
            return None
        chosen += matches
    return [gpus[uuid] for uuid in chosen]


def _ask_child() -> tuple[int, list[tuple[str, int]]]:
    # In a frozen or embedding program, sys.executable is no Python, and must not be run again.
    if not re.match("python|pypy", os.path.basename(sys.executable or "")):
        return _probe.ask_driver()
    command = [sys.executable, "-I", "-S", _probe.__file__]
    output = subprocess.check_output(command, stdin=subprocess.DEVNULL, timeout=_PROBE_TIMEOUT_S)
    status, gpus = json.loads(output.splitlines()[-1])
    return status, gpus
