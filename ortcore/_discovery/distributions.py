"""Reads the metadata of installed distributions.

`importlib.metadata` takes as long to import as all that a small session does. So ortcore's own
metadata, which is all that a session on the CPU needs, is read without it.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

from ortcore_providers import call_importing, import_atomically

OURS = GROUP = "ortcore"
_PREFIX, _SUFFIX = f"{OURS}-", ".dist-info"


class EntryPoint(NamedTuple):
    distribution: str
    name: str
    value: str
    load: Callable[[], object]


def entry_points() -> list[EntryPoint]:
    """Return all that are installed, ortcore's own first, so that no other can take their names."""
    metadata = import_atomically("importlib.metadata")

    def search() -> list[EntryPoint]:
        # Reading a distribution's name parses all of its metadata.
        name_of = functools.cache(lambda dist: (dist and dist.name) or "an unnamed distribution")
        found = metadata.entry_points(group=GROUP)
        return [EntryPoint(name_of(each.dist), each.name, each.value, each.load) for each in found]

    return sorted(call_importing(search), key=lambda each: (each.distribution != OURS, *each[:2]))


def own_entry_point(name: str) -> EntryPoint | None:
    """Return one of ortcore's own entry points, if it was installed from a wheel."""
    if (folder := _own_folder()) is None:
        return None
    with contextlib.suppress(OSError), open(f"{folder}/entry_points.txt", encoding="utf-8") as file:
        section = file.read().partition(f"[{GROUP}]")[2].partition("\n[")[0]
        for line in section.splitlines():
            key, _, value = map(str.strip, line.partition("="))
            if key == name:
                return EntryPoint(OURS, name, value, functools.partial(import_atomically, value))
    return None


def version(distribution: str | None) -> str | None:
    """Return the version of a distribution, if it is installed."""
    if distribution == OURS and (folder := _own_folder()):
        return os.path.basename(folder).removeprefix(_PREFIX).removesuffix(_SUFFIX)
    if distribution is None:
        return None
    import_atomically("importlib.metadata")
    from importlib import metadata

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


@functools.cache
def _own_folder() -> str | None:
    for parent in sys.path:
        with contextlib.suppress(OSError):
            for name in os.listdir(parent or os.curdir):
                if name.startswith(_PREFIX) and name.endswith(_SUFFIX) and name.count("-") == 2:
                    return os.path.abspath(os.path.join(parent, name))
    return None
