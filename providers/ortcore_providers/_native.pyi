from collections.abc import Callable, Sequence
from typing import Any, TypeVar, final

import numpy as np

from ortcore_providers._contract.allocator import Allocator, ArenaConfig
from ortcore_providers._graph.element_types import Array, ElementType

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Result = TypeVar("_Result")

@final
class Buffer:
    """A reference-counted range of a block. An empty one has no block, and no handle."""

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
        """Describe memory that `owner` keeps alive. It is never freed."""
    @property
    def handle(self) -> Any:
        """What the allocator returned for the block; None for memory that a caller owns."""
    @property
    def offset(self) -> int:
        """From the start of the block."""
    @property
    def nbytes(self) -> int: ...
    @property
    def address(self) -> int:
        """Of the first byte on the device, offset included; 0 if there is none."""
    @property
    def host_address(self) -> int:
        """Of the first byte on the host, offset included; 0 if there is none."""
    @property
    def read_only(self) -> bool: ...
    @property
    def borrowed(self) -> bool:
        """Whether the bytes belong to a caller or to another buffer."""
    @property
    def memory(self) -> Any:
        """The core's record of the memory; None for ordinary host memory."""
    def slice(self, offset: int, nbytes: int, *, read_only: bool = False) -> Buffer:
        """Return a part, which keeps the whole alive."""
    def numpy(self) -> Array:
        """Return the bytes as a uint8 view, or raise if the host cannot address them."""
    def copy_from(self, source: Buffer) -> None:
        """Copy between buffers of one size that the host can address."""

def overlap(first: Buffer, second: Buffer) -> bool:
    """Whether two buffers have a byte in common."""

@final
class Tensor:
    """A dense, row-major tensor. Elements narrower than a byte are packed, lowest bits first."""

    def __init__(self, buffer: Buffer, element_type: int, shape: Sequence[int]) -> None:
        """View the start of `buffer`, which must be large enough."""
    @staticmethod
    def from_numpy(array: Array | np.generic) -> Tensor:
        """Share the array's memory if its layout allows, else copy it. For reading only."""
    @property
    def buffer(self) -> Buffer: ...
    @property
    def element_type(self) -> ElementType: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def size(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def address(self) -> int:
        """`buffer.address`."""
    def reshape(self, shape: Sequence[int]) -> Tensor:
        """Return a view with the same number of elements."""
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
    """Pools an allocator's blocks: best fit, with coalescing where blocks may be split.

    A provider gets one from a context, and calls `allocate` and `empty`. The rest is the core's.
    """

    def __init__(
        self,
        allocator: Allocator,
        config: ArenaConfig,
        statistics: Statistics,
        memory: Any = None,
        name: str = "memory",
    ) -> None: ...
    def allocate(self, nbytes: int, lasting: bool = False, stream: int = 0) -> Buffer:
        """Return uninitialised bytes. `lasting` ones never share a block with workspace."""
    def empty(
        self, element_type: int, shape: Sequence[int], lasting: bool = False, stream: int = 0
    ) -> Tensor: ...
    def open_stream(self) -> int:
        """Return a tag. Until it is closed, what is freed under it is reused only under it."""
    def close_stream(self, stream: int) -> None:
        """Declare that the work under a tag is complete."""
    def keep_idle_blocks(self, keep: bool) -> None:
        """While this is off, a block is freed as soon as it holds no buffer."""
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
    requested: bool
    def __init__(self) -> None: ...

@final
class FastIoCheck:
    """The fast path into and out of a run. Anything unusual, valid or not, gives None."""

    def __init__(self, declarations: Sequence[tuple[str, int, Sequence[int] | None]]) -> None:
        """Each is a name, an element type and a shape, in which -1 allows any size."""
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
    """`uninterruptible` for `__del__` and weak references' callbacks, whose errors Python drops.

    Inside a call into ortcore, the interrupt is raised in the code that runs next. Nothing is
    called during Python's shutdown.
    """

def call_off_main_thread(function: Callable[[], _Result]) -> _Result:
    """Call a short function where no signal handler can interrupt it, and wait for its result.

    This is for code that cannot be restarted. It must not need a lock that the caller holds.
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
