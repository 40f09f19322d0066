"""Watches the calls that a provider makes to its own allocators, behind the core's back."""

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


@dataclass(slots=True)
class Entry:
    allocator: Allocator
    handle: Any
    nbytes: int
    origin: str
    """The provider's line that asked for it; empty if the core did."""


class Ledger:
    """Shadows `allocate` and `free` on each allocator object, so that its type stays its own."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self.faults: list[str] = []
        self._live: dict[tuple[int, int], Entry] = {}
        self._freed: dict[tuple[int, int], Entry] = {}
        unique = {id(each): each for device in devices for each in device.allocators.values()}
        for allocator in unique.values():
            self._watch(allocator)

    def private(self) -> list[Entry]:
        """Return the blocks that the provider took for itself and still holds."""
        return [entry for entry in list(self._live.values()) if entry.origin]

    def _watch(self, allocator: Allocator) -> None:
        raw_allocate, raw_free = allocator.allocate, allocator.free

        def allocate(nbytes: int) -> Any:
            handle = raw_allocate(nbytes)
            key = id(allocator), handle_key(handle)
            self._freed.pop(key, None)
            self._live[key] = Entry(allocator, handle, nbytes, _foreign(_caller()))
            return handle

        def free(handle: Any) -> None:
            key, caller = (id(allocator), handle_key(handle)), _foreign(_caller())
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
        """Let go of freed handles, which may be all that keeps their memory."""
        self._freed.clear()


@contextlib.contextmanager
def shadow(thing: object, method: str, wrapper: Callable[..., Any]) -> Iterator[None]:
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
    while frame is not None and frame.f_code.co_name not in ("run_case", "_bootstrap_inner"):
        if line := _foreign(frame):
            return line
        frame = frame.f_back
    return ""


def _caller() -> FrameType:
    """Return the frame that called the function that asks."""
    # In a variable, this frame would hold itself in a cycle, and with it its callers' blocks.
    caller: FrameType = cast(Any, inspect.currentframe()).f_back.f_back
    return caller


def _foreign(frame: FrameType) -> str:
    if frame.f_globals.get("__name__", "").startswith(_OURS):
        return ""
    return f"{frame.f_code.co_qualname}() at {frame.f_code.co_filename}:{frame.f_lineno}"
