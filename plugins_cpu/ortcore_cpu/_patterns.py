"""Regular expressions. They are RE2's, as ONNX specifies, and so run in linear time."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ortcore_providers import import_atomically

# Patterns for one character. They are written in ASCII, so they treat all non-ASCII ones alike.
_ESCAPE = r"\\[wdsWDSnrt\W]"
_CLASS = rf"{_ESCAPE}|\[\^?+(?:{_ESCAPE}|[^\\\[\]])++\]|[^\\\[\](){{}}|*+?^$]"
_RUN = re.compile(rf"(?P<one>{_CLASS})(?P<more>(?P<two>(?P=one))?\+|\{{(?P<least>[1-9]),\}})?")
# A run of word characters always starts and ends at a word boundary.
_WHOLE_WORDS = {r"\b\w+\b": r"\w+", r"\b\w\w+\b": r"\w\w+"}
_SAMPLES = [*map(chr, range(128)), "é"]


@functools.lru_cache(maxsize=64)
def compiled(pattern: str) -> Any:
    import_atomically("re2")
    import re2

    options = re2.Options()
    options.longest_match, options.log_errors = True, False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise ValueError(f"the pattern {pattern!r} is not valid: {error}") from None


def _as_run(pattern: object) -> tuple[list[bool], int, bool] | None:
    """Parse a repeated class: which `_SAMPLES` it holds, its minimum count, and if it is single."""
    run = _RUN.fullmatch(pattern) if isinstance(pattern, str) and pattern.isascii() else None
    if run is None:
        return None
    try:
        members = [compiled(run["one"]).fullmatch(sample) is not None for sample in _SAMPLES]
    except ValueError:
        return None
    return members, 2 if run["two"] else int(run["least"] or 1), not run["more"]


def splits_characters(separators: Sequence[str], pattern: object) -> bool:
    """Whether a Tokenizer makes a token of every character, even of a newline."""
    return tuple(separators) == ("",) or pattern == "."


def simple_tokens(tokenizer: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the settings of the step `TokenNumbers`, if it can replace a Tokenizer."""
    separators, pattern = tokenizer.get("separators", ()), tokenizer.get("tokenexp")
    shortest = tokenizer.get("mincharnum")
    if bool(separators) == bool(pattern) or not isinstance(separators, tuple | list):
        return None
    if not isinstance(shortest, int) or not {"mark", "pad_value"} <= tokenizer.keys():
        return None
    run: tuple[list[bool], int, bool] | None
    if splits_characters(separators, pattern):
        run = [True] * len(_SAMPLES), 1, True
    elif pattern:
        run = _as_run(_WHOLE_WORDS.get(pattern, pattern))
    else:
        gaps = [gap[0] for gap in map(_as_run, separators) if gap and gap[1] == 1]
        members = [not any(flags) for flags in zip(*gaps, strict=True)]
        run = (members, 1, False) if len(gaps) == len(separators) else None
    if run is None:
        return None
    return {**tokenizer, "members": run[0], "mincharnum": max(run[1], shortest), "single": run[2]}
