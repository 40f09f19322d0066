"""The cache on disk. Each file is named by the hash of its key, and never changes once named.

    content | b"ortcore" | format version (1 byte) | BLAKE3 of the name and the content (32 bytes)

The content comes first so that a mapping of it is aligned to a page. A file's access time, which
is set explicitly whatever the mount options, says when it was last used. Processes need no lock:
a file appears whole, and one that is evicted stays intact for those that have mapped it.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
import time
import warnings
from collections.abc import Callable, Mapping

from blake3 import blake3

from ortcore_providers._errors import Fail, InvalidArgument
from ortcore_providers._native import Buffer, Pages

FORMAT_VERSION = 1

CACHE_DIR = "session.cache_dir"
MAX_BYTES = "session.cache_max_bytes"
_MAX_BYTES_VARIABLE = "ORTCORE_CACHE_MAX_BYTES"
_DEFAULT_MAX_NBYTES = 10 << 30

_MARK = b"ortcore" + bytes([FORMAT_VERSION])
_TRAILER_NBYTES = len(_MARK) + blake3.digest_size
_PARTIAL = ".partial"
_OUR_NAMES = r"[0-9a-f]{40}|tmp\w+\.partial"  # No other file is counted, changed or deleted.
_ABANDONED_S = 3600  # No writer takes this long over one file.
# The folder is measured again after this share of the limit has been written, to notice what other
# processes have added. Eviction frees as much beyond what is needed, so it does not run each time.
_SLACK = 1 / 16


class DiskCache:
    """Stores bytes on disk between processes. It is limited in size, and private to its owner.

    A key is built of strings, bytes, numbers, lists and tuples, and must name everything that the
    content depends on. The least recently used entries are evicted to make room, but never those
    that this object has used, so make one object for each session.

    A disk error is never raised. The cache calls `warn` once, and carries on without the entry.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        max_nbytes: int = _DEFAULT_MAX_NBYTES,
        warn: Callable[[str], None] = warnings.warn,
    ) -> None:
        if not isinstance(max_nbytes, int) or max_nbytes <= 0:
            raise InvalidArgument(f"max_nbytes is {max_nbytes!r}, but must be a positive integer.")
        self._path = os.path.join(os.path.expanduser(folder), f"v{FORMAT_VERSION}")
        self._max_nbytes = max_nbytes
        self._warn = warn
        self._has_warned = False
        self._readable = self._writable = True
        self._used: set[str] = set()
        self._room_nbytes = 0
        """How much may be written before the folder is measured again."""
        with contextlib.suppress(OSError):  # A write will meet the error again, and report it.
            self._secure()

    @classmethod
    def from_config(
        cls,
        config: Mapping[str, str],
        *,
        on_by_default: bool = False,
        warn: Callable[[str], None] = warnings.warn,
    ) -> DiskCache | None:
        """Open the cache that a session's config entries or the environment name, if any.

        With `on_by_default`, that is `default_folder()` unless they say otherwise. An empty
        `session.cache_dir` always turns the cache off.
        """
        default = cls.default_folder() if on_by_default else ""
        if not (folder := config.get(CACHE_DIR, os.environ.get("ORTCORE_CACHE_DIR") or default)):
            return None
        limit = config.get(MAX_BYTES, os.getenv(_MAX_BYTES_VARIABLE) or str(_DEFAULT_MAX_NBYTES))
        if not re.fullmatch("[0-9]{1,20}", limit) or not int(limit):
            source = MAX_BYTES if MAX_BYTES in config else _MAX_BYTES_VARIABLE
            raise InvalidArgument(f"{source} is {limit!r}, but must be a positive number of bytes.")
        return cls(folder, max_nbytes=int(limit), warn=warn)

    @staticmethod
    def default_folder() -> str:
        """Return ortcore's folder among the user's caches."""
        return os.path.join(
            os.getenv("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ortcore"
        )

    def holds(self, key: object) -> bool:
        """Return whether there is an entry, even a damaged one. This counts as a use of it."""
        if found := self._readable and os.path.exists(path := self._file(key)):
            self._note_use(path)
        return found

    def read(self, key: object, nbytes: int | None = None) -> Buffer | None:
        """Map an entry's content read-only, or return None if it is missing or damaged.

        A damaged entry is removed, as is one whose size is not `nbytes`, if that is given.
        """
        if not self._readable:
            return None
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
                trailer = _trailer(path, content.numpy().data)
                if os.pread(descriptor, _TRAILER_NBYTES, size) == trailer:
                    self._note_use(path)
                    return content
            self.remove(key)
        except (OSError, Fail) as error:
            self._give_up(error)
        finally:
            os.close(descriptor)
        return None

    def write(self, key: object, content: Buffer | bytes) -> None:
        """Add an entry atomically. The first writer wins, so that all processes map one file."""
        if not self._writable:
            return
        path = self._file(key)
        data = content.numpy().data if isinstance(content, Buffer) else memoryview(content)
        try:
            if self._reserve(data.nbytes + _TRAILER_NBYTES):
                _publish(path, data)
                self._note_use(path)
        except OSError as error:
            self._give_up(error)

    def remove(self, key: object) -> None:
        """Delete an entry, if there is one."""
        if self._readable:
            with contextlib.suppress(OSError):
                os.unlink(self._file(key))

    def _file(self, key: object) -> str:
        return os.path.join(self._path, blake3(ascii(key).encode()).hexdigest(20))

    def _note_use(self, path: str) -> None:
        self._used.add(path)
        with contextlib.suppress(OSError):
            os.utime(path, ns=(time.time_ns(), os.stat(path).st_mtime_ns))

    def _our_files(self) -> dict[str, os.stat_result]:
        files = {}
        for name in filter(re.compile(_OUR_NAMES).fullmatch, os.listdir(self._path)):
            with contextlib.suppress(FileNotFoundError):  # Another process may have deleted it.
                if stat.S_ISREG((status := os.lstat(path := f"{self._path}/{name}")).st_mode):
                    files[path] = status
        return files

    def _secure(self) -> None:
        """Refuse a folder whose owner could forge entries, and make a public one private."""
        status = os.stat(self._path)
        if status.st_uid not in (os.geteuid(), 0):
            self._readable = False
            self._give_up(f"it belongs to another user, number {status.st_uid}")
        elif status.st_uid == os.geteuid() and status.st_mode & 0o077:
            for path in self._our_files():
                with contextlib.suppress(FileNotFoundError):
                    os.chmod(path, 0o600)
            # A link, or a folder that holds other files, is the user's own.
            names = os.listdir(self._path)
            if not os.path.islink(self._path) and all(re.fullmatch(_OUR_NAMES, n) for n in names):
                os.chmod(self._path, status.st_mode & 0o700)  # A read-only one stays so.

    def _reserve(self, nbytes: int) -> bool:
        """Make room for a file, and return whether there is any."""
        if nbytes > self._room_nbytes:
            _make_private_folder(self._path)
            self._secure()
            if not self._writable:
                return False
            slack = int(self._max_nbytes * _SLACK)
            self._room_nbytes = min(self._evict(nbytes, slack), nbytes + slack)
        if nbytes > self._room_nbytes:
            self._warn_once(
                f"The cache in {self._path!r} is limited to {self._max_nbytes} bytes, which is too "
                f"little for this session. Raise {MAX_BYTES} or {_MAX_BYTES_VARIABLE}."
            )
            return False
        self._room_nbytes -= nbytes
        return True

    def _evict(self, nbytes: int, slack: int) -> int:
        """Delete what killed writers left, and old entries if need be. Return the room left."""
        room, evictable = self._max_nbytes, []
        for path, status in self._our_files().items():
            if path.endswith(_PARTIAL) and time.time() - status.st_mtime > _ABANDONED_S:
                _delete(path)
                continue
            room -= status.st_size
            if not path.endswith(_PARTIAL) and path not in self._used:
                evictable.append((status.st_atime_ns, status.st_size, path))
        if room >= nbytes:
            return room
        # If the file cannot fit anyway, other entries go only as far as the limit demands.
        can_fit = room + sum(size for _, size, _ in evictable) >= nbytes
        for _, size, path in sorted(evictable):
            if room >= (nbytes + slack if can_fit else 0):
                break
            _delete(path)
            room += size
        return room

    def _give_up(self, reason: object) -> None:
        self._writable = False
        self._warn_once(
            f"The cache in {self._path!r} cannot be used ({reason}), so this session keeps its "
            "own copy of whatever is not there."
        )

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warn(message)


def _trailer(path: str, data: memoryview) -> bytes:
    hasher = blake3(os.path.basename(path).encode())
    hasher.update(data)
    return _MARK + hasher.digest()


def _make_private_folder(path: str) -> None:
    """Unlike `os.makedirs`, this makes the missing parents private too, whatever the umask."""
    if path and not os.path.isdir(path):
        _make_private_folder(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
            os.chmod(path, 0o700)


def _publish(path: str, data: memoryview) -> None:
    partial = os.path.join(os.path.dirname(path), f"tmp{os.urandom(8).hex()}{_PARTIAL}")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            os.fchmod(file.fileno(), 0o600)
            file.write(data)
            file.write(_trailer(path, data))
        try:
            os.link(partial, path)
        except OSError:  # Another writer won, or the file system has no hard links.
            if not os.path.exists(path):  # A broken symlink is replaced too.
                os.replace(partial, path)
    finally:
        _delete(partial)


def _delete(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
