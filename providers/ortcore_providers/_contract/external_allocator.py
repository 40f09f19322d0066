"""An allocator made of a caller's own alloc, free and empty-cache functions."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from ortcore_providers._contract.allocator import Allocator
from ortcore_providers._errors import Fail, InvalidArgument, OutOfMemory

Function: TypeAlias = Callable[..., Any] | int | str | None
"""A callable, or the address of a C function as a number or its text. None and 0 mean none."""


class ExternalAllocator(Allocator):
    """An allocator that calls `void* alloc(size_t)`, `void free(void*)` and `void empty_cache()`.

    Each is a callable or the address of a C function. Pass `host_addressable` if the host can read
    and write the blocks.

    A handle is the address that `alloc` returned; null means that it is out of memory. If it ever
    returns one that is less aligned than `alignment`, blocks are padded from then on.
    """

    def __init__(
        self,
        alloc: Function,
        free: Function,
        empty_cache: Function = None,
        *,
        alignment: int = 64,
        host_addressable: bool = False,
    ) -> None:
        allocate = _callable("alloc", alloc, ctypes.c_void_p, ctypes.c_size_t)
        release = _callable("free", free, None, ctypes.c_void_p)
        self._empty_cache = _callable("empty_cache", empty_cache, None)
        if allocate is None or release is None:
            raise InvalidArgument(
                "An external allocator needs both an alloc and a free function, but "
                f"{'alloc' if allocate is None else 'free'} was not given."
            )
        self._alloc, self._free = allocate, release
        self.alignment = alignment
        self._host_addressable = host_addressable
        self._padding = 0

    def allocate(self, nbytes: int) -> int:
        padding = self._padding
        given = self._alloc(nbytes + padding)
        if given is None or given == 0:
            raise OutOfMemory("the external alloc function returned a null pointer")
        if not hasattr(given, "__index__") or not 0 < given < 1 << 64:
            raise Fail(f"The external alloc function returned {given!r:.60}, not an address.")
        address = operator.index(given)
        if padding or address % self.alignment == 0:
            return address
        self._free(address)
        self._padding = self.alignment
        return self.allocate(nbytes)

    def free(self, handle: int) -> None:
        self._free(handle)

    def address(self, handle: int) -> int:
        return handle + -handle % self.alignment

    def host_address(self, handle: int) -> int | None:
        return self.address(handle) if self._host_addressable else None

    def empty_cache(self) -> None:
        if self._empty_cache is not None:
            self._empty_cache()


def _callable(role: str, given: Function, *signature: Any) -> Callable[..., Any] | None:
    prototype = ctypes.CFUNCTYPE(*signature)
    if hasattr(given, "restype"):  # A ctypes function. Their base class is private.
        # Unless it is told otherwise, ctypes cuts pointers to 32 bits. The cast holds `given`.
        return ctypes.cast(given, prototype) if given else None  # type: ignore[arg-type]
    if given is None or callable(given):
        return given
    try:
        address = int(given, 0) if isinstance(given, str) else operator.index(given)
    except (TypeError, ValueError):
        address = -1
    if address == 0:
        return None
    # No code is ever mapped in the first page, so a small number must be a mistake.
    if not 4096 <= address < 1 << 64:
        raise InvalidArgument(
            f"The external {role} function is {given!r:.60}, where a callable or the address of a "
            "C function is expected."
        )
    return prototype(address)
