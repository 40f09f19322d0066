"""The groups of the conformance suite, and how `-k` patterns select its cases."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

GROUPS = (
    "contract",
    "allocators",
    "copies",
    "streams",
    "placement",
    "runs",
    "aliases",
    "saving",
    "pointers",
    "faults",
    "models",
    "generated",
    "attributes",
    "values",
    "sizes",
    "state",
    "races",
    "leaks",
    "fusions",
    "node",
)


def matches(name: str, pattern: str) -> bool:
    """A pattern that starts with a group is a path, with wildcards. Any other is plain text."""
    if not _is_path(pattern):
        return fnmatchcase(name.lower(), f"*{pattern.lower()}*")
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern.rstrip('/')}/*")


def is_chosen(name: str, patterns: Sequence[str]) -> bool:
    return not patterns or any(matches(name, pattern) for pattern in patterns)


def may_hold(batch: str, patterns: Sequence[str]) -> bool:
    """Return whether a batch may hold a selected case, and so has to be generated."""
    for pattern in patterns:
        start = pattern.replace("?", "*").replace("[", "*").partition("*")[0]
        if not _is_path(pattern) or batch.startswith(start) or start.startswith(f"{batch}/"):
            return True
    return not patterns


def _is_path(pattern: str) -> bool:
    return pattern.partition("/")[0] in GROUPS
