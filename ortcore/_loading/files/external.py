"""Finds the files that hold a model's external data, and no others."""

from __future__ import annotations

import collections
import copy
import os
from collections.abc import Mapping

from ortcore._loading import limits
from ortcore._loading.files.diagnosis import placeholder
from ortcore._loading.files.hub_cache import is_cached_file, is_within
from ortcore._loading.files.sources import File, Memory, Source
from ortcore._loading.model import LoadOptions
from ortcore.errors import InvalidArgument, InvalidGraph, InvalidProtobuf, NoSuchFile

# Some exporters write a file per tensor, and a process may often open only 1,024.
_MAX_HELD_FILES = 128
_LONGEST_PATH = 4096


class ExternalData:
    """Data may lie in the model's folder, or in the one that the model's own symlink points to.

    In a hub's cache it may be any file of the repository. The model's link there points among
    other repositories' files, so that folder is not searched.
    """

    def __init__(self, model_path: str | None, options: LoadOptions) -> None:
        self._in_memory = {
            os.path.normpath(name): Memory(bytes(data), f"External data file {name!r}")
            for name, data in options.external_files.items()
        }
        self._sources: dict[str, Source] = {}
        self._used = collections.Counter[object]()
        named = options.external_data_folder
        beside = []
        if model_path is not None:
            beside = [os.path.dirname(model_path)]
            if not is_cached_file(model_path):
                beside.append(os.path.dirname(os.path.realpath(model_path)))
        self._searched = [os.path.realpath(folder) for folder in ([named] if named else beside)]
        self._allowed = self._searched + beside[1:]

    def locate(self, what: str, entries: Mapping[str, str], nbytes: int) -> tuple[Source, int]:
        """Return the source and offset of a tensor's `nbytes`, having checked that they exist."""
        location = entries.get("location", "")
        offset = _count(what, entries, "offset")
        # Some writers store a length of 0 to mean that it follows from the shape.
        if (length := _count(what, entries, "length")) not in (0, nbytes):
            raise InvalidGraph(
                f"{what} needs {nbytes} bytes for its declared shape, but its external data "
                f"has a length of {length}."
            )
        source = self.source(what, location)
        if offset + nbytes > source.size:
            raise InvalidProtobuf(
                f"{source.label} is too short: it has {source.size} bytes, but {what} needs "
                f"{nbytes} from offset {offset}. If it is truncated, download it again."
            )
        return source, offset

    def count_use(self, what: str, source: Source, nbytes: int) -> None:
        """Refuse a model that makes large weights by reading one file over and over."""
        # A file is counted once, whichever of its names is used.
        file = source.stamp[:2] if isinstance(source, File) else source
        self._used[file] += nbytes
        if self._used[file] > limits.MAX_EXTERNAL_USES * source.size:
            raise InvalidGraph(
                f"{source.label} has {source.size} bytes, but with {what} the tensors that overlap "
                f"in it add up to {self._used[file]}; the limit is {limits.MAX_EXTERNAL_USES} "
                "times its size."
            )

    @property
    def locations(self) -> list[str]:
        """The locations of the files that have been opened."""
        return list(self._sources)

    def source(self, what: str, location: str) -> Source:
        if location not in self._sources:
            self._sources[location] = self._open(what, location)
        return self._sources[location]

    def duplicate(self) -> ExternalData:
        twin = copy.copy(self)
        twin._sources = {location: each.duplicate() for location, each in self._sources.items()}
        twin._used = collections.Counter()
        return twin

    def close(self) -> None:
        for source in self._sources.values():
            source.close()

    def _open(self, what: str, location: str) -> Source:
        label = f"External data file {location!r}"
        source: Source | None = self._in_memory.get(os.path.normpath(location))
        if source is None:
            hold = len(self._sources) < _MAX_HELD_FILES
            source = File(self._resolve(what, location), label, hold=hold)
        if found := placeholder(source):
            source.close()
            raise InvalidProtobuf(f"{label} is {found}")
        return source

    def _allows(self, real: str) -> bool:
        return any(is_within(real, allowed) for allowed in self._allowed)

    def _resolve(self, what: str, location: str) -> str:
        malformed = not 0 < len(location) < _LONGEST_PATH or "\0" in location
        if malformed or os.path.isabs(location) or ".." in location.split(os.sep):
            raise InvalidGraph(
                f"{what} has its external data at {location!r}, but a location must be a relative "
                "path without '..': nothing outside the model's folder is read."
            )
        if not self._searched:
            raise InvalidArgument(
                f"{what} has its external data in {location!r}, but the model was given in memory, "
                "so it has no folder. Load it by its path, or name the folder in the config entry "
                "'session.model_external_initializers_file_folder_path'."
            )
        for folder in self._searched:
            link = os.path.join(folder, location)
            real = os.path.realpath(link)
            is_own_link = self._allows(os.path.realpath(os.path.dirname(link)))
            if not (self._allows(real) or (is_own_link and is_cached_file(link))):
                raise InvalidGraph(
                    f"{what} has its external data at {location!r}, a symlink that leads outside "
                    f"the model's folder {folder!r}. Put the file itself there."
                )
            if os.path.lexists(real):
                return real
        raise NoSuchFile(
            f"{what} has its external data in {location!r}, which is missing from "
            f"{self._searched[0]!r}. Download or copy that file there."
        )


def _count(what: str, entries: Mapping[str, str], key: str) -> int:
    text = entries.get(key) or "0"
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        raise InvalidGraph(f"{what} gives its external data the {key} {text!r}, not a byte count.")
    return int(text)
