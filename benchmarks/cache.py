"""The folder that keeps exported models between runs."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ortcore-tests"


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and move what is written there to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        yield (draft := Path(folder) / path.name)
        draft.rename(path)
