from collections.abc import Callable, Sequence
from typing import Any, TypeVar, final

import numpy as np

from ortcore_providers._contract.allocator import Allocator, ArenaConfig
from ortcore_providers._graph.element_types import Array, ElementType

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Message = TypeVar("_Message")
_Result = TypeVar("_Result")

@final
class Buffer:
    """A range of bytes in some device's memory, which is freed when nothing refers to it.

    It is part of a block that an `Allocator` returned. An empty buffer has no block.
    """

    @staticmethod
    def borrow(
        nbytes: int,
        *,
        address: int = 0,
        host_address: int = 0,
        handle: Any = None,
        memory: Any = None,
        owner: Any = None,
        read_only: bool = False,
    ) -> Buffer:
        """Wrap memory that `owner` keeps alive. The buffer holds `owner`, and frees nothing."""
    @property
    def handle(self) -> Any:
        """What the allocator returned for the block, or None for memory that a caller owns."""
    @property
    def offset(self) -> int:
        """The distance in bytes from the start of the block."""
    @property
    def nbytes(self) -> int:
        """The size in bytes."""
    @property
    def address(self) -> int:
        """The device's address of the first byte, with the offset added, or 0 if it has none."""
    @property
    def host_address(self) -> int:
        """The host's address of the first byte, with the offset added, or 0 if it has none."""
    @property
    def read_only(self) -> bool:
        """Whether writes are forbidden, as they are to weights."""
    @property
    def borrowed(self) -> bool:
        """Whether the bytes belong to a caller or to another buffer."""
    @property
    def memory(self) -> Any:
        """The core's opaque record of which memory this is in, or None for ordinary host memory."""
    def slice(self, offset: int, nbytes: int, *, read_only: bool = False) -> Buffer:
        """Return a view of `nbytes` bytes from `offset` on. It keeps the whole buffer alive."""
    def numpy(self) -> Array:
        """Return the bytes as a uint8 view, or raise if the host cannot address them."""
    def copy_from(self, source: Buffer) -> None:
        """Copy `source` into this buffer. Both must be the same size and host-addressable."""

def overlap(first: Buffer, second: Buffer) -> bool:
    """Whether two buffers have a byte in common."""

@final
class Tensor:
    """A dense, row-major tensor. Elements narrower than a byte are packed, lowest bits first."""

    def __init__(self, buffer: Buffer, element_type: int, shape: Sequence[int]) -> None:
        """View the start of `buffer`, which must be large enough."""
    @staticmethod
    def from_numpy(array: Array | np.generic) -> Tensor:
        """Return a tensor for reading only. It shares the array's memory if the layout allows."""
    @property
    def buffer(self) -> Buffer:
        """The buffer that holds exactly the tensor's bytes."""
    @property
    def element_type(self) -> ElementType:
        """The ONNX type of the elements."""
    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type of the elements."""
    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
    @property
    def size(self) -> int:
        """The number of elements."""
    @property
    def nbytes(self) -> int:
        """The size in bytes, which is 0 for strings."""
    @property
    def address(self) -> int:
        """The device's address of the first element, the same as `buffer.address`."""
    def reshape(self, shape: Sequence[int]) -> Tensor:
        """Return a view with another shape, which must have the same number of elements."""
    def numpy(self) -> Array:
        """Return a view that keeps the buffer alive, or raise if the host cannot address it.

        Sub-byte elements come as a read-only, unpacked copy. Strings are an object array of str.
        """

@final
class Statistics:
    """Counters that all the arenas over one memory share."""

    def __init__(self) -> None: ...
    def snapshot(self) -> tuple[int, int, int, int, int]:
        """Bytes in use, bytes reserved, peak bytes in use, allocations, raw allocations."""

@final
class Arena:
    """A pool over an allocator's blocks. It uses best fit, and merges free neighbours.

    A provider gets one from a context, and calls only `allocate` and `empty`. The other members
    are for the core, and are not part of the contract.
    """

    def __init__(
        self,
        allocator: Allocator,
        config: ArenaConfig,
        statistics: Statistics,
        memory: Any = None,
        name: str = "memory",
    ) -> None:
        """Make an empty pool. `name` describes the memory in error messages."""
    def allocate(self, nbytes: int, lasting: bool = False, stream: int = 0) -> Buffer:
        """Return uninitialised bytes, or raise `OutOfMemory`.

        Pass `lasting` for a result that a caller may keep, so that it does not hold on to a block
        of workspace. `stream` is a tag from `open_stream`.
        """
    def empty(
        self, element_type: int, shape: Sequence[int], lasting: bool = False, stream: int = 0
    ) -> Tensor:
        """Return an uninitialised tensor. The last two arguments are as for `allocate`."""
    def open_stream(self) -> int:
        """Return a stream tag. Until it is closed, only that stream reuses what it has freed."""
    def close_stream(self, stream: int) -> None:
        """Declare that a stream's work is complete, so that others may reuse its memory."""
    def keep_idle_blocks(self, keep: bool) -> None:
        """Choose whether to keep a block that holds no buffer, or to free it at once."""
    def shrink(self) -> None:
        """Free every block that holds no buffer."""
    def seal(self) -> bool:
        """Seal every block and refuse to allocate again. Return whether that is enforced."""

@final
class Pages:
    """Zeroed pages of host memory, mapped until they are released or collected."""

    def __init__(self, nbytes: int, descriptor: int = ..., *, whole: bool = False) -> None:
        """With `descriptor`, map that file instead, read-only, without keeping it open.

        `whole` says that every page will be written, so that huge ones waste nothing.
        """
    @property
    def address(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    def protect(self, *, read: bool, write: bool) -> None: ...
    def release(self) -> None: ...

@final
class Cancellation:
    """The flag behind `RunOptions.terminate`, which native code can poll without the GIL."""

    def __init__(self) -> None:
        """Make a flag that is not set."""
    @property
    def requested(self) -> bool:
        """Whether the caller has asked the run to stop."""
    @requested.setter
    def requested(self, requested: bool) -> None: ...

@final
class FastIoCheck:
    """The fast path into and out of a run. Anything unusual, valid or not, gives None."""

    def __init__(self, declarations: Sequence[tuple[str, int, Sequence[int] | None]]) -> None:
        """Each declaration is a name, an element type and a shape, in which -1 allows any size."""
    def to_tensors(self, feed: object) -> list[Any] | None:
        """Return tensors for a dict of matching arrays."""
    def to_arrays(self, results: object) -> list[Any] | None:
        """Return arrays for a list of matching host tensors that nothing else holds."""

@final
class Lock:
    """A re-entrant lock. Ctrl-C cannot leave it held by a `with` statement.

    A forked child finds it open, unless the thread that forked holds it.
    """

    def __init__(self, refusal: str | None = None) -> None:
        """With `refusal`, entering a held lock raises `Fail(refusal)`, on any thread."""
    def acquire(self) -> None: ...
    def release(self) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, kind: object, error: object, traceback: object, /) -> None: ...

def uninterruptible(function: _Function) -> _Function:
    """Decorate a cleanup, such as `__exit__`, so that it finishes although Ctrl-C arrives.

    It is called again each time that it is interrupted, so it must be safe to restart from any
    point. The interrupt is raised when it has finished. It takes positional arguments only.
    """

def finalizer(function: _Function) -> _Function:
    """Decorate a `__del__` method or a weak reference's callback, so that Ctrl-C is not lost in it.

    Python ignores exceptions in those. As with `uninterruptible`, the function is restarted if it
    is interrupted. During a call into ortcore, the interrupt is then raised in the code that runs
    next. The function is not called while Python shuts down.
    """

def call_off_main_thread(function: Callable[[], _Result]) -> _Result:
    """Call a short function where no signal handler can interrupt it, and wait for its result.

    This is for code that cannot be restarted. It must not need a lock that the caller holds.
    """

@final
class ProtobufDecoder:
    """Decodes protobuf's wire format into instances of plain classes.

    Each class comes with its fields' numbers, names, kinds and roles. A kind is a scalar type of
    protobuf, or a class's name. A role is "single", "repeated", "choice" (of the one `oneof`),
    "deferred" (messages that are left as a list of bytes) or "unused" (only checked).
    """

    def __init__(
        self, messages: Sequence[tuple[type, Sequence[tuple[int, str, str, str]]]]
    ) -> None: ...
    def decode(self, message: type[_Message], data: bytes, max_messages: int) -> _Message:
        """Return an instance that has an attribute for each field that `data` sets.

        Repeated numbers are arrays. Bytes of a string that are not UTF-8 are escaped.

        Raises:
            ValueError: The data is malformed.
            RecursionError: Messages are nested more than 100 deep.
            OverflowError: There are more than `max_messages`.
        """

def byte_count(element_type: int, shape: Sequence[int]) -> int:
    """Return a tensor's size in bytes. Refuses a negative or overflowing shape."""

def export_dlpack(
    tensor: Tensor, address: int, device: tuple[int, int], *, versioned: bool, copied: bool
) -> object:
    """Return a capsule that keeps the tensor alive until its consumer, or nobody, holds it."""

def describe_dlpack(
    capsule: object,
) -> tuple[ElementType, list[int], list[int] | None, int, tuple[int, int], bool] | None:
    """Return the element type, shape, strides (None if dense), address, device and read-only flag.

    Anything but an unconsumed DLPack capsule gives None.
    """

def consume_dlpack(capsule: object) -> object:
    """Mark a capsule as used, and return an object whose collection releases its tensor."""
