"""Placing weights in read-only memory, once for each device however many sessions have them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np
from blake3 import blake3

from ortcore._forking import Lock
from ortcore._memory.copies import copy_buffer
from ortcore._memory.device import DeviceState, host_can_use
from ortcore._memory.work import Work
from ortcore_providers import Arena, ArenaConfig, Array, Buffer, Constant, MemoryKind, Tensor

WeightKey: TypeAlias = tuple[object, ...]
Pack: TypeAlias = Callable[[Sequence[Array], Array], None]

# A shared weight pins the block that it lies in, so blocks stop growing at a modest size.
_SLAB = ArenaConfig(first_block_nbytes=64 << 10, max_growth_nbytes=32 << 20)

# Loads take turns: the second of two that hold the same weights then finds the first's.
_loading = Lock()


@dataclass(eq=False)
class Weight:
    """Bytes on a device. They are freed when the last session drops this and its buffer."""

    buffer: Buffer
    sealed: bool = False


class Slabs:
    """One load's new weights, a slab on each device.

    Leaving the `with` block seals them, and only then offers them to other loads.
    """

    def __init__(self, host: DeviceState) -> None:
        self._host = host
        self._arenas: dict[DeviceState, Arena] = {}
        self._new: weakref.WeakValueDictionary[tuple[DeviceState, WeightKey], Weight]
        self._new = weakref.WeakValueDictionary()
        self._digests: dict[Constant, bytes] = {}

    def plain(self, device: DeviceState, constant: Constant) -> Weight:
        return self._place(device, [constant], None, constant.nbytes, None)

    def packed(
        self, device: DeviceState, sources: Sequence[Constant], layout: str, nbytes: int, pack: Pack
    ) -> Weight:
        return self._place(device, sources, layout, nbytes, pack)

    def _place(
        self,
        device: DeviceState,
        sources: Sequence[Constant],
        layout: str | None,
        nbytes: int,
        pack: Pack | None,
    ) -> Weight:
        read = {source: source.read() for source in sources if source not in self._digests}
        self._digests.update({source: _digest(tensor) for source, tensor in read.items()})
        key = (layout, nbytes, *(self._digests[source] for source in sources))
        if weight := device.weights.get(key) or self._new.get((device, key)):
            return weight

        tensors = [read.get(source) or source.read() for source in sources]
        buffer = self._arena(device).allocate(nbytes, lasting=True)
        if pack is None:
            self._upload(tensors[0].buffer, buffer)
        elif host_can_use(buffer):
            pack(_frozen_arrays(tensors), buffer.numpy())
        else:
            packed = np.empty(nbytes, np.uint8)
            pack(_frozen_arrays(tensors), packed)
            self._upload(Tensor.from_numpy(packed).buffer, buffer)
        weight = self._new[device, key] = Weight(buffer.slice(0, nbytes, read_only=True))
        return weight

    def _arena(self, device: DeviceState) -> Arena:
        if (memory := device.memories.get(MemoryKind.READ_ONLY)) is None:
            return device.default.arena
        if device not in self._arenas:
            self._arenas[device] = memory.create_arena(_SLAB)
        return self._arenas[device]

    def _upload(self, source: Buffer, target: Buffer) -> None:
        with Work(self._host) as work:
            copy_buffer(source, target, work)

    def _seal(self) -> None:
        enforced = {}
        for device, arena in self._arenas.items():
            with device.calling("sealing weights"):
                enforced[device] = arena.seal()
        for (device, key), weight in self._new.items():
            weight.sealed = enforced.get(device, False)
            device.weights[key] = weight
        for device in {device for device, _ in self._new}:
            if device.staging is not None:
                device.staging.shrink()

    def __enter__(self) -> Self:
        _loading.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                self._seal()
        finally:
            self._arenas.clear()
            self._digests.clear()
            _loading.__exit__()


def _digest(tensor: Tensor) -> bytes:
    """A cryptographic hash, so that a crafted model cannot pass for another's weights."""
    hasher = blake3(f"{tensor.element_type}{tensor.shape}".encode())
    if tensor.element_type.bits:
        hasher.update(tensor.buffer.numpy().data)
    else:
        hasher.update(ascii(tensor.numpy().tolist()).encode())
    return hasher.digest()


def _frozen_arrays(tensors: Sequence[Tensor]) -> list[Array]:
    arrays = [tensor.numpy() for tensor in tensors]
    for array in arrays:
        array.flags.writeable = False
    return arrays
