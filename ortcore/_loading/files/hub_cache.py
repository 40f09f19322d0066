"""Recognises the symlinks by which Hugging Face's cache stores a repository's files.

<cache>/<repository>/snapshots/<revision>/<file>   links to
<cache>/<repository>/blobs/<hash>                  which is the file, or links to
<cache>/blobs/<first two digits>/<hash>            in the store that repositories share
"""

from __future__ import annotations

import os
import re
from pathlib import Path

_SHARED_BLOB = re.compile(r"blobs/([0-9a-f]{2})/\1[0-9a-f]{62}")


def is_cached_file(path: str) -> bool:
    """Whether `path` is a link in a snapshot that leads, as above, to one of its own blobs."""
    link = _in_real_folder(Path(path))
    if not os.path.islink(link):
        return False
    blob = _in_real_folder(link.parent / link.readlink())
    repository = blob.parent.parent
    if blob.parent.name != "blobs" or not link.is_relative_to(repository / "snapshots"):
        return False
    real, cache = Path(os.path.realpath(blob)), repository.parent
    return real == blob or (
        real.is_relative_to(cache) and bool(_SHARED_BLOB.fullmatch(str(real.relative_to(cache))))
    )


def _in_real_folder(path: Path) -> Path:
    """Follow the links among the folders of `path`, but not a link that it names."""
    return Path(os.path.realpath(path.parent), path.name)
