"""Recognises the symlinks by which Hugging Face's cache stores a repository's files.

<cache>/<repository>/snapshots/<revision>/<file>   links to
<cache>/<repository>/blobs/<hash>                  which is the file, or links to
<cache>/blobs/<first two digits>/<hash>            in the store that repositories share
"""

from __future__ import annotations

import os
import re
from os.path import basename, dirname, join, realpath

_SHARED_BLOB = r"blobs/([0-9a-f]{2})/\1[0-9a-f]{62}"


def is_cached_file(path: str) -> bool:
    """Whether `path` is a link in a snapshot that leads, as above, to one of its own blobs."""
    link = _in_real_folder(path)
    if not os.path.islink(link):
        return False
    blob = _in_real_folder(join(dirname(link), os.readlink(link)))
    repository = dirname(dirname(blob))
    if basename(dirname(blob)) != "blobs" or not is_within(link, join(repository, "snapshots")):
        return False
    real, cache = realpath(blob), dirname(repository)
    return real == blob or bool(re.fullmatch(_SHARED_BLOB, os.path.relpath(real, cache)))


def is_within(path: str, folder: str) -> bool:
    """Whether a path is in a folder, at any depth. Both are absolute, and hold no links."""
    return os.path.commonpath([path, folder]) == folder


def _in_real_folder(path: str) -> str:
    """Follow the links among the folders of `path`, but not a link that it names."""
    return join(realpath(dirname(path)), basename(path))
