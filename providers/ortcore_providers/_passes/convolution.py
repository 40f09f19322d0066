"""Folds what surrounds a convolution into its weights, bias and pads."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ortcore_providers._contract.roles import Declined
from ortcore_providers._graph.builder import DerivedConstant
from ortcore_providers._graph.constant import Constant
from ortcore_providers._graph.element_types import Array, ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._passes.driver import Replacement, Rewrite, RewriteContext, rewrite
from ortcore_providers._passes.matching import operand_orders

_MAX_FOLDS = 8  # Keeps the rewriting of a long chain linear.
_MAX_PAD = 2**16
# The bounds on the largest folded weight, of which the upper also holds for the bias. In the wide
# types it uses half of float32's exponents, which leaves the other half to the inputs. Kernels
# accumulate float16 in float32, so there it only has to be a normal, finite number.
_WIDE_RANGE = (0.0, 2.0**64)
_FLOAT16_RANGE = (2.0**-14, 65504.0)


@dataclass(eq=False, repr=False)
class _Fold:
    """An Add, Sub, Mul, Div or BatchNormalization, whose constants are scalar or per channel."""

    op_type: str
    constants: tuple[Value, ...]
    epsilon: float = 0.0

    @property
    def scales(self) -> bool:
        return self.op_type not in ("Add", "Sub")


class _Folded(DerivedConstant):
    """Weights or a bias with folds applied.

    A further fold starts again from `original`, so that the result is rounded only once.
    """

    __slots__ = ("folds", "original")

    def __init__(
        self,
        element_type: ElementType,
        shape: Sequence[int],
        compute: Callable[..., Array],
        original: Value | None,
        folds: Sequence[_Fold],
        description: str,
    ) -> None:
        sources = [*filter(None, [original]), *(v for fold in folds for v in fold.constants)]
        steps = "".join(f", then {fold.op_type}({fold.epsilon!r})" for fold in folds)
        super().__init__(element_type, shape, compute, sources, description + steps)
        self.original, self.folds = original, folds


def fold_into_convolution(element_types: Collection[ElementType]) -> Rewrite:
    """Make the rule that folds scales and shifts into a Conv or ConvTranspose of these types.

    It folds BatchNormalization, and Add, Sub, Mul and Div by a constant that is scalar or per
    channel, into constant weights and a bias. Both become a `DerivedConstant` with a recipe. It
    declines if they could overflow, or if float16 weights would all be subnormal.
    """

    @rewrite("BatchNormalization", "Add", "Sub", "Mul", "Div")
    def fold_scale_or_shift(node: Node, context: RewriteContext) -> Replacement:
        is_norm = node.op_type == "BatchNormalization"
        for result, *constants in [node.inputs] if is_norm else operand_orders(node):
            conv = context.private_producer(result, "Conv", "ConvTranspose")
            weights = conv and _constant(conv.inputs[1])
            if not conv or not weights or weights.element_type not in element_types:
                continue
            channels = _output_channels(conv, weights.shape)
            if not channels or (conv.input(2) and not _is_vector(conv.input(2), channels)):
                continue
            if is_norm:
                infers = not node.attributes["training_mode"] and len(node.outputs) == 1
                fits = infers and all(_is_vector(value, channels) for value in constants)
            else:
                fits = _is_per_channel(constants[0], channels, len(weights.shape))
            if fits:
                epsilon = node.attributes.get("epsilon", 0.0)
                fold = _Fold(node.op_type, tuple(filter(None, constants)), epsilon)
                return _with_fold(conv, weights, fold, node.writes[0], context)
        return None

    return fold_scale_or_shift


def _constant(value: Value | None) -> Constant | None:
    return None if value is None else value.constant


def _output_channels(conv: Node, shape: Sequence[int]) -> int:
    """Return the number of output channels, or 0 if the weights' `shape` is not valid."""
    groups: int = conv.attributes["group"]
    if len(shape) < 3 or 0 in shape or groups < 1 or shape[0] % groups:
        return 0
    return shape[1] * groups if conv.op_type == "ConvTranspose" else shape[0]


def _is_vector(value: Value | None, length: int) -> bool:
    return (constant := _constant(value)) is not None and constant.shape == (length,)


def _is_per_channel(value: Value | None, channels: int, rank: int) -> bool:
    if (constant := _constant(value)) is None or len(constant.shape) > rank:
        return False
    shape = (1,) * (rank - len(constant.shape)) + constant.shape
    return shape[1] in (1, channels) and math.prod(shape) == shape[1]


def _unfolded(value: Value | None) -> tuple[Value | None, Sequence[_Fold]]:
    """Return the model's own weights or bias, and the folds that have been applied to it."""
    constant = _constant(value)
    return (constant.original, constant.folds) if isinstance(constant, _Folded) else (value, ())


def _with_fold(
    conv: Node, weights: Constant, fold: _Fold, y: Value, context: RewriteContext
) -> Node | Declined:
    x, new_weights = conv.inputs[:2]
    element_type, channels = weights.element_type, _output_channels(conv, weights.shape)
    low, high = _FLOAT16_RANGE if element_type is ElementType.FLOAT16 else _WIDE_RANGE
    bias, folds = _unfolded(conv.input(2))
    folds = (*folds, fold)
    if len(folds) > _MAX_FOLDS:
        return f"the convolution already has {_MAX_FOLDS} folds"

    def shifted(*arrays: Array) -> Array:
        start, *constants = arrays if bias else (np.zeros(channels), *arrays)
        return _apply(folds, constants, start.astype(np.float64), shift=True)

    description = f"{channels} {'biases' if bias else 'zeros'}"
    new_bias = _Folded(element_type, (channels,), shifted, bias, folds, description)
    if not np.abs(shifted(*map(_read, new_bias.sources))).max() <= high:
        return "the folded bias could overflow"
    if fold.scales:
        scaled = _scaled_weights(conv, weights, fold)
        original, *constants = scaled.sources
        gains = _apply(scaled.folds, list(map(_read, constants)), np.ones(1), shift=False)
        gain = float(np.abs(gains).max())
        if low or not gain <= 1:  # Otherwise there is no need to read the weights.
            filters = _read(original)
            largest = max(float(filters.max()), -float(filters.min()))
            if not low <= gain * largest <= gain * max(largest, 1.0) <= high:
                return f"the folded weights would be out of range for {element_type}"
        new_weights = scaled.named(context.new_value(original).name)
    inputs = x, new_weights, new_bias.named(context.new_value(y).name)
    return replace(conv, inputs=inputs, outputs=(y,))


def _scaled_weights(conv: Node, weights: Constant, fold: _Fold) -> _Folded:
    original, folds = _unfolded(conv.inputs[1])
    folds, groups = (*folds, fold), conv.attributes["group"]
    # The axis of `grouped` that has the output channels.
    axis = 2 if conv.op_type == "ConvTranspose" else 1
    dtype: type[np.floating] = (
        np.float64 if weights.element_type is ElementType.DOUBLE else np.float32
    )

    def scaled(filters: Array, *constants: Array) -> Array:
        grouped = filters.reshape(groups, len(filters) // groups, filters.shape[1], -1)
        gains = _apply(folds, constants, np.ones(groups * grouped.shape[axis]), shift=False)
        factors = np.expand_dims(gains.reshape(groups, -1), (3 - axis, 3)).astype(dtype)
        return np.reshape(grouped.astype(dtype, copy=False) * factors, filters.shape)

    description = f"{conv.op_type} filters in {groups} groups"
    return _Folded(weights.element_type, weights.shape, scaled, original, folds, description)


def _read(value: Value) -> Array:
    assert value.constant is not None
    return value.constant.numpy()


def _apply(folds: Sequence[_Fold], arrays: Sequence[Array], y: Array, shift: bool) -> Array:
    """Apply the folds, whose constants are `arrays`, to one number for each channel.

    Without `shift`, only their scaling is applied, and they must all be ones that scale.
    """
    remaining = (array.astype(np.float64).ravel() for array in arrays)
    with np.errstate(all="ignore"):
        for fold in folds:
            match fold.op_type, [next(remaining) for _ in fold.constants]:
                case "Add", [term]:
                    y = y + term
                case "Sub", [term]:
                    y = y - term
                case "Mul", [factor]:
                    y = y * factor
                case "Div", [divisor]:
                    y = y / divisor
                case _, [gain, bias, mean, variance]:
                    scale = gain / np.sqrt(variance + fold.epsilon)
                    y = (y - mean) * scale + bias if shift else y * scale
    return y


@rewrite("Conv")
def absorb_padding(conv: Node, context: RewriteContext) -> Node | None:
    """Conv(Pad(x)) -> Conv(x) with larger pads, if the Pad puts zeros around the spatial axes."""
    pad, attributes = context.producer(conv.inputs[0], "Pad"), conv.attributes
    if pad is None or pad.attributes["mode"] != "constant" or pad.input(3) is not None:
        return None
    rank = len(context.shape(conv.inputs[1]) or ())
    if rank < 3 or attributes["auto_pad"] not in ("NOTSET", "VALID"):
        return None
    if (fill := pad.input(2)) is not None and context.scalar(fill, pad.inputs[0]) != 0:
        return None
    given = context.contents(pad.input(1)) or ()
    widths = [width for width in given if isinstance(width, int) and 0 <= width < _MAX_PAD]
    old = attributes.get("pads") or (0,) * (2 * rank - 4)
    if attributes["auto_pad"] == "VALID" and any(old):
        return None
    if not len(widths) == len(given) == len(old) + 4 == 2 * rank or min(old) < 0:
        return None
    if any(widths[:2] + widths[rank : rank + 2]):
        return None
    pads = tuple(a + b for a, b in zip(old, widths[2:rank] + widths[rank + 2 :], strict=True))
    attributes = {**attributes, "pads": pads, "auto_pad": "NOTSET"}
    return replace(conv, inputs=(pad.inputs[0], *conv.inputs[1:]), attributes=attributes)
