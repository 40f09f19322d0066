"""Where a model's bytes come from: a file, or memory."""

from __future__ import annotations

import copy
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import numpy as np
from blake3 import blake3

from ortcore._loading.files.prefetch import ReadAhead
from ortcore.errors import Fail, NoSuchFile, OutOfMemory
from ortcore_providers import Array, Buffer, Tensor
from ortcore_providers._for_core import Pages, finalizer

_ALIGNMENT = 64  # A cache line, and the widest vector.
_HASH_CHUNK = 1 << 20  # Small enough to stay in cache between being read and being hashed.

# A huge page. A smaller tensor is not worth a mapping, nor a second thread's waits for the GIL.
SMALLEST_BLOCK_NBYTES = 2 << 20


class Block:
    """A range of a file, in pages of its own. It is the handle of the buffer that holds it."""

    def __init__(self, nbytes: int) -> None:
        self.pages = Pages(nbytes, whole=True)
        self.nbytes = nbytes
        self.digest: bytes | None = None
        """The BLAKE3 hash of its bytes, if they were read ahead."""

    @staticmethod
    def of(buffer: Buffer) -> Block | None:
        """Return the block that `buffer` is the whole of, if there is one."""
        block = buffer.handle
        return block if isinstance(block, Block) and block.nbytes == buffer.nbytes else None


class Source(ABC):
    """Bytes that can be read at any offset, from any thread."""

    label: str
    """What to call it in a message."""
    size: int

    @abstractmethod
    def read(self, offset: int, nbytes: int) -> bytes:
        """Return a range that lies within `size`."""

    @abstractmethod
    def array(self, offset: int, nbytes: int, alignment: int) -> Array:
        """Return such a range as aligned uint8, which must not be written to."""

    def buffer(self, offset: int, nbytes: int, alignment: int) -> Buffer:
        """Return such a range as a buffer, for a tensor's data."""
        return Tensor.from_numpy(self.array(offset, nbytes, alignment)).buffer

    def read_ahead(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Say which offsets and sizes `buffer` will be asked for, and allow a second thread."""

    def digest(self) -> str:
        hasher = blake3()
        for offset in range(0, self.size, _HASH_CHUNK):
            hasher.update(self.array(offset, min(_HASH_CHUNK, self.size - offset), 1).data)
        return hasher.hexdigest()

    def duplicate(self) -> Source:
        """Return a source of the same bytes, which is closed separately."""
        return self

    def close(self) -> None:
        """Release the file, if there is one."""


class Memory(Source):
    def __init__(self, data: bytes, label: str) -> None:
        self._data = data
        self.label = label
        self.size = len(data)

    def read(self, offset: int, nbytes: int) -> bytes:
        return self._data[offset : offset + nbytes]

    def array(self, offset: int, nbytes: int, alignment: int) -> Array:
        view = np.frombuffer(self._data, np.uint8, nbytes, offset)
        if view.ctypes.data % alignment == 0:
            return view
        aligned = _aligned_bytes(nbytes, self.label)
        aligned[:] = view
        return aligned


class _Descriptor:
    """A file descriptor, which is closed when its last holder drops it."""

    number = -1

    def __init__(self, open_file: Callable[[], int]) -> None:
        self.number = open_file()

    @finalizer
    def __del__(self) -> None:
        number, self.number = self.number, -1
        if number >= 0:
            os.close(number)


class File(Source):
    """Read with `pread`, since a mapping would crash the process if the file were cut short.

    With `hold`, one descriptor serves until `close`, so the file may be renamed or deleted.
    Without, it is opened for each read, and must still be the same file.
    """

    def __init__(self, path: str, label: str, *, hold: bool = True) -> None:
        self.label = label
        self.path = path
        self._closed = False
        self._ahead: ReadAhead[Buffer] | None = None
        descriptor = _Descriptor(self._open)
        self._descriptor = descriptor if hold else None
        status = os.fstat(descriptor.number)
        self._version = _version(status)
        self.stamp = (*self._version, status.st_ctime_ns)
        """A stamp that changes with the content, even if the old times are restored."""
        self.size = status.st_size

    def read(self, offset: int, nbytes: int) -> bytes:
        data = bytearray(nbytes)
        self._fill(memoryview(data), offset)
        return bytes(data)

    def array(self, offset: int, nbytes: int, alignment: int) -> Array:
        array = _aligned_bytes(nbytes, self.label)
        self._fill(array.data, offset)
        return array

    def buffer(self, offset: int, nbytes: int, alignment: int) -> Buffer:
        if self._ahead is not None and (buffer := self._ahead.take(offset, nbytes)) is not None:
            return buffer
        if nbytes >= SMALLEST_BLOCK_NBYTES:
            return self._block(offset, nbytes)
        return super().buffer(offset, nbytes, alignment)

    def read_ahead(self, ranges: Iterable[tuple[int, int]]) -> None:
        large = [(offset, nbytes) for offset, nbytes in ranges if nbytes >= SMALLEST_BLOCK_NBYTES]
        if large and self._ahead is None:
            self._ahead = ReadAhead(large)
            self._ahead.start(self._hashed_block)

    def duplicate(self) -> File:
        self._check_open()
        twin = copy.copy(self)
        twin._ahead = None
        return twin

    def close(self) -> None:
        self._closed = True
        if self._ahead is not None:
            self._ahead.close()
            self._ahead = None
        self._descriptor = None

    def _block(self, offset: int, nbytes: int) -> Buffer:
        try:
            block = Block(nbytes)
        except MemoryError:
            raise _out_of_memory(nbytes, self.label) from None
        address = block.pages.address
        buffer = Buffer.borrow(nbytes, address=address, host_address=address, handle=block)
        self._fill(buffer.numpy().data, offset)
        return buffer.slice(0, nbytes, read_only=True)

    def _hashed_block(self, offset: int, nbytes: int) -> Buffer:
        buffer = self._block(offset, nbytes)
        buffer.handle.digest = blake3(buffer.numpy().data).digest()
        return buffer

    def _open(self) -> int:
        try:
            # Checked first, since merely opening a pipe or a device can block or have effects.
            mode = os.stat(self.path).st_mode
            if stat.S_ISREG(mode):
                return os.open(self.path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        except (FileNotFoundError, NotADirectoryError):
            raise NoSuchFile(f"{self.label} does not exist (looked for {self.path!r}).") from None
        except OSError as error:
            raise NoSuchFile(f"{self.label} cannot be opened: {error.strerror}.") from None
        kind = "a directory" if stat.S_ISDIR(mode) else "a pipe, socket or device"
        raise NoSuchFile(f"{self.label} is {kind}, but must be a regular file.")

    def _fill(self, target: memoryview, offset: int) -> None:
        self._check_open()
        descriptor = self._descriptor or _Descriptor(self._open)
        try:
            while target and (count := os.preadv(descriptor.number, [target], offset)):
                target, offset = target[count:], offset + count
            changed = bool(target) or _version(os.fstat(descriptor.number)) != self._version
        except OSError as error:
            raise Fail(f"{self.label} cannot be read: {error.strerror}.") from None
        finally:
            del descriptor  # A traceback would keep the file open.
        if changed:
            raise Fail(
                f"{self.label} changed while the model was being loaded. "
                "Load it again when it has been written in full."
            )

    def _check_open(self) -> None:
        if self._closed:
            raise Fail(
                f"{self.label} has been closed. A provider must read constants while it compiles."
            )


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _aligned_bytes(nbytes: int, label: str) -> Array:
    try:
        block = np.empty(nbytes + _ALIGNMENT, np.uint8)
    except MemoryError:
        raise _out_of_memory(nbytes, label) from None
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + nbytes]


def _out_of_memory(nbytes: int, label: str) -> OutOfMemory:
    return OutOfMemory(f"{label} holds a tensor of {nbytes} bytes: out of memory.")
