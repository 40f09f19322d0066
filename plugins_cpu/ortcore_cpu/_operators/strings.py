"""Operators on text."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._patterns import compiled, splits_characters
from ortcore_cpu._table import numpy_kernel, operator
from ortcore_cpu._types import STRING
from ortcore_providers import Array, Node

_START_MARK, _END_MARK = "\x02", "\x03"
_RUN_OF_A_CLASS = re.compile(r"(?:\\[wd]|\[\^?(?:\w(?:-\w)?|[ '.,#@]){1,40}+\])\+")


@functools.lru_cache(maxsize=64)
def _finder(pattern: str) -> Callable[[str], list[str]]:
    """Return a function that lists the matches in a text, except empty ones."""
    matcher = compiled(pattern)
    if _RUN_OF_A_CLASS.fullmatch(pattern):
        # `re` reads these as RE2 does, never backtracks in them, and is far cheaper to call.
        return re.compile(pattern, re.ASCII).findall
    return lambda text: [found for match in matcher.finditer(text) if (found := match.group())]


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
    matches = compiled(pattern).fullmatch
    return np.array([matches(text) is not None for text in x.flat], bool).reshape(x.shape)


@numpy_kernel("StringSplit")
def split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    rows: list[list[str]]
    rows = [text.split(delimiter or None, maxsplit) if text else [] for text in x.flat]
    if not delimiter:
        rows = [[*row[:-1], row[-1].rstrip()] if row else row for row in rows]
    return _padded(rows, x.shape, ""), np.array(list(map(len, rows))).reshape(x.shape)


@operator("StringNormalizer", types=STRING)
def normalize(node: Node, emit: Emitter) -> None:
    """Case follows Unicode's default rules, whatever the locale."""
    attributes = dict(node.attributes)
    if not attributes["is_case_sensitive"]:
        attributes["stopwords"] = [word.lower() for word in attributes.get("stopwords", ())]
    emit.step(node.op_type, node.inputs, node.outputs, attributes)


@numpy_kernel("com.microsoft.Tokenizer", types=STRING)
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
        parts = [text]
        for separator in separators:
            parts = [piece for part in parts for piece in _between(separator, part) if piece]
        return parts

    tokens_of: Callable[[str], list[str]] = _finder(tokenexp) if tokenexp else separate
    rows = list(map(list if splits_characters(separators, tokenexp) else tokens_of, x.flat))
    if mincharnum > 1:
        rows = [[token for token in row if len(token) >= mincharnum] for row in rows]
    if mark and any(rows):
        rows = [[_START_MARK, *row, _END_MARK] for row in rows]
    return _padded(rows, x.shape, pad_value)


def _between(separator: str, text: str) -> list[str]:
    spans = [edge for match in compiled(separator).finditer(text) for edge in match.span()]
    edges = [0, *spans, len(text)]
    return [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
