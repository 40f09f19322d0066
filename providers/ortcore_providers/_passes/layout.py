"""Rules for Transpose, Reshape and Gather. They only move elements, so all of them are exact."""

from __future__ import annotations

from dataclasses import replace

from ortcore_providers._graph.graph import Node
from ortcore_providers._operators.symbolic import Size, Sizes
from ortcore_providers._passes.driver import Replacement, RewriteContext, rewrite
from ortcore_providers._passes.matching import DEQUANTIZE, permutation


@rewrite("Gather")
def gather_before_dequantizing(gather: Node, context: RewriteContext) -> list[Node] | None:
    """Gather(DequantizeLinear(x), i) -> DequantizeLinear(Gather(x, i)), for one scale. Exact."""
    node = context.private_producer(gather.inputs[0], *DEQUANTIZE)
    if node is None or any(value and value.shape not in ((), (1,)) for value in node.inputs[1:]):
        return None
    quantized = context.new_value(node.reads[0])
    return [
        replace(gather, inputs=(node.inputs[0], gather.inputs[1]), outputs=(quantized,)),
        replace(node, inputs=(quantized, *node.inputs[1:]), outputs=gather.outputs),
    ]


@rewrite("Transpose")
def merge_transposes(outer: Node, context: RewriteContext) -> Replacement:
    """Transpose(Transpose(x, p), q) -> Transpose(x, [p[i] for i in q]), or x if nothing moves."""
    inner = context.producer(outer.inputs[0], "Transpose")
    p, q = permutation(inner, context), permutation(outer, context)
    if q is not None and q == tuple(range(len(q))):
        return Node("Identity", outer.inputs, outer.outputs)
    if inner is None or p is None or q is None or len(p) != len(q):
        return None
    return Node("Transpose", inner.inputs, outer.outputs, {"perm": tuple(p[i] for i in q)})


@rewrite("Reshape")
def unfold_batched_transpose(outer: Node, context: RewriteContext) -> Replacement:
    """Reshape(Transpose(Reshape(x, [-1, m, n]), [0, 2, 1]), [..., n, m]) -> Transpose(x).

    This is how PyTorch's exporter swaps the last two axes of a tensor whose rank it does not know.
    """
    swap = context.private_producer(outer.inputs[0], "Transpose")
    inner = swap and context.private_producer(swap.inputs[0], "Reshape")
    if inner is None or permutation(swap, context) != (0, 2, 1):
        return None
    x = context.shape(inner.inputs[0])
    if x is None or len(x) < 2 or context.contents(inner.inputs[1]) != (-1, *x[-2:]):
        return None
    if context.contents(outer.inputs[1]) != (*x[:-2], x[-1], x[-2]):
        return None
    perm = (*range(len(x) - 2), len(x) - 1, len(x) - 2)
    return Node("Transpose", inner.inputs[:1], outer.outputs, {"perm": perm})


@rewrite("Reshape")
def simplify_reshape(node: Node, context: RewriteContext) -> Replacement:
    """Drop a Reshape that changes nothing, merge two, and make a computed shape a constant.

    Reshape(x, [Shape(x)[0], Shape(x)[1], 12, 32]) -> Reshape(x, [0, 0, 12, 32]), after which
    nothing needs the shape arithmetic.
    """
    x, shape = node.inputs
    inner = context.producer(x, "Reshape")
    asked, result = context.contents(shape), context.shape(node.outputs[0])
    if asked is not None and result is not None and len(asked) == len(result) and _is_valid(asked):
        target = [-1 if a == -1 else size for a, size in zip(asked, result, strict=True)]
        for source in (x,) if inner is None else (inner.inputs[0], x):
            sizes = _relative(target, context.shape(source) or ())
            if sizes is None:
                continue
            if _changes_nothing(target, context.shape(source)):
                return Node("Identity", (source,), node.outputs)
            if source is not x or (shape is not None and shape.constant is None):
                build = context.builder(node)
                build.become("Reshape", source, sizes, allowzero=0)
                return build.nodes
    if inner is not None and node.attributes["allowzero"]:
        return Node("Reshape", (inner.inputs[0], shape), node.outputs, node.attributes)
    return None


def _is_valid(asked: tuple[Size | None, ...]) -> bool:
    return asked.count(-1) <= 1 and not any(isinstance(s, int) and s < -1 for s in asked)


def _relative(target: list[Size], source: Sizes) -> list[int] | None:
    """Return a constant shape for Reshape, if each size is a number or equals the source's."""
    sizes = []
    for axis, size in enumerate(target):
        if isinstance(size, int) and size != 0:
            sizes.append(size)
        elif axis < len(source) and size == source[axis]:
            sizes.append(0)
        else:
            return None
    return sizes


def _changes_nothing(target: list[Size], source: Sizes | None) -> bool:
    if source is None or len(source) != len(target):
        return False
    return all(size in (-1, own) for size, own in zip(target, source, strict=True))
