"""Records the calls to a provider's allocators, to find its own leaks and double frees."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, cast

from ortcore_providers import Allocator, Device

_FREED_REMEMBERED = 256
_OURS = ("ortcore.", "ortcore_providers._kernels", "contextlib", "functools")
_THREAD_STARTERS = ("threading", "concurrent.futures.thread")


@dataclass(slots=True)
class Allocation:
    allocator: Allocator
    handle: Any
    nbytes: int
    origin: str
    """The provider's source line that allocated it, or an empty string if the core did."""


class AllocationTracker:
    """Patches `allocate` and `free` on each allocator object, which keeps its type unchanged."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self.faults: list[str] = []
        self.before_private: Callable[[], None] | None = None
        """Called before the provider allocates for itself. May raise, to inject a fault."""
        self._live: dict[tuple[int, int], Allocation] = {}
        self._freed: dict[tuple[int, int], Allocation] = {}
        unique = {id(each): each for device in devices for each in device.allocators.values()}
        for allocator in unique.values():
            self._watch(allocator)

    def private(self) -> list[Allocation]:
        """Return the blocks that the provider took for itself and still holds."""
        return [entry for entry in list(self._live.values()) if entry.origin]

    def private_nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.private())

    def _watch(self, allocator: Allocator) -> None:
        raw_allocate, raw_free = allocator.allocate, allocator.free

        def allocate(nbytes: int) -> Any:
            origin = _provider_source(_caller())
            if origin and self.before_private is not None:
                self.before_private()
            handle = raw_allocate(nbytes)
            key = id(allocator), handle_key(handle)
            self._freed.pop(key, None)
            self._live[key] = Allocation(allocator, handle, nbytes, origin)
            return handle

        def free(handle: Any) -> None:
            key, caller = (id(allocator), handle_key(handle)), _provider_source(_caller())
            entry = self._live.get(key)
            if caller and entry is not None and not entry.origin:
                self.faults.append(
                    f"Double free: {caller} frees a block that belongs to the core, which frees it "
                    "too. Drop the buffer instead."
                )
            elif caller and entry is None and key in self._freed:
                self.faults.append(f"Double free: {caller} frees a block that is already free.")
            else:
                if entry is not None:
                    self._freed[key] = self._live.pop(key, entry)
                    for old in list(self._freed)[:-_FREED_REMEMBERED]:
                        self._freed.pop(old, None)
                raw_free(handle)

        vars(allocator).update(allocate=allocate, free=free)

    def forget_freed(self) -> None:
        """Drop the freed handles, since a handle may be what keeps its memory alive."""
        self._freed.clear()


@contextlib.contextmanager
def intercept(thing: object, method: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, a call of one object's method becomes `wrapper(original, *arguments)`."""
    original, own = getattr(thing, method), vars(thing).get(method)
    vars(thing)[method] = lambda *arguments, **keywords: wrapper(original, *arguments, **keywords)
    try:
        yield
    finally:
        del vars(thing)[method]
        if own is not None:
            vars(thing)[method] = own


def handle_key(handle: Any) -> int:
    return handle if isinstance(handle, int) else id(handle)


def provider_line() -> str:
    """Name the provider's line that led to this call, if there is one."""
    frame: FrameType | None = _caller()
    while frame is not None and frame.f_code.co_name != "run_case":
        if frame.f_globals.get("__name__") in _THREAD_STARTERS:
            break
        if line := _provider_source(frame):
            return line
        frame = frame.f_back
    return ""


def _caller() -> FrameType:
    """Return the frame of the caller's caller."""
    # Storing this frame in a variable would make a cycle that keeps the callers' blocks alive.
    caller: FrameType = cast(Any, inspect.currentframe()).f_back.f_back
    return caller


def _provider_source(frame: FrameType) -> str:
    """Describe a frame's source line, or return an empty string if it is in ortcore."""
    if frame.f_globals.get("__name__", "").startswith(_OURS):
        return ""
    return f"{frame.f_code.co_qualname}() at {frame.f_code.co_filename}:{frame.f_lineno}"
