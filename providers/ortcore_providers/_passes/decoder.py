"""Fuses rotary embedding and grouped-query attention, as PyTorch exports them.

`DECODER_REWRITES` describes the fused nodes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._passes.driver import RewriteContext, rewrite
from ortcore_providers._passes.matching import SWAP_HEADS, operand_orders, permutation


def _last_axis_part(value: Value | None, context: RewriteContext) -> tuple[Value, range] | None:
    """Return x and the positions, if `value` is a slice of the last of x's four axes."""
    node = context.private_producer(value, "Slice")
    shape = context.shape(node.inputs[0]) if node else None
    if node is None or shape is None or len(shape) != 4 or not isinstance(shape[3], int):
        return None
    steps = context.contents(node.input(4)) if node.input(4) else (1,)
    if context.contents(node.input(3)) not in [(3,), (-1,)] or steps != (1,):
        return None
    match context.contents(node.input(1)), context.contents(node.input(2)):
        case (int(start),), (int(end),):
            return node.reads[0], range(shape[3])[start:end]
    return None


def _rotated_input(value: Value | None, context: RewriteContext) -> Value | None:
    """Return x, if `value` is Concat(-second half of x, first half of x)."""
    concat = context.private_producer(value, "Concat")
    if concat is None or len(concat.inputs) != 2 or concat.attributes["axis"] not in (3, -1):
        return None
    negation = context.private_producer(concat.inputs[0], "Neg")
    first = _last_axis_part(concat.inputs[1], context)
    if negation is None or first is None:
        return None
    x, half = first[0], len(first[1])
    second = _last_axis_part(negation.inputs[0], context)
    fits = (first[1], second) == (range(half), (x, range(half, 2 * half)))
    return x if fits and (context.shape(x) or ())[3:] == (2 * half,) else None


@rewrite("Add")
def fuse_rotary_embedding(add: Node, context: RewriteContext) -> Node | None:
    """x * cos + Concat(-x[..., half:], x[..., :half]) * sin -> RotateHalves(x, cos, sin)."""
    for plain, rotated in operand_orders(add):
        for x, cosines in operand_orders(context.private_producer(plain, "Mul")):
            for halves, sines in operand_orders(context.private_producer(rotated, "Mul")):
                if _rotated_input(halves, context) is not x:
                    continue
                if len({(context.shape(value) or ())[3:] for value in (x, cosines, sines)}) == 1:
                    return Node("RotateHalves", (x, cosines, sines), add.outputs, {}, "ortcore")
    return None


@rewrite("ortcore.RotateHalves")
def absorb_head_split(node: Node, context: RewriteContext) -> Node | None:
    """RotateHalves(Transpose(x, [0, 2, 1, 3]), ...) -> one that reads x in place."""
    swap = context.private_producer(node.inputs[0], "Transpose")
    if swap is None or node.attributes or permutation(swap, context) != SWAP_HEADS:
        return None
    inputs = (swap.inputs[0], *node.inputs[1:])
    return dataclasses.replace(node, inputs=inputs, attributes={"swapped": 1})


def _expanded_shape(target: Value | None, context: RewriteContext) -> Sequence[object]:
    """Return Expand's sizes, seeing through the Where(sizes == -1, 1, sizes) of older exports."""
    if where := context.producer(target, "Where"):
        test = context.producer(where.inputs[0], "Equal")
        if test is None or test.inputs[0] is not where.inputs[2]:
            return ()
        sizes = context.contents(where.inputs[2]) or ()
        never_equal = context.contents(test.inputs[1]) == (-1,) * len(sizes) and -1 not in sizes
        return sizes if never_equal else ()
    return context.contents(target) or ()


def _repeated_heads(value: Value | None, context: RewriteContext) -> tuple[Value, int] | None:
    """Return x and n, if `value` is x, of four axes, with each head repeated n times."""
    merge = context.producer(value, "Reshape")
    expand = merge and context.producer(merge.inputs[0], "Expand")
    unsqueeze = expand and context.producer(expand.inputs[0], "Unsqueeze")
    if (
        not merge
        or not expand
        or not unsqueeze
        or context.contents(unsqueeze.inputs[1]) not in [(2,), (-3,)]
    ):
        return None
    shape, target = (
        context.shape(unsqueeze.inputs[0]) or (),
        _expanded_shape(expand.inputs[1], context),
    )
    if len(shape) != 4 or len(target) != 5:
        return None
    (batch, heads, tokens, depth), group = shape, target[2]
    if not isinstance(heads, int) or not isinstance(group, int) or min(heads, group) < 1:
        return None
    if any(to not in (1, size) for to, size in zip([*target[:2], *target[3:]], shape, strict=True)):
        return None
    asked = context.contents(merge.inputs[1]) or ()
    if len(asked) != 4 or asked.count(-1) > 1:
        return None
    copied = () if merge.attributes["allowzero"] else (0,)
    allowed = [(batch, -1, *copied), (heads * group, -1), (tokens, -1), (depth, -1)]
    fits = all(size in choices for size, choices in zip(asked, allowed, strict=True))
    return (unsqueeze.reads[0], group) if fits else None


@rewrite("ortcore.Attention")
def fuse_grouped_attention(node: Node, context: RewriteContext) -> Node | None:
    """Attention(q, repeat(k, n), repeat(v, n)) -> GroupedAttention(q, k, v) with a group of n."""
    k, v = (_repeated_heads(value, context) for value in node.inputs[1:3])
    if node.attributes["head_size"] or k is None or v is None or k[1] != v[1]:
        return None
    inputs = (node.inputs[0], k[0], v[0], *node.inputs[3:])
    attributes = {**node.attributes, "group": k[1]}
    return Node("GroupedAttention", inputs, node.outputs, attributes, "ortcore")


@rewrite("Shape")
def bypass_repeated_heads(node: Node, context: RewriteContext) -> list[Node] | None:
    """Shape(repeat(x, n)) -> Shape(x) * [1, n, 1, 1], so that nothing needs the repeats."""
    found = _repeated_heads(node.inputs[0], context)
    if found is None:
        return None
    build, part = context.builder(node), slice(*map(node.attributes.get, ["start", "end"]))
    build.become("Mul", build.add("Shape", found[0], **node.attributes), [1, found[1], 1, 1][part])
    return build.nodes
