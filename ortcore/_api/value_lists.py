"""Working on several values at once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from ortcore._api.arguments import instance_of
from ortcore._api.devices import OrtSyncStream
from ortcore._api.value import OrtValue
from ortcore._api.writing import assign, assigning, check_assignable
from ortcore._memory.work import Work
from ortcore.errors import InvalidArgument, InvalidType


class OrtValueVector(list[OrtValue]):
    """A list of values, with the methods of onnxruntime's class of this name."""

    def push_back(self, value: Any, is_bool_tensor: bool = False) -> None:
        """Append an OrtValue, or anything that `OrtValue.from_dlpack` takes."""
        is_value = isinstance(value, OrtValue)
        self.append(value if is_value else OrtValue.from_dlpack(value, is_bool_tensor))

    def reserve(self, size: int) -> None:
        """A list needs no room made for it."""

    def shrink_to_fit(self) -> None:
        """A list gives room back by itself."""

    def element_type_at(self, idx: int) -> int:
        return self[idx].element_type()

    def dlpack_at(self, idx: int) -> object:
        return self[idx].__dlpack__()

    def to_dlpacks(self, to_tensor: Callable[[Any], Any] | None = None) -> list[Any]:
        """Return a capsule for each value, or what `to_tensor` makes of it."""
        capsules = [value.__dlpack__() for value in self]
        return capsules if to_tensor is None else [to_tensor(capsule) for capsule in capsules]


def copy_tensors(
    src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: OrtSyncStream | None = None
) -> None:
    """Copy each tensor of `src` into its partner in `dst`, pair after pair, between any memories.

    Nothing is copied unless every pair agrees in type and size. With a stream, the copies follow
    the work already queued on it. Either way they are complete on return.
    """
    for name, values in (("src", src), ("dst", dst)):
        if not isinstance(values, Sequence):
            raise InvalidType(f"{name} is of type {type(values).__name__}, not a list of OrtValue.")
        for index, value in enumerate(values):
            instance_of(OrtValue, value, f"{name}[{index}]")
    if len(src) != len(dst):
        raise InvalidArgument(f"copy_tensors was given {len(src)} sources and {len(dst)} targets.")
    for index, (source, target) in enumerate(zip(src, dst, strict=True)):
        check_assignable(source, target, f"copy_tensors, at position {index},")
    lanes = None
    if stream is not None:
        device = instance_of(OrtSyncStream, stream, "stream")._device
        lanes = {device: (device.default.arena, stream._stream)}
    if not dst:
        return
    work = Work(dst[0]._host, lanes)
    with stream._turn if stream else contextlib.nullcontext(), assigning(src, dst, work):
        if stream is not None:
            work.queue(stream._device).mark_busy()  # Others may have queued work on it.
        for source, target in zip(src, dst, strict=True):
            assign(source._tensor("copy_tensors"), target, work)
