"""The driver API with its statuses turned into errors, and one GPU's primary context."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from ortcore_providers import DeviceLost, Fail, OrtError, OutOfMemory, Unavailable, uninterruptible

__all__ = ["Gpu", "check_started", "cu", "failure", "invoke"]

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


def check_started(status: Any) -> None:
    """Raise `Unavailable` if cuInit failed. Having no GPU is left to the caller."""
    if status and status != cu.CUresult.CUDA_ERROR_NO_DEVICE:
        raise Unavailable(
            f"the NVIDIA driver does not start (cuInit returned {status.name}): check that "
            "nvidia-smi works, and that this process was not forked from one that used CUDA"
        )


class Gpu:
    """One GPU. `with gpu:` makes its primary context current, which PyTorch and CuPy use too.

    The driver is started, and the context made, only at the first use: a forked child cannot use
    a driver that its parent started, and a context costs hundreds of megabytes. Both are then kept.
    """

    driver_is_started = False

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.lock = threading.RLock()
        """Held to capture, to do what may wait for the whole device, and to call a library.

        Such a wait is an error during a capture. It is one lock since a capture calls libraries,
        and a finaliser may free memory at any time: two locks would be taken in both orders.
        """
        self._context: Any = None
        self._postponed: list[Callable[[], object]] | None = None

    @functools.cached_property
    def handle(self) -> Any:
        Gpu.driver_is_started = True
        (status,) = cu.cuInit(0)
        check_started(status)
        if status or self.ordinal >= invoke(cu.cuDeviceGetCount):
            raise Unavailable(
                f"the NVIDIA driver no longer has a GPU {self.ordinal}: check nvidia-smi, and "
                "whether CUDA_VISIBLE_DEVICES has changed since the GPUs were listed"
            )
        return invoke(cu.cuDeviceGet, self.ordinal)

    @functools.cached_property
    def name(self) -> str:
        name: bytes = invoke(cu.cuDeviceGetName, 256, self.handle)
        return name.split(b"\0")[0].decode(errors="replace")

    @functools.cached_property
    def architecture(self) -> int:
        major, minor = (self.attribute(f"COMPUTE_CAPABILITY_{end}") for end in ("MAJOR", "MINOR"))
        return 10 * major + minor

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
            if self._postponed is not None:
                raise Fail("A finaliser cannot wait for the GPU while its thread captures a graph.")
            invoke(cu.cuCtxSynchronize)

    def release(self, free: Callable[..., object], *arguments: Any) -> None:
        """Call a function that frees memory, and so may wait for the whole device.

        The cycle collector may free memory in the middle of a capture, on the capturing thread.
        That would invalidate the capture, so the call is postponed until the capture has ended.
        """
        with self.lock, self:
            if self._postponed is None:
                free(*arguments)
            else:
                self._postponed.append(functools.partial(free, *arguments))

    def capture(self, record: Callable[[], Any]) -> Any:
        """Call a function that captures a graph, with nothing waiting for the device meanwhile."""
        postponed: list[Callable[[], object]] = []
        with self.lock:
            try:
                self._postponed = postponed
                return record()
            finally:
                self._postponed = None
                for free in postponed:
                    free()

    def __enter__(self) -> None:
        context = self.context
        try:
            (status,) = cu.cuCtxPushCurrent(context)
        except (KeyboardInterrupt, SystemExit):
            cu.cuCtxPopCurrent()  # A signal is handled only once the call has returned.
            raise
        if status:
            raise failure("cuCtxPushCurrent", status)

    @property
    def __exit__(self) -> Callable[[object, BaseException | None, object], None]:
        """Each `with` statement gets its own, so that a restart after Ctrl-C cannot pop twice."""
        is_pushed = True

        @uninterruptible
        def pop(kind: object, error: BaseException | None, traceback: object) -> None:
            nonlocal is_pushed
            if is_pushed:
                is_pushed = False
                status, _ = cu.cuCtxPopCurrent()
                if status and error is None:
                    raise failure("cuCtxPopCurrent", status)

        return pop
