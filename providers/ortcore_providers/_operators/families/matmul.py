"""Matrix multiplication and other linear algebra."""

from __future__ import annotations

import math

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node
from ortcore_providers._operators import check
from ortcore_providers._operators.geometry import MatMulSizes
from ortcore_providers._operators.rule import Family, Resolved, require
from ortcore_providers._operators.symbolic import (
    UNKNOWN,
    Shape,
    broadcast,
    may_equal,
    size_at,
    symbols,
)

FAMILY = Family()


@FAMILY.rule("MatMul")
@FAMILY.rule("MatMulInteger", types=[ElementType.INT32], partial=True)
def matmul(node: Node, a: Shape, b: Shape, *_: Shape | None) -> Resolved:
    require(a and b, "a scalar is not a matrix")
    rows, columns = a[-2:-1], b[-1:] if len(b) > 1 else ()
    inner = b[-2] if len(b) > 1 else b[0]
    require(may_equal(a[-1], inner), f"the inner sizes {a[-1]} and {inner} differ")
    batch = broadcast(a[:-2], b[:-2])
    return [batch + rows + columns], MatMulSizes(batch, math.prod(rows), inner, math.prod(columns))


@FAMILY.rule("QLinearMatMul", types=[7], partial=True)
def quantized_matmul(node: Node, *operands: Shape) -> Resolved:
    return matmul(node, operands[0], operands[3])


@FAMILY.rule("Gemm")
def gemm(node: Node, a: Shape, b: Shape, c: Shape | None = None) -> Resolved:
    """A may be a vector, or a batch of matrices."""
    b = check.rank(b, 2, "B")
    if node.attributes.get("transA"):
        a = a[:-2] + a[-2:][::-1]
    shapes, geometry = matmul(node, a, b[::-1] if node.attributes.get("transB") else b)
    check.broadcasts_to(c, shapes[0], "C")
    return shapes, geometry


@FAMILY.rule("GroupedMatMul")
def grouped_matmul(
    node: Node, x: Shape, weights: Shape, choices: Shape, bias: Shape | None = None
) -> Resolved:
    groups, *matrix = check.rank(weights, 3, "the weights")
    ((rows, columns),), _ = gemm(node, check.rank(x, 2, "the input"), tuple(matrix))
    check.shape(choices, (rows, size_at(choices, 1)), "group_indices")
    check.shape(bias, (groups, columns), "the bias")
    return [(rows, size_at(choices, 1), columns)], None


@FAMILY.rule("Det")
def determinant(node: Node, x: Shape) -> Resolved:
    require(len(x) >= 2 and may_equal(*x[-2:]), "the input must be one or more square matrices")
    return [x[:-2]], None


@FAMILY.rule("Einsum", partial=True)
def einsum(node: Node, *operands: Shape) -> Resolved:
    """A label whose size is 1 in one operand is broadcast to its size in the others."""
    left, arrow, right = node.attributes["equation"].replace(" ", "").partition("->")
    terms = left.split(",")
    require(len(terms) == len(operands), f"it has {len(terms)} terms for {len(operands)} inputs")
    shapes: dict[str, list[Shape]] = {}  # What each label stands for, and "." for the ellipsis.
    for term, x in zip(terms, operands, strict=True):
        labels = term.replace("...", ".")
        require(labels.count(".") <= 1, f"the term {term!r} has a stray dot")
        x = symbols(len(labels)) if x is UNKNOWN and "." not in labels else x
        spare = len(x) - len(labels.replace(".", ""))
        fits = spare == 0 or (spare > 0 and "." in labels)
        require(fits, f"the term {term!r} does not suit an input of rank {len(x)}")
        for label in labels:
            count = spare if label == "." else 1
            shapes.setdefault(label, []).append(x[:count])
            x = x[count:]
    if not arrow:
        right = "..." + "".join(sorted(k for k in shapes if k != "." and len(shapes[k]) == 1))
    shapes.setdefault(".", [()])
    result = right.replace("...", ".")
    require(set(result) <= set(shapes), f"the output {right!r} has a label that no input has")
    return [tuple(size for label in result for size in broadcast(*shapes[label]))], None
