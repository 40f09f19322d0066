"""Tensors over memory that a caller or another framework owns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ortcore._api.arguments import dimensions, instance_of, integer
from ortcore._api.devices.memory_info import OrtMemoryInfo
from ortcore._memory.device import Memory
from ortcore.errors import InvalidArgument
from ortcore_providers import Buffer, ElementType, Tensor
from ortcore_providers._for_core import byte_count, publish


@dataclass(frozen=True, eq=False)
class OrtExternalAllocation:
    """A dense tensor in someone else's memory, on any device, for an `IOBinding`.

    The memory is never freed. `owner` is kept alive by this, by bindings of it, and by the values
    and arrays that those return.
    """

    memory_info: OrtMemoryInfo
    """The memory that the pointer is in."""
    shape: Sequence[int]
    """The tensor's shape."""
    element_type: Any
    """A NumPy type or an ONNX number. It reads back as the number."""
    pointer: int
    """The address of the first element."""
    size_in_bytes: int
    """The size of the allocation, which must be at least that of the tensor."""
    owner: object = None
    """Any object that keeps the memory alive."""

    def __post_init__(self) -> None:
        instance_of(OrtMemoryInfo, self.memory_info, "memory_info")
        element_type, shape, pointer = check_layout(self.element_type, self.shape, self.pointer)
        given, needed = (
            integer(self.size_in_bytes, "size_in_bytes"),
            byte_count(element_type, shape),
        )
        if given < needed:
            raise InvalidArgument(
                f"size_in_bytes is {given} bytes, but {element_type}{list(shape)} needs {needed} "
                "bytes. Give the size in bytes, not the number of elements."
            )
        vars(self).update(element_type=element_type, shape=shape, pointer=pointer)


def raw_element_type(given: Any, what: str = "element_type") -> ElementType:
    """Return an element type whose tensors are plain bytes."""
    try:
        element_type = ElementType.of(given)
    except InvalidArgument as error:
        raise InvalidArgument(f"{what}: {error}") from None
    if element_type is ElementType.STRING:
        raise InvalidArgument(
            f"The element type {given!r} is string, which has no fixed size and so cannot be in "
            "raw memory. Use OrtValue.ortvalue_from_numpy with an array of strings."
        )
    return element_type


def check_layout(
    given_type: Any, given_shape: Sequence[int], given_pointer: int
) -> tuple[ElementType, tuple[int, ...], int]:
    """Check and return an element type, shape and pointer. Only an empty tensor's may be null."""
    element_type, shape = raw_element_type(given_type), dimensions(given_shape)
    nbytes = byte_count(element_type, shape)
    pointer = 0 if given_pointer is None else integer(given_pointer, "The pointer")
    if nbytes and not pointer:
        raise InvalidArgument(f"The pointer is null, but {element_type}{list(shape)} is not empty.")
    if pointer % (size := element_type.dtype.itemsize):
        raise InvalidArgument(
            f"The pointer {pointer:#x} is misaligned: it is not a multiple of {size}, the size in "
            f"bytes of one {element_type}."
        )
    if pointer + nbytes > 1 << 64:
        raise InvalidArgument(f"{nbytes} bytes at the pointer {pointer:#x} overflow 64 bits.")
    return element_type, shape, pointer


def borrowed_tensor(
    memory: Memory, given_type: Any, given_shape: Sequence[int], pointer: int, owner: object = None
) -> Tensor:
    element_type, shape, pointer = check_layout(given_type, given_shape, pointer)
    buffer = borrowed_buffer(memory, pointer, byte_count(element_type, shape), owner)
    return Tensor(buffer, element_type, shape)


def borrowed_buffer(
    memory: Memory | None, pointer: int, nbytes: int, owner: object, read_only: bool = False
) -> Buffer:
    """Describe bytes in `memory`, or in ordinary host memory if that is None."""
    if memory is not None and nbytes and not memory.has_addresses:
        raise InvalidArgument(f"There are no pointers into {memory}. Bind an OrtValue instead.")
    handle, offset = _locate(memory, pointer, nbytes) if memory and nbytes else (None, 0)
    start = pointer - offset
    buffer = Buffer.borrow(
        offset + nbytes,
        address=start,
        host_address=start if memory is None or memory.host_can_address else 0,
        handle=handle,
        memory=memory,
        owner=owner,
        read_only=read_only,
    )
    return buffer.slice(offset, nbytes, read_only=read_only) if offset else buffer


def _locate(memory: Memory, pointer: int, nbytes: int) -> tuple[Any, int]:
    """Return the handle of the block that holds these bytes, and their offset in it."""
    device = memory.device
    if device.is_host:
        return None, 0
    for block in device.blocks.copy().values():
        offset = pointer - block.address
        if 0 <= offset <= block.nbytes - nbytes and (block.splittable or not offset):
            return block.handle, block.offset + offset
    with device.calling("taking a pointer"):
        return memory.allocator.handle_for(pointer, nbytes), 0


publish("ortcore", [OrtExternalAllocation])
