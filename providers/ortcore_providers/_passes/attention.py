"""Fuses scaled dot-product attention into `ortcore.Attention`, which docs/contract.md specifies."""

from __future__ import annotations

import math

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._operators.symbolic import Sizes, static
from ortcore_providers._passes.driver import Replacement, RewriteContext, rewrite
from ortcore_providers._passes.matching import SWAP_HEADS, permutation

_TYPES = (ElementType.FLOAT, ElementType.FLOAT16, ElementType.BFLOAT16)


@rewrite("MatMul")
def fuse_attention(node: Node, context: RewriteContext) -> Replacement:
    """MatMul(Softmax(MatMul(Q, Kt) * scale + mask), V) -> Attention(Q, K, V, mask).

    The scale may also be a divisor, or be applied to Q and K first. The mask may be absent, or
    be added in two parts, such as a bias for positions and one for padding, which are then summed
    first. The weights may go through Where(IsNaN(w), 0, w).
    """
    weights, v = node.inputs
    softmax, zero_nan = _softmax(weights, context)
    scores = None if softmax is None else _scores(softmax.inputs[0], context)
    if softmax is None or scores is None:
        return None
    matmul, scale, masks = scores
    q, q_scale = _unscaled(matmul.inputs[0], context)
    transposed, k_scale = _unscaled(matmul.inputs[1], context)
    scale *= q_scale * k_scale
    shapes = [context.shape(value) or () for value in (q, transposed, v)]
    rank = len(shapes[0])
    if transposed is None or rank not in (3, 4) or any(len(shape) != rank for shape in shapes):
        return "Q, K and V are not known to be all of rank 3 or all of rank 4"
    if softmax.attributes["axis"] not in (-1, rank - 1):
        return "the Softmax is not over the keys"
    if transposed.element_type not in _TYPES or not 1e-30 < scale < 1e30:
        return "the element type or the scale is unusual"
    if not all(_mask_fits(context.shape(mask), shapes[0], shapes[1]) for mask in masks):
        return "the mask is not known to fit the scores"
    head_sizes = static([shapes[0][-1], shapes[2][-1]]) if rank == 3 else (0, 0)
    if head_sizes is None or (rank == 3 and 0 in head_sizes):
        return "the size of the single head is not known"

    build = context.builder(node)
    # If K is itself a Transpose, as it usually is, the two merge.
    k = build.add("Transpose", transposed, perm=(*range(rank - 2), rank - 1, rank - 2))
    mask = build.add("Add", *masks) if len(masks) == 2 else next(iter(masks), None)
    if masks and rank == max(len(context.shape(part) or ()) for part in masks) == 3:
        mask = build.add("Unsqueeze", mask, [1])
    attributes = {
        "scale": scale,
        "zero_nan": int(zero_nan),
        "head_size": head_sizes[0],
        "value_head_size": head_sizes[1],
    }
    build.become("ortcore.Attention", q, k, v, mask, **attributes)
    return build.nodes


@rewrite("Transpose")
def absorb_head_transposes(merge: Node, context: RewriteContext) -> Replacement:
    """Swap(Attention(Swap(q), Swap(k), Swap(v))) -> Attention on tensors with joined heads.

    Swap exchanges the head and sequence axes. The Reshapes that this rule adds cancel those with
    which the model splits and joins its heads, wherever that can be proved.
    """
    attention = context.private_producer(merge.inputs[0], "ortcore.Attention")
    if attention is None or permutation(merge, context) != SWAP_HEADS:
        return None
    build, operands, head_sizes = context.builder(merge), [], []
    for value in attention.inputs[:3]:
        split = context.producer(value, "Transpose")
        if split is None or permutation(split, context) != SWAP_HEADS:
            return "Q, K or V does not come straight from splitting heads"
        source = split.reads[0]
        heads, size = (context.shape(source) or (None, None))[-2:]
        if not isinstance(size, int) or size == 0:
            return "the size of a head is not known"
        width = heads * size if isinstance(heads, int) and heads else -1
        operands.append(build.add("Reshape", source, [0, 0, width], allowzero=0))
        head_sizes.append(size)
    if head_sizes[0] != head_sizes[1]:
        return "the heads of Q and K differ in size"
    sizes = {"head_size": head_sizes[0], "value_head_size": head_sizes[2]}
    heads = (context.shape(merge.outputs[0]) or (None,) * 4)[2]
    shape = [0, 0, heads if isinstance(heads, int) and heads else -1, head_sizes[2]]
    attributes = {**attention.attributes, **sizes}
    joined = build.add("ortcore.Attention", *operands, *attention.inputs[3:], **attributes)
    build.become("Reshape", joined, shape, allowzero=0)
    return build.nodes


def _softmax(weights: Value | None, context: RewriteContext) -> tuple[Node | None, bool]:
    """Return the Softmax that makes the weights, and whether its NaNs are replaced with 0."""
    where = context.private_producer(weights, "Where")
    if where is None:
        return context.private_producer(weights, "Softmax"), False
    condition, zero, raw = where.inputs
    test = context.private_producer(condition, "IsNaN")
    if test is None or test.inputs[0] is not raw or context.scalar(zero, raw) != 0:
        return None, False
    return context.producer(raw, "Softmax") if context.readers(raw) == 2 else None, True


def _scores(
    value: Value | None, context: RewriteContext, max_masks: int = 2
) -> tuple[Node, float, tuple[Value, ...]] | None:
    """Return the MatMul, the scale and the masks, from MatMul * scale + mask + mask."""
    unscaled, scale = _unscaled(value, context)
    if matmul := context.private_producer(unscaled, "MatMul"):
        return matmul, scale, ()
    add = context.private_producer(value, "Add")
    if add is None or len(add.reads) != 2 or not max_masks:
        return None
    for limit in range(max_masks):  # A mask may be a MatMul too, so the nearest one is taken.
        for rest, mask in (add.reads, add.reads[::-1]):
            if found := _scores(rest, context, limit):
                return found[0], found[1], (*found[2], mask)
    return None


def _unscaled(value: Value | None, context: RewriteContext) -> tuple[Value | None, float]:
    """Return x and c, from x * c or x / (1 / c)."""
    node = context.private_producer(value, "Mul", "Div")
    if node is not None:
        a, b = node.inputs
        if (factor := context.scalar(b, a)) and math.isfinite(factor):
            return a, factor if node.op_type == "Mul" else 1 / factor
        if node.op_type == "Mul" and (factor := context.scalar(a, b)):
            return b, factor
    return value, 1.0


def _mask_fits(mask: Sizes | None, q: Sizes, transposed: Sizes) -> bool:
    """Whether the mask adds no axis to the scores, and is not known to enlarge their last two."""
    if mask is None or len(mask) > len(q):
        return False
    pairs = zip((transposed[-1], q[-2]), reversed(mask), strict=False)
    return not any(size == 1 and isinstance(wide, int) and wide != 1 for size, wide in pairs)
