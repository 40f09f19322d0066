"""Telling whether a model's files still hold what was loaded, without slowing the load."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ortcore._loading.files.sources import File
from ortcore.errors import Fail, NoSuchFile

# A small file can be loaded and rewritten within one tick of the file system's clock.
_HASHED_AT_LOAD_NBYTES = 1 << 20


@dataclass(eq=False, repr=False)
class Fingerprint:
    """A file as it was when it was loaded. A large one is hashed only when someone asks."""

    path: str
    stamp: tuple[int, ...]
    known_digest: str | None = None

    @staticmethod
    def of(file: File) -> Fingerprint:
        digest = file.digest() if file.size <= _HASHED_AT_LOAD_NBYTES else None
        return Fingerprint(file.path, file.stamp, digest)

    def digest(self) -> str:
        if self.known_digest is None:
            try:
                file = File(self.path, repr(self.path))
            except NoSuchFile:
                raise _changed(self.path, "has been moved or deleted") from None
            try:
                if file.stamp != self.stamp:
                    raise _changed(self.path, "has changed")
                self.known_digest = file.digest()
            finally:
                file.close()
        return self.known_digest


Fingerprints = Mapping[str, Fingerprint]
"""By the location that the model gives; the model's own file is under ""."""


def check_unchanged(before: Fingerprints, now: Fingerprints) -> None:
    for location, earlier in before.items():
        later = now.get(location)
        if later is not None and later.stamp == earlier.stamp and later.known_digest is None:
            continue
        if later is None or later.digest() != earlier.digest():
            raise _changed(earlier.path, "has changed")


def _changed(path: str, how: str) -> Fail:
    return Fail(
        f"{path!r} {how} since the session was created, so the same model cannot be "
        "loaded from it again. Create a new session, or give the model as bytes."
    )
