"""The settings of one run, and the context that its programs are given."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, TypeAlias

from ortcore._memory.copies import clone, to_host
from ortcore._memory.device import DeviceState, Memory
from ortcore._memory.pending_work import DeviceQueue, PendingWork
from ortcore.errors import Cancelled
from ortcore_providers import Array, Cancellation, ElementType, Profiler, Tensor

NOT_FED: Final[Any] = object()
"""Stands for an overridable initializer that the run leaves at its default."""

Destination: TypeAlias = Tensor | Memory | None
"""Where an output is wanted: in a given tensor, new in a given memory, or new on the host."""


@dataclass(eq=False, repr=False)
class RunSettings:
    """What a run is given beside its data."""

    cancellation: Cancellation | None = None
    config: Mapping[str, str] = field(default_factory=dict)
    profiler: Profiler | None = None
    range_checked: Collection[DeviceState] = ()
    """The devices that must not be given a number beyond float16's range."""

    def check_cancelled(self) -> None:
        if self.cancellation is not None and self.cancellation.requested:
            raise Cancelled("The run was stopped because RunOptions.terminate is set.")


class Context:
    """The core's implementation of `RunContext`."""

    __slots__ = (
        "_destinations",
        "_queue",
        "_work",
        "arena",
        "bound_outputs",
        "cancellation",
        "check_cancelled",
        "config",
        "profiler",
        "stream",
    )

    def __init__(
        self,
        work: PendingWork,
        queue: DeviceQueue,
        settings: RunSettings,
        destinations: Sequence[Destination],
    ) -> None:
        """`destinations` is empty, or has for each output a place that the device can write."""
        self._work = work
        self._queue = queue
        self._destinations = [*destinations]
        self.stream = queue.stream
        self.arena = queue.arena
        self.config = settings.config
        self.profiler = settings.profiler
        self.cancellation = settings.cancellation
        self.check_cancelled = settings.check_cancelled
        self.bound_outputs = [
            place if isinstance(place, Tensor) else None for place in destinations
        ]

    def rebind(self, index: int, place: Tensor) -> None:
        """Bind another tensor to an output, between runs."""
        self._destinations[index] = self.bound_outputs[index] = place

    def output(self, index: int, element_type: ElementType, shape: Sequence[int]) -> Tensor:
        place = self._destinations[index] if self._destinations else None
        if isinstance(place, Tensor):
            if place.element_type == element_type and place.shape == tuple(shape):
                return place
        elif place is not None and place is not self._queue.device.default:
            tensor = place.arena.empty(element_type, shape, True)
            if self._queue.device.can_use(tensor.buffer):
                self._queue.keep(tensor)
                return tensor
        return self._queue.empty(element_type, shape, True)

    def empty(self, element_type: ElementType, shape: Sequence[int]) -> Tensor:
        return self._queue.empty(element_type, shape)

    def upload(self, array: Array) -> Tensor:
        # The copy may be queued, and the caller is free to change its array meanwhile.
        source = Tensor.from_numpy(array if self.stream is None else array.copy())
        return clone(source, self._queue.device.default, self._work, lasting=False)

    def download(self, tensor: Tensor) -> Array:
        self._queue.mark_busy()
        array = to_host(tensor, self._work).numpy()
        self._queue.mark_busy()
        return array
