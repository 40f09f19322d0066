"""Lists of values, and copies between them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from ortcore._api.arguments import any_integer, flag, instance_of, integer
from ortcore._api.devices.ep_device import OrtSyncStream
from ortcore._api.values.dlpack import is_dlpack_object
from ortcore._api.values.value import OrtValue
from ortcore._api.values.writing import assign_all, check_assignable
from ortcore._memory.pending_work import PendingWork
from ortcore.errors import InvalidArgument, InvalidType
from ortcore_providers._for_core import publish


class OrtValueVector(list[OrtValue]):
    """A list of values, with the methods of onnxruntime's class of this name."""

    def push_back(self, value: Any, is_bool_tensor: bool = False) -> None:
        """Append an OrtValue, or anything that `OrtValue.from_dlpack` takes."""
        as_bool = flag(is_bool_tensor, "is_bool_tensor")
        if not is_dlpack_object(value):
            raise InvalidType(f"value is {value!r:.80}, not an OrtValue or a DLPack tensor.")
        self.append(value if isinstance(value, OrtValue) else OrtValue.from_dlpack(value, as_bool))

    def reserve(self, size: int) -> None:
        """Do nothing, since a Python list manages its own capacity."""
        integer(size, "size")

    def shrink_to_fit(self) -> None:
        """Do nothing, since a Python list manages its own capacity."""

    def element_type_at(self, idx: int) -> int:
        """Return the ONNX number of one value's element type."""
        return self._at(idx).element_type()

    def dlpack_at(self, idx: int) -> object:
        """Return a DLPack capsule for one value."""
        return self._at(idx).__dlpack__()

    def to_dlpacks(self, to_tensor: Callable[[Any], Any] | None = None) -> list[Any]:
        """Return a capsule for each value, or what `to_tensor` makes of it."""
        if to_tensor is not None and not callable(to_tensor):
            raise InvalidType(f"to_tensor is {to_tensor!r:.80}, but must be a function or None.")
        capsules = [self.dlpack_at(index) for index in range(len(self))]
        return capsules if to_tensor is None else [to_tensor(capsule) for capsule in capsules]

    def _at(self, idx: int) -> OrtValue:
        if not -len(self) <= any_integer(idx, "idx") < len(self):
            raise InvalidArgument(f"idx is {idx}, but the vector has {len(self)} values.")
        return instance_of(OrtValue, self[idx], f"Item {idx} of the vector")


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
    resources = None
    if stream is not None:
        device = instance_of(OrtSyncStream, stream, "stream")._device
        resources = {device: (device.default.arena, stream._stream)}
    if not dst:
        return
    with (
        stream._exclusive if stream else contextlib.nullcontext(),
        PendingWork(dst[0]._host, resources) as work,
    ):
        if stream is not None:
            work.queue(stream._device).mark_busy()  # Others may have queued work on it.
        assign_all(src, dst, work, "copy_tensors")


publish("ortcore", [OrtValueVector, copy_tensors])
