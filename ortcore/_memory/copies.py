"""Every copy of tensor data, by the shortest route between two memories."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

from ortcore._memory.counting import note_copy
from ortcore._memory.device import DeviceState, Memory, host_can_use, owner_of
from ortcore._memory.pending_work import PendingWork
from ortcore.errors import InvalidArgument
from ortcore_providers import Buffer, Data, ElementType, Sparse, Stream, Tensor
from ortcore_providers._for_core import overlap


def copy_buffer(source: Buffer, target: Buffer, work: PendingWork) -> None:
    """Copy between any two buffers of one size, which may overlap.

    If the target is ordinary host memory, the copy is complete on return. Otherwise it is queued on
    the target device's stream.
    """
    if source.nbytes != target.nbytes:
        raise InvalidArgument(f"Cannot copy {source.nbytes} bytes into {target.nbytes}.")
    if not target.nbytes or source is target:
        return
    if target.read_only:
        raise InvalidArgument("Cannot copy into a read-only buffer.")
    if work.trace is None:
        _route(source, target, work)
    else:
        start_ns = work.synchronized_time_ns()
        _route(source, target, work)
        ends = {"source": str(source.memory or "host"), "target": str(target.memory or "host")}
        work.trace.span(
            "Copy", "copy", start_ns, work.synchronized_time_ns(), nbytes=target.nbytes, **ends
        )
    note_copy(target.nbytes)


def clone(tensor: Tensor, memory: Memory, work: PendingWork, lasting: bool = True) -> Tensor:
    """Return a copy of `tensor` in `memory`. Strings stay on the host.

    A `lasting` copy may outlive the run, so it does not share a block with workspace.
    """
    if tensor.element_type is ElementType.STRING:
        return Tensor.from_numpy(tensor.numpy())
    queue = work.queue(memory.device)
    if memory is memory.device.default:
        copy = queue.empty(tensor.element_type, tensor.shape, lasting)
    else:
        copy = memory.arena.empty(tensor.element_type, tensor.shape, lasting)
        queue.keep(copy)
    copy_buffer(tensor.buffer, copy.buffer, work)
    return copy


def to_device(data: Data, device: DeviceState, work: PendingWork, lasting: bool = False) -> Data:
    """Return `data` ready for `device`'s queue, copying only the tensors that it cannot use."""
    if isinstance(data, Tensor):
        return _tensor_on_device(data, device, work, lasting)
    return map_tensors(data, lambda tensor: _tensor_on_device(tensor, device, work, lasting))


def _tensor_on_device(
    tensor: Tensor, device: DeviceState, work: PendingWork, lasting: bool = False
) -> Tensor:
    buffer = tensor.buffer
    if not device.can_use(buffer):
        return clone(tensor, device.default, work, lasting)
    if (owner := owner_of(buffer)) is not device:
        work.wait_for(owner)
    return tensor


def to_host(tensor: Tensor, work: PendingWork) -> Tensor:
    """Return a tensor that the host can read now: `tensor` itself if possible."""
    if not host_can_use(tensor.buffer):
        return clone(tensor, work.host.default, work)
    work.wait_for(owner_of(tensor.buffer))
    return tensor


def map_tensors(data: Data, change: Callable[[Tensor], Tensor]) -> Data:
    """Return `data` with `change` applied to each tensor in it."""
    if isinstance(data, Tensor):
        return change(data)
    if isinstance(data, list):
        return [map_tensors(item, change) for item in data]
    if isinstance(data, Sparse):
        indices = tuple(change(tensor) for tensor in data.indices)
        return dataclasses.replace(data, values=change(data.values), indices=indices)
    return data


def tensors_in(data: Data) -> list[Tensor]:
    if isinstance(data, Tensor):
        return [data]
    if isinstance(data, list):
        return [tensor for item in data for tensor in tensors_in(item)]
    return [data.values, *data.indices] if isinstance(data, Sparse) else []


def _route(source: Buffer, target: Buffer, work: PendingWork) -> None:
    origin, destination = owner_of(source), owner_of(target)
    if origin is destination and origin is not None and not origin.is_host:
        if overlap(source, target):
            spare = work.queue(origin).empty(ElementType.UINT8, [source.nbytes]).buffer
            _enqueue(origin, origin.device.copy, source, spare, work)
            source = spare
        _enqueue(origin, origin.device.copy, source, target, work)
    elif origin is not None and not host_can_use(source):
        _from_device(origin, source, target, work)
    else:
        work.wait_for(origin)
        _from_host(source, target, work)


def _from_host(source: Buffer, target: Buffer, work: PendingWork, staged: bool = False) -> None:
    device = owner_of(target)
    if device is None or host_can_use(target):
        work.wait_for(device)
        target.copy_from(source)
        return
    if not staged and not target.host_address and (stage := _stage(device, source.nbytes)):
        stage.copy_from(source)
        source = stage
    _enqueue(device, device.device.upload, source, target, work)


def _from_device(device: DeviceState, source: Buffer, target: Buffer, work: PendingWork) -> None:
    destination = owner_of(target)
    to_device = destination is not None and not host_can_use(target)
    if to_device and destination is not None and destination.device.is_peer(device.device):
        work.wait_for(device)
        _enqueue(destination, destination.device.copy, source, target, work)
        return
    stage = None if source.host_address else _stage(device, source.nbytes)
    if stage is None and to_device:
        stage = Tensor.from_numpy(np.empty(source.nbytes, np.uint8)).buffer
    if stage is None:
        work.wait_for(destination)
    _enqueue(device, device.device.download, source, stage or target, work)
    work.wait_for(device)
    if stage is not None:
        _from_host(stage, target, work, staged=True)


def _stage(device: DeviceState, nbytes: int) -> Buffer | None:
    """Return a pinned staging buffer, or None if the device has no such memory."""
    if device.staging is None:
        return None
    stage = device.staging.arena.allocate(nbytes)
    if stage.host_address:
        return stage
    device.staging = None
    return None


def _enqueue(
    device: DeviceState,
    method: Callable[[Buffer, Buffer, Stream | None], None],
    source: Buffer,
    target: Buffer,
    work: PendingWork,
) -> None:
    queue = work.queue(device)
    queue.keep((source, target))
    if queue.stream is not None and (origin := owner_of(source)) and not origin.is_host:
        work.reads_from(origin)
    queue.mark_busy()
    with device.calling("copying"):
        if device.exclusive:
            queue.run_exclusively(method, source, target, queue.stream)
        else:
            method(source, target, queue.stream)
