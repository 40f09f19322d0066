"""Finds what a misspelt name may have meant, for error messages."""

from __future__ import annotations

from collections.abc import Iterable

from ortcore_providers import import_atomically


def closest(word: str, known: Iterable[str], count: int = 1, cutoff: float = 0.6) -> list[str]:
    """Return up to `count` of the known words, best first, that are `cutoff` alike or more."""
    import_atomically("difflib")
    import difflib

    return difflib.get_close_matches(word, known, count, cutoff)
