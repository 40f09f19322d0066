"""The cache's files. Each is named by the hash of its key, and never changes once it has a name.

    content | b"ortcore" | format version (1 byte) | BLAKE3 of the name and the content (32 bytes)

The content comes first so that a mapping of it is aligned to a page.
"""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile
import time
from collections.abc import Callable

from blake3 import blake3

from ortcore.errors import Fail
from ortcore_providers import Buffer
from ortcore_providers._native import Pages

FORMAT_VERSION = 1

_MARK = b"ortcore" + bytes([FORMAT_VERSION])
_TRAILER_NBYTES = len(_MARK) + blake3.digest_size
_PARTIAL = ".partial"
_ABANDONED_S = 3600  # No writer takes this long over one file.


class Folder:
    """Never raises for the state of the disk: what cannot be read or written is done without."""

    def __init__(self, path: str, warn: Callable[[str], None]) -> None:
        self._path = os.path.join(path, f"v{FORMAT_VERSION}")
        self._warn = warn
        self._writable: bool | None = None

    def holds(self, key: object) -> bool:
        return os.path.exists(self._file(key))

    def read(self, key: object, nbytes: int | None = None) -> Buffer | None:
        """Map an entry's content, if it is there and sound. A damaged one is removed."""
        path = self._file(key)
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            return None
        try:
            status = os.fstat(descriptor)
            size = status.st_size - _TRAILER_NBYTES
            if stat.S_ISREG(status.st_mode) and size > 0 and nbytes in (None, size):
                pages = Pages(size, descriptor)
                content = Buffer.borrow(
                    size, host_address=pages.address, handle=pages, read_only=True
                )
                if os.pread(descriptor, _TRAILER_NBYTES, size) == _trailer(path, content):
                    return content
            self.remove(key)
        except (OSError, Fail) as error:
            self._give_up(error)
        finally:
            os.close(descriptor)
        return None

    def write(self, key: object, content: Buffer) -> None:
        """Add an entry whole or not at all. Of two writers the first wins, so all map one file."""
        if self._writable is False:
            return
        path = self._file(key)
        try:
            self._prepare()
            with tempfile.NamedTemporaryFile(dir=self._path, suffix=_PARTIAL) as partial:
                partial.write(content.numpy().data)
                partial.write(_trailer(path, content))
                partial.flush()
                _publish(partial.name, path)
        except OSError as error:
            self._give_up(error)

    def remove(self, key: object) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._file(key))

    def _file(self, key: object) -> str:
        return os.path.join(self._path, blake3(ascii(key).encode()).hexdigest(20))

    def _prepare(self) -> None:
        """Make the folder, and clear away what killed writers have left."""
        if self._writable:
            return
        os.makedirs(self._path, exist_ok=True)
        self._writable = True
        for entry in list(os.scandir(self._path)):
            if entry.name.endswith(_PARTIAL):
                with contextlib.suppress(OSError):
                    if time.time() - entry.stat().st_mtime > _ABANDONED_S:
                        os.unlink(entry)

    def _give_up(self, error: Exception) -> None:
        if self._writable is not False:
            self._writable = False
            self._warn(
                f"The cache in {self._path!r} cannot be used ({error}), so this session keeps its "
                "own copy of whatever is not there."
            )


def _trailer(path: str, content: Buffer) -> bytes:
    hasher = blake3(os.path.basename(path).encode())
    hasher.update(content.numpy().data)
    return _MARK + hasher.digest()


def _publish(partial: str, path: str) -> None:
    # Whoever may enter the folder may read it, and nobody should write to a mapped file.
    os.chmod(partial, 0o444 & os.stat(os.path.dirname(path)).st_mode)
    try:
        os.link(partial, path)
    except FileExistsError:
        pass
    except OSError:  # Some file systems have no links.
        os.replace(partial, path)
        open(partial, "wb").close()  # For its owner to delete.
