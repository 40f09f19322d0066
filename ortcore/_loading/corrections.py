"""Where ONNX's inference is wrong, or stricter than the kernels, or runtimes disagree."""

from __future__ import annotations

from collections.abc import Callable

from ortcore._loading.facts import Facts, Sizes, Symbol
from ortcore_providers import Node


def _without_spatial(sizes: Sizes, rank: int) -> Sizes:
    return (*sizes[:2], *(Symbol() for _ in range(rank - 2)))


def _pool(node: Node, facts: Facts, sizes: Sizes) -> Sizes:
    """Disputed: SAME padding with dilations, and a window that is wider than its input."""
    kernel = node.attributes["kernel_shape"]
    dilations = node.attributes.get("dilations") or (1,) * len(kernel)
    extents = (facts.sizes(node.inputs[0]) or ())[2:]
    overhangs = any(
        isinstance(extent, int) and extent <= (width - 1) * dilation and size in (0, 1)
        for extent, width, dilation, size in zip(
            extents, kernel, dilations, sizes[2:], strict=False
        )
    )
    dilated = node.attributes["auto_pad"].startswith("SAME") and set(dilations) != {1}
    return _without_spatial(sizes, len(sizes)) if overhangs or dilated else sizes


def _conv_transpose(node: Node, facts: Facts, sizes: Sizes) -> Sizes:
    """ONNX drops axes for a small output_shape, and adds output_padding on top of SAME."""
    rank = len(facts.sizes(node.inputs[0]) or sizes)
    if len(sizes) != rank or node.attributes["auto_pad"].startswith("SAME"):
        return _without_spatial(sizes, rank)
    return sizes


def _einsum(node: Node, facts: Facts, sizes: Sizes) -> Sizes:
    """ONNX takes a label's first size, though that may be 1 and broadcast."""
    return tuple(size if isinstance(size, int) and size != 1 else Symbol() for size in sizes)


def _slice(node: Node, facts: Facts, sizes: Sizes) -> Sizes:
    """Going backwards, onnxruntime reads the largest integer as "to the start", and ONNX not."""
    if node.input(4) is None or min(facts.integers(node.input(4)) or (-1,)) > 0:
        return sizes
    return tuple(size or Symbol() for size in sizes)


def _may_have_placeholder(node: Node, facts: Facts) -> bool:
    """Whether an input of a Concat may have no length along the axis, and so any other sizes."""
    axis, shapes = node.attributes["axis"], [facts.sizes(value) or () for value in node.inputs]
    lengths = [shape[axis] for shape in shapes if -len(shape) <= axis < len(shape)]
    return any(isinstance(length, Symbol) or length == 0 for length in lengths)


def _has_matrix_for_list(node: Node, facts: Facts) -> bool:
    return len(facts.sizes(node.inputs[-1]) or ()) > 1


def _reduces_scalar(node: Node, facts: Facts) -> bool:
    return facts.sizes(node.inputs[0]) == ()


_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"

TOLERATED: dict[str, Callable[[Node, Facts], bool]] = {
    **{f"Reduce{name}": _reduces_scalar for name in _REDUCTIONS.split()},
    "Concat": _may_have_placeholder,
    "ConstantOfShape": _has_matrix_for_list,
    "Expand": _has_matrix_for_list,
}
"""Says whether a kernel may run a node although ONNX refuses its shapes."""

OVERRULED = frozenset({"Concat", "PRelu"})
"""ONNX's shapes for these hold only for the operands that it allows. `SHAPE_RULES` replace them."""

CORRECTIONS: dict[str, Callable[[Node, Facts, Sizes], Sizes]] = {
    "AveragePool": _pool,
    "ConvTranspose": _conv_transpose,
    "Einsum": _einsum,
    "LpPool": _pool,
    "MaxPool": _pool,
    "Slice": _slice,
}
