"""TfIdfVectorizer: counts of the n-grams in a pool."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._table import operator
from ortcore_providers import Array, InvalidArgument, Node


class _Vectorizer:
    def __init__(self, node: Node) -> None:
        given = node.attributes
        pool = given.get("pool_strings") or given.get("pool_int64s") or ()
        starts = [*given["ngram_counts"], len(pool)]
        grams = [
            tuple(pool[at : at + length])
            for length, (start, end) in enumerate(itertools.pairwise(starts), 1)
            for at in range(max(start, 0), min(end, len(pool)), length)
        ]
        columns, weights = given["ngram_indexes"], given.get("weights") or (1.0,) * len(grams)
        self._mode, self._max_skip = given["mode"], given["max_skip_count"]
        self._lengths = range(
            given["min_gram_length"], min(given["max_gram_length"] + 1, len(starts))
        )
        if not len(grams) == len(columns) == len(weights) or min(columns, default=-1) < 0:
            raise InvalidArgument(
                f"{node} has {len(grams)} n-grams in its pool, and needs as many weights and "
                f"indexes of 0 or more, but has {len(weights)} and {len(columns)}."
            )
        if (
            self._mode not in ("TF", "IDF", "TFIDF")
            or self._lengths.start < 1
            or self._max_skip < 0
        ):
            raise InvalidArgument(
                f"{node} needs a mode of TF, IDF or TFIDF, a positive min_gram_length and a "
                f"max_skip_count of 0 or more, but has {self._mode!r}, {self._lengths.start} and "
                f"{self._max_skip}."
            )
        self._numbers = {gram: number for number, gram in enumerate(grams)}
        self._columns = np.array(columns, np.int64)
        self._weights = np.array(weights, np.float32)
        self._width = max(columns) + 1

    def __call__(self, x: Array) -> Array:
        if x.ndim > 2:
            raise ValueError("the input must have the shape [C] or [N, C]")
        rows = np.atleast_2d(x).tolist()
        found = [
            [number for gram in self._grams(row) if (number := self._numbers.get(gram)) is not None]
            for row in rows
        ]
        numbers = np.array([number for row in found for number in row], np.int64)
        places = np.repeat(np.arange(len(rows)), list(map(len, found))), self._columns[numbers]
        result = np.zeros((len(rows), self._width), np.float32)
        if self._mode == "IDF":
            result[places] = self._weights[numbers]
        else:
            np.add.at(result, places, self._weights[numbers] if self._mode == "TFIDF" else 1)
        return result if x.ndim == 2 else result[0]

    def _grams(self, row: list[Any]) -> Iterator[tuple[Any, ...]]:
        for length in self._lengths:
            # Skipping changes nothing about a single item, so that is counted once.
            for step in range(1, 2 if length == 1 else min(self._max_skip + 2, len(row))):
                yield from zip(*(row[index * step :] for index in range(length)), strict=False)


@operator("TfIdfVectorizer", numpy=True)
def lower(node: Node, emit: Emitter) -> None:
    emit.numpy(_Vectorizer(node), node.inputs, node.outputs)
