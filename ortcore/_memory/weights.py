"""Places weights in read-only memory, once for each device however many sessions use them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self, TypeAlias

import numpy as np
from blake3 import blake3

from ortcore._lifetimes import WeakValues
from ortcore._loading.files.sources import Block
from ortcore._memory.copies import copy_buffer
from ortcore._memory.device import DeviceState, Weight, WeightKey, host_can_use
from ortcore._memory.pending_work import PendingWork
from ortcore_providers import (
    Arena,
    ArenaConfig,
    Array,
    Buffer,
    Constant,
    DiskCache,
    HostAllocator,
    MemoryKind,
    Tensor,
)
from ortcore_providers._for_core import Lock, Pages

Pack: TypeAlias = Callable[[Sequence[Array], Array], None]
Packing: TypeAlias = tuple[str, int, Pack]
"""The name of a packed layout, its size in bytes, and the function that writes it."""

# A shared weight keeps its whole block alive, so blocks stop growing at a modest size.
_SLAB = ArenaConfig(first_block_nbytes=64 << 10, max_growth_nbytes=32 << 20)

# Smaller weights are not worth a file and a mapping each.
SMALLEST_SHARED_NBYTES = 16 << 10

# One load places weights at a time, so that two concurrent loads of a model still share them.
PLACING_WEIGHTS = Lock()


@dataclass(eq=False, repr=False)
class WeightSharing:
    """What a load needs to find the weights that other processes have cached."""

    files: DiskCache | None = None
    """Keeps packed weights between processes."""
    digests: dict[Constant, bytes] = field(default_factory=dict)
    """The digests known so far, which save reading the constants. Loading adds to them."""
    release: Callable[[str], str | None] = lambda provider: None
    """Gives the version of a provider's package. Another version may pack in another way."""
    read: Callable[[Constant], Tensor] = Constant.read
    """Reads a constant in order to place it. The cache counts a provider's own reads separately."""


class WeightPlacer:
    """Places one load's new weights, in one slab for each device.

    Enter it with `PLACING_WEIGHTS` held. Leaving the `with` block seals the weights, and only then
    offers them to other loads.
    """

    def __init__(self, host: DeviceState, sharing: WeightSharing | None = None) -> None:
        self._host = host
        self._sharing = sharing or WeightSharing()
        self._arenas: dict[DeviceState, Arena] = {}
        self._new: WeakValues[tuple[DeviceState, WeightKey], Weight] = WeakValues()

    def place(
        self, device: DeviceState, sources: Sequence[Constant], packing: Packing | None = None
    ) -> Weight:
        """Return `sources` packed into one weight. With no `packing`, there is only one source."""
        layout, nbytes, pack = packing or (None, sources[0].nbytes, None)
        digests, fetch = self._sharing.digests, self._sharing.read
        read = {source: fetch(source) for source in sources if source not in digests}
        digests.update({source: digest_of(tensor) for source, tensor in read.items()})
        key = weight_key(layout, nbytes, [digests[source] for source in sources])

        def content(target: Buffer | None = None) -> Buffer:
            """Return the bytes on the host, packed straight into `target` if that is there."""
            tensors = [read.get(source) or fetch(source) for source in sources]
            if pack is None:
                return tensors[0].buffer
            if target is None or not host_can_use(target):
                target = Tensor.from_numpy(np.empty(nbytes, np.uint8)).buffer
            pack(_frozen_arrays(tensors), target.numpy())
            return target

        # A small result of a large source is kept too, or the model would be parsed to make it.
        largest = max([nbytes, *(source.nbytes for source in sources)])
        files = self._sharing.files if nbytes and largest >= SMALLEST_SHARED_NBYTES else None
        # Providers share the cache, and a layout's name is specific to the provider that chose it.
        provider = device.provider.name
        file_key = key if pack is None else (provider, self._sharing.release(provider), *key)
        if weight := device.weights.get(key) or self._new.get((device, key)):
            if files is not None and not files.holds(file_key):
                files.write(file_key, content())
            return weight
        if files is not None:
            weight = self._through_file(device, files, file_key, nbytes, content)
        elif pack is None:
            weight = self._as_read(device, content())
        else:
            weight = self._in_slab(device, nbytes, content)
        self._new[device, key] = weight
        return weight

    def _in_slab(
        self, device: DeviceState, nbytes: int, content: Callable[[Buffer], Buffer]
    ) -> Weight:
        buffer = self._arena(device).allocate(nbytes, lasting=True)
        if (source := content(buffer)) is not buffer:
            with PendingWork(self._host) as work:
                copy_buffer(source, buffer, work)
        return Weight(buffer.slice(0, nbytes, read_only=True))

    def _as_read(self, device: DeviceState, content: Buffer) -> Weight:
        """Place an unpacked weight. A large one stays in the pages it was read into, if it can."""
        weight = None
        if (block := Block.of(content)) and MemoryKind.READ_ONLY in device.memories:
            weight = _adopt(device, block.pages, block.nbytes)
        return weight or self._in_slab(device, content.nbytes, lambda _: content)

    def _through_file(
        self,
        device: DeviceState,
        files: DiskCache,
        key: WeightKey,
        nbytes: int,
        content: Callable[[], Buffer],
    ) -> Weight:
        if (mapped := files.read(key, nbytes)) is None:
            made = content()
            files.write(key, made)
            if (mapped := files.read(key, nbytes)) is None:
                return self._in_slab(device, nbytes, lambda _: made)
        weight = _adopt(device, mapped.handle, nbytes)  # The handle is the mapping's `Pages`.
        return weight or self._in_slab(device, nbytes, lambda _: mapped)

    def _arena(self, device: DeviceState) -> Arena:
        if (memory := device.memories.get(MemoryKind.READ_ONLY)) is None:
            return device.default.arena
        if device not in self._arenas:
            self._arenas[device] = memory.create_arena(_SLAB)
        return self._arenas[device]

    def _seal(self) -> None:
        enforced = {}
        for device, arena in self._arenas.items():
            with device.calling("sealing weights"):
                enforced[device] = arena.seal()
        for (device, key), weight in self._new.items():
            weight.sealed = weight.sealed or enforced.get(device, False)
            device.weights[key] = weight
        for device in {device for (device, _), _ in self._new.items()}:
            if device.staging is not None:
                device.staging.shrink()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                self._seal()
        finally:
            self._arenas.clear()


def _adopt(device: DeviceState, pages: Pages, nbytes: int) -> Weight | None:
    """Make a weight of pages that are already filled, if `device` uses ordinary host memory."""
    memory = device.memories.get(MemoryKind.READ_ONLY, device.default)
    if not memory.is_plain_pages:
        return None
    pages.protect(read=True, write=False)
    arena = memory.create_arena(ArenaConfig(pooled=False, allocator=_FilledPages(pages)))
    return Weight(arena.allocate(nbytes).slice(0, nbytes, read_only=True), sealed=True)


class _FilledPages(HostAllocator):
    """Hands pages to an arena, so that they count in its memory's statistics."""

    def __init__(self, pages: Pages) -> None:
        self._pages = [pages]

    def allocate(self, nbytes: int) -> Pages:
        return self._pages.pop()

    def free(self, handle: Pages) -> None:
        """Do nothing. The pages are freed with their last reference, which a constant may hold."""


def weight_key(layout: str | None, nbytes: int, digests: Sequence[bytes]) -> WeightKey:
    return layout, nbytes, *digests


def digest_of(tensor: Tensor) -> bytes:
    """Return a cryptographic hash, so that a crafted model cannot pass for another's weights."""
    if not tensor.element_type.bits:
        content = blake3(ascii(tensor.numpy().tolist()).encode()).digest()
    elif (block := Block.of(tensor.buffer)) and block.digest:
        content = block.digest
    else:
        content = blake3(tensor.buffer.numpy().data).digest()
    return blake3(f"{tensor.element_type:d}{tensor.shape}".encode() + content).digest()


def _frozen_arrays(tensors: Sequence[Tensor]) -> list[Array]:
    arrays = [tensor.numpy() for tensor in tensors]
    for array in arrays:
        array.flags.writeable = False
    return arrays
