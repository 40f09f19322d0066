"""A simulated device's address space.

A device address points at protected pages. The bytes are kept elsewhere and reached only through
`AddressSpace.view`, so host code that follows a device pointer crashes, as it would with a GPU.
"""

from __future__ import annotations

import mmap
from dataclasses import dataclass
from typing import Any

from ortcore_providers import Allocator, Buffer, Fail, HostAllocator, InvalidArgument, MemoryKind

_PAGES = HostAllocator()


@dataclass(eq=False, slots=True)
class Block:
    """An allocation. Its pages are unmapped when it is collected, so never while a kernel runs."""

    address: int
    nbytes: int
    storage: Any
    guard_pages: Any
    sealed: bool = False


class AddressSpace:
    def __init__(self, name: str) -> None:
        self.name = name
        # It has no lock, since the garbage collector may free a block in the middle of a search.
        self.blocks: dict[int, Block] = {}

    def find(self, address: int, nbytes: int) -> Block | None:
        # Where there are thousands of blocks, most are a single page.
        first = self.blocks.get(address - address % mmap.PAGESIZE)
        for block in [first] if first else self.blocks.copy().values():
            if block.address <= address and address + nbytes <= block.address + block.nbytes:
                return block
        return None

    def require(self, address: int, nbytes: int, what: object) -> Block:
        if (block := self.find(address, nbytes)) is None:
            raise InvalidArgument(
                f"{what} was given {nbytes} bytes at {address:#x}, which are not memory of "
                f"{self.name}. They may be the host's or another device's, or have been freed."
            )
        return block

    def view(self, address: int, nbytes: int, what: object, *, write: bool = False) -> Buffer:
        """Return a range as the device sees it."""
        if not nbytes:
            return Buffer.borrow(0)
        block = self.require(address, nbytes, what)
        if write and block.sealed:
            raise Fail(f"{what} wrote to {address:#x}, which is sealed read-only memory.")
        start = block.storage.address + address - block.address
        return Buffer.borrow(
            nbytes, address=start, host_address=start, owner=block, read_only=not write
        )


class SimulatedAllocator(Allocator):
    alignment = 256  # As on a GPU.

    def __init__(self, space: AddressSpace, kind: MemoryKind) -> None:
        self._space = space
        self._shared = kind is MemoryKind.HOST_ACCESSIBLE

    def allocate(self, nbytes: int) -> Block:
        guard_pages = None
        if not self._shared:
            guard_pages = _PAGES.allocate(nbytes)
            guard_pages.protect(read=False, write=False)
        storage = _PAGES.allocate(nbytes)
        block = Block((guard_pages or storage).address, nbytes, storage, guard_pages)
        self._space.blocks[block.address] = block
        return block

    def free(self, handle: Block) -> None:
        if self._space.blocks.get(handle.address) is not handle:
            raise Fail(f"The block at {handle.address:#x} of {self._space.name} was freed twice.")
        del self._space.blocks[handle.address]

    def address(self, handle: Block) -> int:
        return handle.address

    def host_address(self, handle: Block) -> int | None:
        return handle.address if self._shared else None

    def seal(self, handle: Block) -> bool:
        handle.sealed = True
        return _PAGES.seal(handle.storage)
