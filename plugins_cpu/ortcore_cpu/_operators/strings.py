"""Operators on text. Patterns are RE2's, as ONNX specifies, and so run in linear time."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ortcore_cpu._table import numpy_kernel
from ortcore_providers import Array, ElementType, TensorType, ValueType

_START_MARK, _END_MARK = "\x02", "\x03"
_RUN_OF_A_CLASS = re.compile(r"(?:\\[wd]|\[\^?(?:\w(?:-\w)?|[ '.,#@]){1,40}+\])\+")


@functools.lru_cache(maxsize=64)
def _compiled(pattern: str) -> Any:
    import re2

    options = re2.Options()
    options.longest_match, options.log_errors = True, False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise ValueError(f"the pattern {pattern!r} is not valid: {error}") from None


@functools.lru_cache(maxsize=64)
def _finder(pattern: str) -> Callable[[str], list[str]]:
    """Return a function that lists the matches in a text, but for empty ones."""
    compiled = _compiled(pattern)
    if _RUN_OF_A_CLASS.fullmatch(pattern):
        # `re` reads these as RE2 does, never backtracks in them, and is far cheaper to call.
        return re.compile(pattern, re.ASCII).findall
    return lambda text: [found for match in compiled.finditer(text) if (found := match.group())]


def _padded(rows: Sequence[Sequence[str]], shape: tuple[int, ...], padding: str) -> Array:
    """Lay rows of different lengths along a new last axis."""
    width = max(map(len, rows), default=0)
    items: list[str] = []
    for row in rows:
        items += row
        items += [padding] * (width - len(row))
    return np.fromiter(items, object, len(items)).reshape(*shape, width)


@numpy_kernel("StringConcat")
def concatenate(a: Array, b: Array) -> Any:
    return a + b


@numpy_kernel("RegexFullMatch")
def full_match(x: Array, *, pattern: str = "") -> Array:
    matches = _compiled(pattern).fullmatch
    return np.array([matches(text) is not None for text in x.flat], bool).reshape(x.shape)


@numpy_kernel("StringSplit")
def split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    rows: list[list[str]]
    rows = [text.split(delimiter or None, maxsplit) if text else [] for text in x.flat]
    if not delimiter:
        rows = [[*row[:-1], row[-1].rstrip()] if row else row for row in rows]
    return _padded(rows, x.shape, ""), np.array(list(map(len, rows))).reshape(x.shape)


@numpy_kernel("StringNormalizer")
def normalize(
    x: Array,
    *,
    case_change_action: str,
    is_case_sensitive: int,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Array:
    """Case follows Unicode's default rules, whatever the locale."""
    changes: dict[str, Callable[[str], str]] = {"LOWER": str.lower, "UPPER": str.upper, "NONE": str}
    if case_change_action not in changes:
        raise ValueError(f"case_change_action is {case_change_action!r}, not one of {[*changes]}")
    if x.ndim == 0 or x.shape[:-1] not in ((), (1,)):
        raise ValueError("the input must have the shape [C] or [1, C]")
    words = x.ravel().tolist()
    if stopwords:
        key = changes["NONE" if is_case_sensitive else "LOWER"]
        dropped = set(map(key, stopwords))
        words = [word for word in words if key(word) not in dropped]
    words = list(map(changes[case_change_action], words))
    return np.array(words or [""], object).reshape(*x.shape[:-1], -1)


def _tokens_type(inputs: Sequence[ValueType | None], _: Mapping[str, Any]) -> list[ValueType]:
    shape = inputs[0].shape if isinstance(inputs[0], TensorType) else None
    return [TensorType(ElementType.STRING, None if shape is None else (*shape, None))]


@numpy_kernel("com.microsoft.Tokenizer", types={ElementType.STRING}, type_rule=_tokens_type)
def tokenize(
    x: Array,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Array:
    if bool(separators) == bool(tokenexp):
        raise ValueError("exactly one of separators and tokenexp must be set")

    def separate(text: str) -> list[str]:
        if tuple(separators) == ("",):
            return list(text)
        parts = [text]
        for separator in separators:
            parts = [piece for part in parts for piece in _between(separator, part) if piece]
        return parts

    rows = list(map(_finder(tokenexp) if tokenexp else separate, x.ravel().tolist()))
    if mincharnum > 1:
        rows = [[token for token in row if len(token) >= mincharnum] for row in rows]
    if mark and any(rows):
        rows = [[_START_MARK, *row, _END_MARK] for row in rows]
    return _padded(rows, x.shape, pad_value)


def _between(separator: str, text: str) -> list[str]:
    spans = [edge for match in _compiled(separator).finditer(text) for edge in match.span()]
    edges = [0, *spans, len(text)]
    return [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
