"""Einsum, as one MatMul for each pair of operands."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._lowerings.builder import LoweringBuilder
from ortcore_providers._lowerings.family import Family
from ortcore_providers._lowerings.sizes import Size, product

FAMILY = Family()
_MAX_OPERANDS = 16  # Choosing their order takes cubic time.
_LIKELY_SIZE = 128  # Of a symbolic axis, when choosing that order.


class _Term(NamedTuple):
    value: Value
    sizes: dict[str, Size]
    """The label and size of each axis, in order."""


@FAMILY.lowers("Einsum", widen=True)
def einsum(node: Node, build: LoweringBuilder) -> Value:
    operands = [build.required(index) for index in range(len(node.inputs))]
    if len(operands) > _MAX_OPERANDS:
        raise ValueError(f"it has more than {_MAX_OPERANDS} operands")
    labels, output = _parse(node.attributes["equation"], list(map(build.rank, operands)))
    terms = [_diagonal(build, x, own) for x, own in zip(operands, labels, strict=True)]
    largest_rank = max(map(len, [*labels, output]))

    def needed(*pair: _Term) -> set[str]:
        others = (term.sizes for term in terms if all(term is not each for each in pair))
        return set(output).union(*others)

    def kept(pair: tuple[_Term, _Term]) -> list[int]:
        sizes, wanted = pair[0].sizes | pair[1].sizes, needed(*pair)
        return [s if isinstance(s, int) else _LIKELY_SIZE for k, s in sizes.items() if k in wanted]

    while len(terms) > 1:
        a, b = min(itertools.combinations(terms, 2), key=lambda pair: math.prod(kept(pair)))
        if len(kept((a, b))) > largest_rank:
            raise ValueError("a partial result would have more axes than any operand")
        joined = _contract(build, a, b, needed(a, b))
        terms = [term for term in terms if term is not a and term is not b] + [joined]
    return _arranged(build, _summed(build, terms[0], output), output)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """Return each operand's labels, and the output's. An ellipsis becomes ".2", ".1" and so on."""

    def spelled(term: str, count: int) -> list[str]:
        before, dots, after = term.partition("...")
        return [*before, *(f".{n}" for n in range(count, 0, -1) if dots), *after]

    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    if not arrow:
        right = "..." + "".join(sorted(k for k in left if k.isalpha() and left.count(k) == 1))
    output = spelled(right, max(counts))
    if len(set(output)) < len(output):
        raise ValueError(f"the output {right!r} repeats a label")
    return list(map(spelled, terms, counts)), output


def _diagonal(build: LoweringBuilder, x: Value, labels: list[str]) -> _Term:
    """Keep the elements whose indices agree wherever a label is repeated."""
    for label in dict.fromkeys(labels):
        if same := [axis for axis, other in enumerate(labels) if other == label][1:]:
            same.append(labels.index(label))
            others = [axis for axis in range(len(labels)) if axis not in same]
            size, kept = build.size(x, same[0]), [build.size(x, axis) for axis in others]
            x = build.transpose(x, others + same)
            x = build.reshape(x, [*kept, product([size] * len(same))])
            stride = sum(product([size] * power) for power in range(len(same)))
            x = build.add("Gather", x, build.add("Mul", build.arange(size), stride), axis=-1)
            labels = [*(labels[axis] for axis in others), label]
    return _Term(x, dict(zip(labels, build.sizes(x), strict=True)))


def _summed(build: LoweringBuilder, term: _Term, kept: Collection[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.sizes) if label not in kept]
    value = build.add("ReduceSum", term.value, axes, keepdims=0) if axes else term.value
    return _Term(value, {label: size for label, size in term.sizes.items() if label in kept})


def _arranged(build: LoweringBuilder, term: _Term, labels: Sequence[str]) -> Value:
    return build.transpose(term.value, [list(term.sizes).index(label) for label in labels])


def _broadcast(build: LoweringBuilder, a: Size, b: Size) -> Size:
    if a == b or b == 1 or (isinstance(a, int) and a != 1):
        return a
    if a == 1 or isinstance(b, int):
        return b
    first, second = build.vector([a]), build.vector([b])
    return build.elements(build.add("Where", build.add("Equal", first, 1), second, first))[0]


def _contract(build: LoweringBuilder, a: _Term, b: _Term, needed: set[str]) -> _Term:
    a, b = _summed(build, a, needed.union(b.sizes)), _summed(build, b, needed.union(a.sizes))
    shared = {k: _broadcast(build, size, b.sizes[k]) for k, size in a.sizes.items() if k in b.sizes}
    batch, inner = ([k for k in shared if (k in needed) is wanted] for wanted in (True, False))
    rows, columns = ([k for k in term.sizes if k not in shared] for term in (a, b))

    def matrices(term: _Term, *groups: list[str]) -> Value:
        x = _arranged(build, term, batch + groups[0] + groups[1])
        sizes = term.sizes | {k: shared[k] for k in inner}  # MatMul broadcasts only its batch.
        if sizes != term.sizes:
            x = build.add("Expand", x, [sizes[k] for k in batch + groups[0] + groups[1]])
        matrix = [product(sizes[k] for k in group) for group in groups]
        return build.reshape(x, [*(sizes[k] for k in batch), *matrix])

    y = build.add(
        "MatMul" if inner else "Mul", matrices(a, rows, inner), matrices(b, inner, columns)
    )
    sizes = {k: (a.sizes | b.sizes | shared)[k] for k in batch + rows + columns}
    return _Term(build.reshape(y, list(sizes.values())), sizes)
