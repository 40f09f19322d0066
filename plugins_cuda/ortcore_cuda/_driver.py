"""The driver API with its statuses turned into errors, and one GPU's primary context."""

from __future__ import annotations

import threading
from typing import Any

from cuda.bindings import driver as cu

from ortcore_providers import DeviceLost, Fail, OrtError, OutOfMemory

__all__ = ["Gpu", "cu", "failure", "invoke"]

# After any of these, the driver refuses all further work in the process.
_STICKY = frozenset(
    {
        "CUDA_ERROR_ASSERT",
        "CUDA_ERROR_CONTAINED",
        "CUDA_ERROR_CONTEXT_IS_DESTROYED",
        "CUDA_ERROR_DEINITIALIZED",
        "CUDA_ERROR_ECC_UNCORRECTABLE",
        "CUDA_ERROR_EXTERNAL_DEVICE",
        "CUDA_ERROR_HARDWARE_STACK_ERROR",
        "CUDA_ERROR_ILLEGAL_ADDRESS",
        "CUDA_ERROR_ILLEGAL_INSTRUCTION",
        "CUDA_ERROR_INVALID_ADDRESS_SPACE",
        "CUDA_ERROR_INVALID_PC",
        "CUDA_ERROR_LAUNCH_FAILED",
        "CUDA_ERROR_LAUNCH_TIMEOUT",
        "CUDA_ERROR_MISALIGNED_ADDRESS",
        "CUDA_ERROR_MPS_CLIENT_TERMINATED",
        "CUDA_ERROR_NVLINK_UNCORRECTABLE",
        "CUDA_ERROR_TENSOR_MEMORY_LEAK",
    }
)


def invoke(function: Any, *arguments: Any) -> Any:
    """Call a driver function, and return its one result if it has one."""
    results = function(*arguments)
    if results[0]:
        raise failure(function.__name__, results[0])
    return results[-1]


def failure(function: str, status: Any) -> OrtError:
    message = f"{function} returned {status.name}"
    if status.name in _STICKY:
        return DeviceLost(f"{message}. CUDA cannot recover from this: restart the process.")
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        return OutOfMemory(message)
    return Fail(f"{message}.")


class Gpu:
    """`with gpu:` makes its primary context, which PyTorch and CuPy use too, the thread's own.

    The context costs hundreds of megabytes, so it is made at the first use. It is then kept.
    """

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.handle = invoke(cu.cuDeviceGet, ordinal)
        name: bytes = invoke(cu.cuDeviceGetName, 256, self.handle)
        self.name = name.split(b"\0")[0].decode(errors="replace")
        major, minor = (self.attribute(f"COMPUTE_CAPABILITY_{end}") for end in ("MAJOR", "MINOR"))
        self.architecture = 10 * major + minor
        self.lock = threading.RLock()
        """Held to capture, to do what may wait for the whole device, and to call a library.

        Such a wait is an error during a capture. It is one lock since a capture calls libraries,
        and a finaliser may free memory at any time: two locks would be taken in both orders.
        """
        self._context: Any = None

    def attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(invoke(cu.cuDeviceGetAttribute, attribute, self.handle))

    @property
    def context(self) -> Any:
        if self._context is None:
            self._context = invoke(cu.cuDevicePrimaryCtxRetain, self.handle)
        return self._context

    def synchronize(self) -> None:
        with self.lock, self:
            invoke(cu.cuCtxSynchronize)

    def __enter__(self) -> None:
        invoke(cu.cuCtxPushCurrent, self.context)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        status, _ = cu.cuCtxPopCurrent()
        if status and error is None:
            raise failure("cuCtxPopCurrent", status)
