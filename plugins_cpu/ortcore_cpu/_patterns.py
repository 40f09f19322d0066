"""Regular expressions. They are RE2's, as ONNX specifies, and so run in linear time."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ortcore_providers import import_atomically

# Patterns for one character. They are written in ASCII, so they treat all non-ASCII ones alike.
_ESCAPE = r"\\[wdsWDSnrt\W]"
_CLASS = rf"{_ESCAPE}|\[\^?+(?:{_ESCAPE}|[^\\\[\]])++\]|[^\\\[\](){{}}|*+?^$]"
_RUN = re.compile(rf"(?P<one>{_CLASS})(?P<more>(?P<two>(?P=one))?\+|\{{(?P<least>[1-9]),\}})?")
_WHOLE_WORD = re.compile(r"\\b(.+)\\b")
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
        (reason,) = error.args  # RE2 gives bytes.
        reason = reason.decode(errors="replace")
        raise ValueError(f"the pattern {pattern!r} is not valid in RE2: {reason}") from None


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


def _as_word(pattern: str) -> tuple[list[bool], int, bool] | None:
    """As `_as_run`, but only for a run of word characters, which has no word boundary inside."""
    if (run := _as_run(pattern)) is None or run[2]:
        return None
    members = "".join(itertools.compress(_SAMPLES, run[0]))
    return run if re.fullmatch(r"\w*", members, re.ASCII) else None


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
    word = _WHOLE_WORD.fullmatch(pattern) if isinstance(pattern, str) else None
    if splits_characters(separators, pattern):
        run = [True] * len(_SAMPLES), 1, True
    elif word:
        run = _as_word(word[1])
    elif pattern:
        run = _as_run(pattern)
    else:
        gaps = [gap[0] for gap in map(_as_run, separators) if gap and gap[1] == 1]
        members = [not any(flags) for flags in zip(*gaps, strict=True)]
        run = (members, 1, False) if len(gaps) == len(separators) else None
    if run is None:
        return None
    settings = {"members": run[0], "single": run[2], "whole_words": bool(word)}
    return {**tokenizer, **settings, "mincharnum": max(run[1], shortest)}
