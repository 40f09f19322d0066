"""Imports and exports DLPack tensors, and synchronises with the other framework."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from ortcore._api.arguments import dimensions
from ortcore._api.values.external import borrowed_buffer
from ortcore._api.values.transfers import (
    as_array,
    device_copy,
    host_copy,
    synchronize,
    wait_to_read,
)
from ortcore._discovery.registry import Registry
from ortcore._memory.device import DeviceState, Memory, host_can_use
from ortcore.errors import InvalidArgument, InvalidType, NotShareable, OrtError, Unavailable
from ortcore_providers import Buffer, Data, ElementType, MemoryKind, Tensor
from ortcore_providers._for_core import (
    byte_count,
    consume_dlpack,
    describe_dlpack,
    export_dlpack,
    finalizer,
)

# DLPack's numbers for kinds of memory.
CPU, CUDA, CUDA_HOST, ROCM_HOST, UNNAMED, CUDA_MANAGED = 1, 2, 3, 11, 12, 13
_HOST = (CPU, 0)
_PINNED = (CUDA_HOST, ROCM_HOST)
_UNNUMBERED = (CPU, *_PINNED, CUDA_MANAGED)  # DLPack gives these the device id 0.
_VERSION = (1, 1)


def is_dlpack_object(thing: object) -> bool:
    return hasattr(thing, "__dlpack__") or type(thing).__name__ == "PyCapsule"


def from_dlpack_object(
    source: Any, registry: Registry, *, share: bool = False, as_bool: bool = False
) -> Tensor:
    """Return a tensor over a DLPack object's or capsule's memory, ready to be read.

    One that is strided or misaligned is copied, or refused if the caller expects to `share` it.
    A capsule that is refused is not consumed.
    """
    capsule = _capsule_of(source) if hasattr(source, "__dlpack__") else source
    if (description := describe_dlpack(capsule)) is None:
        raise InvalidType(
            f"The data, {capsule!r:.80}, has no __dlpack__ method and is not an unused DLPack "
            "capsule. A capsule can be consumed only once."
        )
    element_type, shape, strides, address, device, read_only = description
    if as_bool and element_type not in (ElementType.UINT8, ElementType.BOOL):
        raise InvalidArgument(f"is_bool_tensor needs a uint8 tensor, but this is {element_type}.")
    memory, nbytes = _memory_of(registry, *device), byte_count(element_type, shape)
    misaligned = nbytes and address % element_type.dtype.alignment
    if (strides or misaligned) and (share or element_type.bits < 8):
        fault = f"not contiguous (its strides are {strides})" if strides else "misaligned"
        raise NotShareable(
            f"The DLPack tensor {element_type}{shape} is {fault}, so its memory cannot be shared. "
            "Copy it first, with .contiguous() or np.ascontiguousarray."
        )
    if memory is not None:
        synchronize(memory.device)
    element_type = ElementType.BOOL if as_bool else element_type
    if strides or misaligned:
        steps = [step * element_type.dtype.itemsize for step in strides] if strides else None
        ends = [(size - 1) * step for size, step in zip(shape, steps or (), strict=False)]
        start = sum(end for end in ends if end < 0)
        nbytes = sum(map(abs, ends)) + element_type.dtype.itemsize if strides else nbytes
        span = borrowed_buffer(memory, address + start, nbytes, consume_dlpack(capsule), True)
        raw = as_array(Tensor(span, ElementType.UINT8, [nbytes]), registry.host)
        return Tensor.from_numpy(np.ndarray(shape, element_type.dtype, raw, -start, steps).copy())
    buffer = borrowed_buffer(memory, address, nbytes, consume_dlpack(capsule), read_only)
    return Tensor(buffer, element_type, shape)


def _capsule_of(source: Any) -> object:
    # PyTorch negates some views lazily, and exports their memory without the negation.
    if callable(is_neg := getattr(source, "is_neg", None)) and is_neg() is True:
        raise NotShareable("The tensor's memory holds its negative. Call .resolve_neg() first.")
    try:
        try:
            return source.__dlpack__(stream=None, max_version=_VERSION)
        except TypeError:  # The producer predates DLPack 1.0.
            return source.__dlpack__()
    except OrtError:
        raise
    except Exception as error:
        kind = type(source).__name__
        raise NotShareable(f"The {kind} cannot be exported through DLPack: {error}") from error


def _memory_of(registry: Registry, device_type: int, device_id: int) -> Memory | None:
    if device_type == CPU:
        return None
    devices = [device for device in registry.devices() if device.identity.device_id == device_id]
    if device_type == CUDA_MANAGED:  # Any GPU can use it, and there may be no GPU 0.
        devices += registry.devices()
    memories = {
        memory.allocator.dlpack_device_type: memory
        for device in reversed(devices)
        for kind in (MemoryKind.HOST_ACCESSIBLE, MemoryKind.DEFAULT)
        if (memory := device.memories.get(kind))
    }
    if device_type in memories:
        return memories[device_type]
    if device_type == CUDA_MANAGED and CUDA in memories:
        return memories[CUDA]
    if device_type in _PINNED:
        return None
    raise Unavailable(
        f"The DLPack tensor is on device {device_id} of DLPack type {device_type}, which no "
        "installed provider has. Copy it to the CPU first."
    )


def dlpack_device(buffer: Buffer) -> tuple[int, int]:
    memory: Memory | None = buffer.memory
    if memory is None:
        return _HOST
    device_type = memory.allocator.dlpack_device_type
    if device_type is None:
        device_type = CPU if host_can_use(buffer) else UNNAMED
    return device_type, 0 if device_type in _UNNUMBERED else memory.device.identity.device_id


def to_capsule(
    tensor: Tensor,
    host: DeviceState,
    stream: Any,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> object:
    """Export a tensor. This waits for its work, so it is ready on any consumer's `stream`."""
    if tensor.element_type is ElementType.STRING:
        raise NotShareable("DLPack cannot hold a string tensor.")
    buffer, own = tensor.buffer, dlpack_device(tensor.buffer)
    device = own if dl_device is None else _pair(dl_device, "dl_device")
    versioned = max_version is not None and _pair(max_version, "max_version")[0] >= _VERSION[0]
    _check_stream(stream, device)
    wait_to_read(tensor)
    if device == _HOST:
        if not host_can_use(buffer) and copy is False:
            raise NotShareable(f"A tensor in {buffer.memory} reaches the CPU only as a copy.")
        if copied := bool(copy) or not host_can_use(buffer):
            tensor = host_copy(tensor, host)
        address = tensor.buffer.host_address
        if own[0] in _PINNED and not copied:
            tensor = _lend(tensor)
    elif device != own:
        raise NotShareable(f"The tensor is on DLPack device {own}, and cannot move to {device}.")
    elif buffer.memory.allocator.dlpack_device_type is None or (
        buffer.nbytes and not buffer.address
    ):
        raise NotShareable(
            f"DLPack cannot point into {buffer.memory}. Ask for a copy on the CPU, as "
            "np.from_dlpack(value, device='cpu') does, or use value.numpy()."
        )
    else:
        if copied := bool(copy):
            tensor = device_copy(tensor, buffer.memory, host)
        address = tensor.address
        if dl_device is None and own[0] in _PINNED and host_can_use(tensor.buffer):
            # PyTorch refuses a capsule of pinned memory, and exports its own as the CPU's too.
            address, device = tensor.buffer.host_address, _HOST
        tensor = _lend(tensor)
    if tensor.buffer.read_only and not versioned:
        raise NotShareable(
            "The tensor is read-only, which DLPack can say only from version 1. Pass "
            "max_version=(1, 0), or copy=True."
        )
    return export_dlpack(tensor, address, device, versioned=versioned, copied=copied)


def _pair(given: object, what: str) -> tuple[int, ...]:
    if len(pair := dimensions(given, what)) != 2:
        raise InvalidArgument(f"{what} is {given!r:.60}, where two integers are expected.")
    return pair


def _check_stream(stream: Any, device: tuple[int, ...]) -> None:
    # Other devices' streams may be objects of any kind.
    if stream is None or (isinstance(stream, int) and stream == -1):
        return
    if device == _HOST:
        raise InvalidArgument(f"stream is {stream!r}, but must be None for a tensor on the CPU.")
    if device[0] in (CUDA, CUDA_MANAGED) and (not isinstance(stream, int) or stream < 1):
        raise InvalidArgument(
            f"stream is {stream!r}, where None, -1, 1 (legacy), 2 (per thread) or a CUDA stream's "
            "handle is expected."
        )


def cuda_array_interface(data: Data) -> dict[str, Any]:
    """Describe a tensor in CUDA memory. For anything else the attribute must seem not to exist."""
    if not isinstance(data, Tensor) or dlpack_device(data.buffer)[0] not in (CUDA, CUDA_MANAGED):
        raise AttributeError("Only a tensor in CUDA memory has __cuda_array_interface__.")
    if data.dtype.type.__module__ != "numpy":
        raise AttributeError(f"__cuda_array_interface__ lacks {data.element_type}. Use DLPack.")
    wait_to_read(data)
    return {
        "version": 3,
        "shape": data.shape,
        "typestr": data.dtype.str,
        "data": (data.address if data.nbytes else 0, data.buffer.read_only),
        "strides": None,
        "stream": None,  # Our work is complete, so the consumer has nothing to wait for.
    }


def _lend(tensor: Tensor) -> Tensor:
    """Return a view of a device's tensor for another framework, whose streams we cannot see."""
    buffer = tensor.buffer
    view = Buffer.borrow(
        buffer.nbytes, address=buffer.address, owner=_Loan(buffer), read_only=buffer.read_only
    )
    return Tensor(view, tensor.element_type, tensor.shape)


class _Loan:
    """Keeps an exported buffer alive, and adds a fence when the consumer drops it.

    A framework drops a tensor once its work is queued, so the memory is not yet safe to reuse.
    """

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer

    @finalizer
    def __del__(self) -> None:
        if not hasattr(self, "_buffer"):
            return  # Ctrl-C stopped `__init__`.
        device: DeviceState = self._buffer.memory.device
        if device.fault is None:
            device.unfinished.append(_Fence(device))


class _Fence:
    """Makes whoever next uses a device wait for other frameworks' work on it."""

    def __init__(self, device: DeviceState) -> None:
        self._device = device

    def finish(self) -> None:
        device = self._device
        covered = [work for work in device.unfinished if isinstance(work, _Fence)]
        if self not in covered:
            return
        # The fences stay until a wait has succeeded, since the memory is not safe to reuse before.
        with device.calling("synchronising"):
            device.device.synchronize()
        for fence in covered:
            with contextlib.suppress(ValueError):
                device.unfinished.remove(fence)
