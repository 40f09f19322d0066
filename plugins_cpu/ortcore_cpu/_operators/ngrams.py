"""TfIdfVectorizer: counts of the n-grams in a pool."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._operators.strings import normalize, tokenize
from ortcore_cpu._table import fuse, operator
from ortcore_providers import Array, ElementType, InvalidArgument, Node, RewriteContext, rewrite


class _Vectorizer:
    def __init__(self, node: Node) -> None:
        given = node.attributes
        pool = given.get("pool_strings") or given.get("pool_int64s") or ()
        starts = [*given["ngram_counts"], len(pool)]
        grams = [
            tuple(pool[at : at + length]) if length > 1 else pool[at]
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
        rows = x.tolist() if x.ndim == 2 else [x.ravel().tolist()]
        # Every row has as many n-grams, each of which gets its number, or -1.
        grams = itertools.chain.from_iterable(each for row in rows for each in self._grams(row))
        found = np.fromiter(map(self._numbers.get, grams, itertools.repeat(-1)), np.int64)
        (known,) = (found >= 0).nonzero()
        numbers = found[known]
        places = (
            known // max(found.size // max(len(rows), 1), 1) * self._width + self._columns[numbers]
        )
        result = np.zeros(len(rows) * self._width, np.float32)
        if self._mode == "IDF":
            result[places] = self._weights[numbers]
        elif self._mode == "TF":
            np.add.at(result, places, np.float32(1))
        else:
            np.add.at(result, places, self._weights[numbers])
        return result.reshape(*x.shape[:-1], self._width)

    def _grams(self, row: list[Any]) -> Iterator[Iterable[Any]]:
        for length in self._lengths:
            if length == 1:  # Skipping changes nothing about a single item.
                yield row
                continue
            for step in range(1, min(self._max_skip + 2, len(row))):
                yield zip(*[row[index * step :] for index in range(length)], strict=False)


def _flatten(x: Array, *, axis: int) -> Array:
    if not -x.ndim <= axis <= x.ndim:
        raise ValueError(f"axis {axis} is out of range for rank {x.ndim}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


_STAGES: dict[str, Callable[..., Array]] = {
    "StringNormalizer": normalize,
    "com.microsoft.Tokenizer": tokenize,
    "Flatten": _flatten,
}


@rewrite("TfIdfVectorizer")
def absorb_tokenizing(node: Node, context: RewriteContext) -> Node | None:
    """TfIdfVectorizer(Flatten(Tokenizer(StringNormalizer(x)))), or a part of that -> one step.

    Handing each token to the engine and back costs more than the operators do.
    """
    stages, x = [], node.reads[0]
    for name in reversed(_STAGES):
        if x.element_type is ElementType.STRING and (stage := context.private_producer(x, name)):
            stages.append(functools.partial(_STAGES[name], **stage.attributes))
            x = stage.reads[0]
    attributes = {**node.attributes, "stages": stages[::-1]}
    return Node("CountTokens", (x,), node.outputs, attributes, "ortcore_cpu") if stages else None


@operator("TfIdfVectorizer", "ortcore_cpu.CountTokens", numpy=True)
def lower(node: Node, emit: Emitter) -> None:
    stages = [*node.attributes.get("stages", ()), _Vectorizer(node)]

    def count(x: Array) -> Array:
        for stage in stages:
            x = stage(x)
        return x

    emit.numpy(count, node.inputs, node.outputs)


fuse(absorb_tokenizing, stage=20)
