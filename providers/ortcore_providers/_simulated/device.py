"""A simulated device: its three memories, its copies and its streams."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable

from ortcore_providers import (
    Backend,
    Buffer,
    Device,
    DeviceIdentity,
    DeviceType,
    InvalidArgument,
    MemoryKind,
    Stream,
    import_atomically,
)
from ortcore_providers._simulated.memory import AddressSpace, SimulatedAllocator
from ortcore_providers._simulated.options import SimulatedOptions
from ortcore_providers._simulated.stream import SimulatedStream, submit

VENDOR_ID = 0x53494D  # "SIM". PCI vendors have 16 bits, so this matches no real one.

# Like hardware, these belong to the process: an address means the same to every session manager.
_SPACES = tuple(AddressSpace(f"simulated device {device_id}") for device_id in (0, 1))


class SimulatedDevice(Device):
    label = "simulated"
    emulated = True
    survives_fork = False

    def __init__(self, device_id: int, peer_access: bool) -> None:
        self.identity = DeviceIdentity(DeviceType.GPU, VENDOR_ID, device_id)
        self.name = f"Simulated accelerator {device_id}"
        self._space = _SPACES[device_id]
        self._peer = _SPACES[1 - device_id] if peer_access else None
        self.allocators = {kind: SimulatedAllocator(self._space, kind) for kind in MemoryKind}
        self._streams: list[weakref.ref[SimulatedStream]] = []

    def open(self, options: SimulatedOptions) -> Backend:
        import_atomically("ortcore_providers._simulated.backend")
        from ortcore_providers._simulated.backend import SimulatedBackend

        return SimulatedBackend(self._space, options)

    def upload(self, source: Buffer, target: Buffer, stream: Stream | None) -> None:
        _copy(_on_host(source, "An upload"), _on(self._space, target, "An upload", True), stream)

    def download(self, source: Buffer, target: Buffer, stream: Stream | None) -> None:
        _copy(_on(self._space, source, "A download"), _on_host(target, "A download"), stream)

    def copy(self, source: Buffer, target: Buffer, stream: Stream | None) -> None:
        space = self._space
        if self._peer is not None and self._peer.find(source.address, source.nbytes):
            space = self._peer
        _copy(_on(space, source, "A copy"), _on(self._space, target, "A copy", True), stream)

    def is_peer(self, other: Device) -> bool:
        return isinstance(other, SimulatedDevice) and other._space is self._peer

    def create_stream(self) -> Stream:
        stream = SimulatedStream()
        self._streams.append(weakref.ref(stream, self._streams.remove))
        return stream

    def synchronize(self) -> None:
        """Errors stay with their streams, for the runs that caused them to raise."""
        for reference in self._streams.copy():
            if (stream := reference()) is not None:
                stream.wait()


def _on(
    space: AddressSpace, buffer: Buffer, what: str, write: bool = False
) -> Callable[[], Buffer]:
    space.require(buffer.address, buffer.nbytes, what)
    return functools.partial(space.view, buffer.address, buffer.nbytes, what, write=write)


def _on_host(buffer: Buffer, what: str) -> Callable[[], Buffer]:
    if not buffer.host_address:
        raise InvalidArgument(f"{what} was given a buffer that the host cannot address.")
    return functools.partial(
        Buffer.borrow, buffer.nbytes, host_address=buffer.host_address, read_only=buffer.read_only
    )


def _copy(
    source: Callable[[], Buffer], target: Callable[[], Buffer], stream: Stream | None
) -> None:
    submit(stream, lambda: target().copy_from(source()))
