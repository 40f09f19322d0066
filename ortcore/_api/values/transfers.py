"""Reads and writes a caller's values outside any run."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortcore._execution.delivery import writable_array
from ortcore._memory.copies import clone, copy_buffer
from ortcore._memory.counting import note_copy
from ortcore._memory.device import DeviceState, Memory, host_can_use, owner_of
from ortcore._memory.failed_outputs import check_readable, failures, note_written
from ortcore._memory.pending_work import PendingWork
from ortcore.errors import InvalidArgument, InvalidType
from ortcore_providers import Array, Buffer, Data, ElementType, Tensor


def wait_for_runs(buffer: Buffer) -> None:
    """Wait for any run that may still be using `buffer`."""
    if (device := owner_of(buffer)) is not None:
        device.check()
        device.finish_deferred()


def wait_to_read(tensor: Tensor) -> None:
    """Wait for any run that may be writing `tensor`, and raise if that run failed."""
    wait_for_runs(tensor.buffer)
    check_readable(tensor)


def synchronize(device: DeviceState) -> None:
    """Wait for all work on a device, other frameworks' included."""
    device.finish_deferred()
    with device.calling("synchronising"):
        device.device.synchronize()


def can_share(array: Array) -> bool:
    """Whether a tensor can be a view of the array's own memory."""
    flags = array.flags
    return flags.c_contiguous and flags.aligned and _is_whole_bytes(array.dtype)


def _is_whole_bytes(dtype: np.dtype[Any]) -> bool:
    """Whether it is exactly the dtype of an element type that is neither packed nor a string."""
    try:
        element_type = ElementType.of(dtype)
    except InvalidArgument:
        return False
    return element_type.bits >= 8 and element_type.dtype == dtype


def overwrite(target: Data, array: Array) -> bool:
    """Copy an array into a tensor if that is one plain copy on the host. Return whether it was."""
    if not isinstance(target, Tensor) or array.dtype is not target.dtype or not can_share(array):
        return False
    buffer = target.buffer
    if not 0 < buffer.nbytes == array.nbytes or buffer.read_only or not host_can_use(buffer):
        return False
    wait_for_runs(buffer)
    buffer.copy_from(Tensor.from_numpy(array).buffer)
    note_copy(array.nbytes)
    if failures:
        note_written([target])
    return True


def host_copy(tensor: Tensor, host: DeviceState) -> Tensor:
    """Return a copy in NumPy's own memory, so that holding it holds nothing of any arena."""
    if tensor.element_type is ElementType.STRING:
        return Tensor.from_numpy(tensor.numpy())
    check_readable(tensor)
    words = np.empty(-(-tensor.nbytes // 16), np.complex128)  # Aligned for every element type.
    copy = Tensor(Tensor.from_numpy(words).buffer, tensor.element_type, tensor.shape)
    with PendingWork(host) as work:
        copy_buffer(tensor.buffer, copy.buffer, work)
    return copy


def device_copy(tensor: Tensor, memory: Memory, host: DeviceState) -> Tensor:
    check_readable(tensor)
    with PendingWork(host) as work:
        return clone(tensor, memory, work)


def as_array(tensor: Tensor, host: DeviceState) -> Array:
    """Return a view if the host can use the tensor in place, else a copy."""
    if not is_viewable(tensor):
        return copied_array(tensor, host)
    wait_to_read(tensor)
    return tensor.numpy()


def copied_array(tensor: Tensor, host: DeviceState) -> Array:
    """Return a writable array that shares nothing with `tensor`."""
    return writable_array(host_copy(tensor, host))


def is_viewable(tensor: Tensor) -> bool:
    return host_can_use(tensor.buffer) and tensor.element_type.bits >= 8


def plain_array(given: object, what: str) -> Array:
    if not isinstance(given, np.ndarray | np.generic) or hasattr(given, "mask"):
        raise InvalidType(
            f"{what} is of type {type(given).__name__}, where a plain NumPy array is expected. "
            "For another framework's tensor, use OrtValue.from_dlpack."
        )
    return np.asarray(given)
