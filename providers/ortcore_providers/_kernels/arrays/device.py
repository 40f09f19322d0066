"""A device that is made of an array library alone."""

from __future__ import annotations

import importlib.util
from typing import Any

from ortcore_providers._contract.allocator import ArenaConfig, HostAllocator, MemoryKind
from ortcore_providers._contract.roles import Backend, Device, DeviceIdentity, DeviceType
from ortcore_providers._contract.stream import Stream
from ortcore_providers._errors import Unavailable
from ortcore_providers._graph.graph import cached_property
from ortcore_providers._imports import call_importing, import_atomically
from ortcore_providers._kernels.arrays.backend import ArrayBackend
from ortcore_providers._kernels.arrays.blocks import Block, BlockAllocator
from ortcore_providers._kernels.arrays.library import ArrayLibrary
from ortcore_providers._kernels.arrays.table import ArrayTable
from ortcore_providers._native import Buffer

_INSTALL = {"array_api_compat": "'ortcore[arrays]'"}


class ArrayDevice(Device):
    """One device of a library that follows the Python array API standard.

    Default and read-only memory hold the library's arrays, so weights and bound values stay on
    its device. Host-accessible memory is host pages.
    """

    def __init__(
        self,
        module: str,
        *tables: ArrayTable,
        device: Any = None,
        identity: DeviceIdentity = DeviceIdentity(DeviceType.GPU),  # noqa: B008 (It is frozen.)
        emulated: bool = True,
    ) -> None:
        """Raise `Unavailable` if the library is not installed. It is imported on first use.

        Args:
            module: The library's name, such as "jax.numpy".
            tables: Operators that come before the kit's.
            device: The library's object for the device. By default it is its default one.
            identity: Which device this is. Its type must not be CPU, which means host memory.
            emulated: Whether it is used only when named. Pass False for real hardware.
        """
        if identity.type is DeviceType.CPU:
            raise ValueError("an ArrayDevice has memory of its own, so its type cannot be CPU")
        for package in (module.partition(".")[0], "array_api_compat"):
            if call_importing(lambda: importlib.util.find_spec(package)) is None:  # noqa: B023
                remedy = f": run pip install {_INSTALL[package]}" if package in _INSTALL else ""
                raise Unavailable(f"{package} is not installed{remedy}")
        self._module, self._tables, self._device = module, tables, device
        self.name = module if device is None else f"{module} on {device}"
        self.label = module.partition(".")[0]
        self.identity, self.emulated = identity, emulated
        self.allocators = {
            MemoryKind.DEFAULT: BlockAllocator(),
            MemoryKind.HOST_ACCESSIBLE: HostAllocator(),
            MemoryKind.READ_ONLY: BlockAllocator(),
        }

    @cached_property
    def library(self) -> ArrayLibrary:
        """The library and its device."""
        self.survives_fork = False  # Most libraries start threads or a driver.
        return ArrayLibrary(import_atomically(self._module), self._device)

    def open(self, options: Any) -> Backend:
        backend = ArrayBackend(self.library, *self._tables)
        # The library has a pool, and an idle block of ours would keep an array from it.
        backend.arena = ArenaConfig(pooled=False)
        return backend

    def upload(self, source: Buffer, target: Buffer, stream: Stream | None) -> None:
        self.copy(source, target, stream)

    def download(self, source: Buffer, target: Buffer, stream: Stream | None) -> None:
        self.copy(source, target, stream)

    def copy(self, source: Buffer, target: Buffer, stream: Stream | None) -> None:
        origin, destination = source.handle, target.handle
        if isinstance(origin, Block) and isinstance(destination, Block):
            destination.copy(target.offset, origin, source.offset, source.nbytes)
        elif isinstance(origin, Block):
            target.numpy()[:] = origin.read(source.offset, source.nbytes)
        elif isinstance(destination, Block):
            destination.write(target.offset, source.numpy())
        else:
            target.copy_from(source)
