"""Shapes of first outputs, where ONNX's inference gives up on operands that are partly known."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable

import numpy as np

from ortcore._loading.facts import Facts, Size, Sizes, Symbol
from ortcore_providers import Node
from ortcore_providers._operators.symbolic import concatenated


def _as_size(element: Size | None) -> Size:
    return Symbol() if element is None or (isinstance(element, int) and element < 0) else element


def _reshape(node: Node, facts: Facts) -> Sizes | None:
    source, target = facts.sizes(node.inputs[0]), facts.elements(node.inputs[1])
    if target is None:
        return None
    sizes: list[Size] = []
    for axis, element in enumerate(target):
        copied = source[axis] if source is not None and axis < len(source) else None
        if node.attributes["allowzero"]:
            sizes.append(_as_size(element))
        elif element == 0:
            sizes.append(_as_size(copied))
        elif isinstance(element, Symbol) and element is not copied:
            sizes.append(Symbol(element.name))  # Should it be 0, it means another size.
        else:
            sizes.append(_as_size(element))
    if source is not None and target.count(-1) == 1:
        axis = target.index(-1)
        sizes[axis] = _quotient(source, (*sizes[:axis], *sizes[axis + 1 :]))
    return tuple(sizes)


def _quotient(dividend: Sizes, divisor: Sizes) -> Size:
    above, below = (Counter(s for s in x if isinstance(s, Symbol)) for x in (dividend, divisor))
    top, bottom = (math.prod(s for s in x if isinstance(s, int)) for x in (dividend, divisor))
    if below - above or not bottom or top % bottom or top >= 2**63:
        return Symbol()
    left = list((above - below).elements())
    if not left:
        return top // bottom
    return left[0] if len(left) == 1 and top == bottom else Symbol()


def _constant_of_shape(node: Node, facts: Facts) -> Sizes | None:
    target = facts.elements(node.inputs[0])
    return None if target is None else tuple(map(_as_size, target))


def _expand(node: Node, facts: Facts) -> Sizes | None:
    source, elements = facts.sizes(node.inputs[0]), facts.elements(node.inputs[1])
    if source is None or elements is None:
        return None
    return _broadcast_shapes(source, tuple(map(_as_size, elements)))


def _prelu(node: Node, facts: Facts) -> Sizes | None:
    """The slope may stretch the input, as in onnxruntime."""
    x, slope = map(facts.sizes, node.inputs)
    return None if x is None or slope is None else _broadcast_shapes(x, slope)


def _concat(node: Node, facts: Facts) -> Sizes | None:
    shapes = [sizes for value in node.inputs if (sizes := facts.sizes(value)) is not None]
    axis, ranks = node.attributes["axis"], set(map(len, shapes))
    if len(shapes) < len(node.inputs) or len(ranks) > 1 or not -min(ranks) <= axis < min(ranks):
        return None
    joined = concatenated(shapes, axis)
    return tuple(Symbol() if s is None or (type(s) is int and s >= 2**63) else s for s in joined)


def _broadcast_shapes(a: Sizes, b: Sizes) -> Sizes:
    rank = max(len(a), len(b))
    return tuple(map(_broadcast, *((1,) * (rank - len(sizes)) + sizes for sizes in (a, b))))


def _broadcast(a: Size, b: Size) -> Size:
    if a == 1 or b == 1:
        return b if a == 1 else a
    if isinstance(a, int) or a is b:
        return a
    return b if isinstance(b, int) else Symbol()


def _slice(node: Node, facts: Facts) -> Sizes | None:
    """Axes that are not sliced keep their size, whatever the bounds."""
    source, starts = facts.sizes(node.inputs[0]), facts.elements(node.inputs[1])
    axes = facts.integers(node.input(3))
    if node.input(3) is None and starts is not None:
        axes = tuple(range(len(starts)))
    if not source or axes is None:
        return None
    sliced = {axis % len(source) for axis in axes}
    return tuple(Symbol() if axis in sliced else size for axis, size in enumerate(source))


def _range(node: Node, facts: Facts) -> Sizes | None:
    start, limit, delta = map(facts.elements, node.inputs)
    if start == (0,) and delta == (1,) and limit and isinstance(limit[0], Symbol):
        return (limit[0],)
    return None


def _resize(node: Node, facts: Facts) -> Sizes | None:
    source, scales = facts.sizes(node.inputs[0]), node.input(2)
    if not source or node.attributes["keep_aspect_ratio_policy"] != "stretch":
        return None
    axes = [axis % len(source) for axis in node.attributes.get("axes") or range(len(source))]
    resized: list[Size] = [Symbol() for _ in axes]
    if (target := facts.elements(node.input(3))) and len(target) == len(axes):
        resized = list(map(_as_size, target))
    elif scales and scales.constant and scales.shape == (len(axes),):
        if node.attributes["coordinate_transformation_mode"] == "tf_crop_and_resize":
            return None
        resized = list(map(_scaled, (source[axis] for axis in axes), scales.constant.numpy()))
    by_axis = dict(zip(axes, resized, strict=True))
    return tuple(by_axis.get(axis, size) for axis, size in enumerate(source))


def _scaled(size: Size, scale: np.float32) -> Size:
    """Runtimes multiply in single or double precision, so a size is known only if both agree."""
    if scale == 1:
        return size
    if isinstance(size, int) and 0 < size * float(scale) < 2**24:
        single, double = int(np.float32(size) * scale), int(size * float(scale))
        return single if single == double else Symbol()
    return Symbol()


def _attention(node: Node, facts: Facts) -> Sizes | None:
    query, value = facts.sizes(node.inputs[0]), facts.sizes(node.inputs[2])
    if query is None or value is None or len(query) != len(value) or len(query) not in (3, 4):
        return None
    width = value[-1]
    if len(query) == 3:
        heads, kv_heads = (node.attributes.get(f"{key}_num_heads", 0) for key in ("q", "kv"))
        known = isinstance(width, int) and min(heads, kv_heads) > 0 and width * heads < 2**63
        width = width // kv_heads * heads if known else Symbol()
    return (*query[:-1], width)


def _like_input(node: Node, facts: Facts) -> Sizes | None:
    return facts.sizes(node.inputs[0])


SHAPE_RULES: dict[str, Callable[[Node, Facts], Sizes | None]] = {
    "Attention": _attention,
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "PRelu": _prelu,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "ai.onnx.ml.Imputer": _like_input,
    "ai.onnx.ml.Normalizer": _like_input,
    "ai.onnx.ml.Scaler": _like_input,
}
