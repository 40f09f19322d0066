"""Device memory for a library that has arrays, but no pointers, bit casts or assignment."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from ortcore_providers._contract.allocator import Allocator
from ortcore_providers._errors import Fail
from ortcore_providers._graph.element_types import Array, ElementType

_NO_BYTES = np.empty(0, np.uint8)


class _Library(Protocol):
    xp: Any

    @property
    def dtypes(self) -> Any: ...
    def from_numpy(self, array: Array) -> Any: ...
    def to_numpy(self, array: Any) -> Array: ...


class _Content(NamedTuple):
    """An array that holds a block's first `nbytes` bytes, and the bytes that were put after it."""

    array: Any = None
    nbytes: int = 0
    download: Callable[[Any], Array] | None = None
    rest: Array = _NO_BYTES

    def as_bytes(self) -> Array:
        if self.download is None:
            return self.rest
        first = np.ascontiguousarray(self.download(self.array)).reshape(-1).view(np.uint8)
        return np.concatenate([first, self.rest]) if self.rest.size else first


class Block:
    """Holds an array of the library. A write replaces that array, and never changes it.

    An upload has no element type, so its bytes wait on the host until a program first loads them.
    The content changes in one store, so threads may load a weight at the same time.
    """

    __slots__ = ("_content", "sealed")

    def __init__(self) -> None:
        self._content = _Content()
        self.sealed = False

    def read(self, offset: int, nbytes: int) -> Array:
        return _part(self._content.as_bytes(), offset, nbytes)

    def write(self, offset: int, data: Array) -> None:
        self._check_writable()
        content, end = self._content, offset + data.size
        if offset == 0 and end >= content.nbytes:
            parts = [data, content.rest[end - content.nbytes :]]
        else:
            old = content.as_bytes()
            parts = [_part(old, 0, offset), data, old[end:]]
        self._content = _Content(rest=np.concatenate(parts))

    def copy(self, offset: int, source: Block, source_offset: int, nbytes: int) -> None:
        """A whole array is shared, and so stays on the device."""
        content = source._content
        if offset == source_offset == 0 and content.nbytes == nbytes:
            self._check_writable()
            self._content = content._replace(rest=self._after(nbytes))
        else:
            self.write(offset, source.read(source_offset, nbytes))

    def load(
        self, library: _Library, offset: int, element_type: ElementType, shape: tuple[int, ...]
    ) -> Any:
        content, nbytes = self._content, math.prod(shape) * element_type.dtype.itemsize
        array = content.array
        if offset or content.nbytes != nbytes or array.dtype != library.dtypes[element_type]:
            array = library.from_numpy(self.read(offset, nbytes).view(element_type.dtype))
            if not offset and content.array is None:
                self._content = _Content(array, nbytes, library.to_numpy, self._after(nbytes))
        return library.xp.reshape(array, shape)

    def store(self, library: _Library, offset: int, array: Any, nbytes: int) -> None:
        self._check_writable()
        content = _Content(array, nbytes, library.to_numpy)
        if offset:
            self.write(offset, content.as_bytes())
        else:
            self._content = content._replace(rest=self._after(nbytes))

    def clear(self) -> None:
        self._content = _Content()

    def _after(self, offset: int) -> Array:
        content = self._content
        if offset >= content.nbytes:
            return content.rest[offset - content.nbytes :].copy()
        return content.as_bytes()[offset:].copy()

    def _check_writable(self) -> None:
        if self.sealed:
            raise Fail("A write to read-only memory was refused.")


def _part(data: Array, offset: int, nbytes: int) -> Array:
    """Bytes that were never written read as zeros."""
    part = data[offset : offset + nbytes]
    return part if part.size == nbytes else np.pad(part, (0, nbytes - part.size))


class BlockAllocator(Allocator):
    """A block takes memory from the library only when it is written to."""

    splittable = False
    max_nbytes = 1 << 40

    def allocate(self, nbytes: int) -> Block:
        return Block()

    def free(self, handle: Block) -> None:
        handle.clear()

    def seal(self, handle: Block) -> bool:
        handle.sealed = True
        return True
