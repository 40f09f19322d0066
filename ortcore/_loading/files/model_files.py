"""A model's open files, kept open so that the bytes that are hashed are those that are loaded."""

from __future__ import annotations

import copy
import os
import sys

from ortcore._loading.files.external import ExternalData
from ortcore._loading.files.fingerprints import Fingerprint, Fingerprints
from ortcore._loading.files.sources import File, Memory, Source
from ortcore._loading.model import LoadOptions, ModelSource
from ortcore.errors import InvalidArgument, InvalidType, NoSuchFile
from ortcore_providers import uninterruptible

_COPIED_NBYTES = 1 << 20  # A model this small is kept in memory, which saves a file descriptor.


class ModelFiles:
    def __init__(self, given: ModelSource, options: LoadOptions) -> None:
        path = os.fsdecode(given) if isinstance(given, str | os.PathLike) else None
        self.options = options
        self.source = _in_memory(given) if path is None else _open(path)
        self.external = ExternalData(path, options)

    def digest(self, location: str | None = None) -> str:
        """Hash the model's own bytes, or the external data file at `location`."""
        source = self.source if location is None else self.external.source("A tensor", location)
        return source.digest()

    def fingerprints(self) -> Fingerprints:
        """Identify each file on disk that has been opened so far."""
        sources = {each: self.external.source("A tensor", each) for each in self.external.locations}
        return {
            location: Fingerprint.of(source)
            for location, source in {"": self.source, **sources}.items()
            if isinstance(source, File)
        }

    def duplicate(self, options: LoadOptions) -> ModelFiles:
        """Return the files that are open, for another load. They may be deleted in between."""
        twin, source = copy.copy(self), self.source
        twin.options, twin.external = options, self.external.duplicate()
        is_small = source.size <= _COPIED_NBYTES
        twin.source = (
            Memory(source.read(0, source.size), source.label) if is_small else source.duplicate()
        )
        return twin

    @uninterruptible
    def close(self) -> None:
        self.source.close()
        self.external.close()


def _open(path: str) -> Source:
    try:
        real = os.path.realpath(path)
    except ValueError:
        raise NoSuchFile(
            f"{path[:80]!r} is not a valid path. Give a model's data as bytes."
        ) from None
    return File(real, f"Model file {path!r}")


def _in_memory(given: object) -> Source:
    """Take a copy of whatever the caller could change later."""
    if (onnx := sys.modules.get("onnx")) and isinstance(given, onnx.ModelProto):
        from google.protobuf.message import EncodeError

        try:
            return Memory(given.SerializeToString(), "The ModelProto")
        except (EncodeError, ValueError) as error:
            raise InvalidArgument(
                f"The ModelProto cannot be serialised ({error}). If it is past 2 GB, save it with "
                "external data and load it by its path."
            ) from None
    if isinstance(given, bytes):
        return Memory(given, "The model given as bytes")
    try:
        return _in_memory(memoryview(given).tobytes())  # type: ignore[arg-type]
    except TypeError:
        raise InvalidType(
            f"A model must be a path, bytes or an onnx.ModelProto, not {type(given).__name__}."
        ) from None
