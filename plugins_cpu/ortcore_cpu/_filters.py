"""A convolution's constant weights and bias, with what follows it folded in, packed at load."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortcore_cpu import _native
from ortcore_cpu._lowering import Emitter
from ortcore_providers import Array, ElementType, Value

_LAYOUT_VERSION = 3  # Names cached filters, so raise it whenever math/filters.cpp packs otherwise.
_SHIFTS = ("Add", "Sub")
_LARGEST = 2.0**64  # Half of float32's exponents, which leaves the other half to the inputs.


@dataclass(frozen=True, slots=True)
class Fold:
    """An operator that scales or shifts each channel by constants, of one element or one each."""

    op_type: str
    """Add, Sub, Mul, Div or BatchNormalization."""
    constants: tuple[Value, ...]
    epsilon: float = 0.0

    def __str__(self) -> str:
        return f"{self.op_type}({self.epsilon!r})" if self.epsilon else self.op_type


def packed_weights(
    weights: Value, folds: Sequence[Fold], settings: Mapping[str, Any], emit: Emitter
) -> Value:
    """`settings` are those of the helper `pack_filters`, and name all that the layout needs."""
    folds = [fold for fold in folds if fold.op_type not in _SHIFTS]
    groups, threads = settings["group"], emit.context.threads

    def pack(sources: Sequence[Array], target: Array) -> None:
        filters = sources[0]
        if folds:
            grouped = filters.reshape(groups, len(filters) // groups, filters.shape[1], -1)
            axis = 2 if settings["transposed"] else 1
            scale = _apply(folds, sources[1:], np.ones(groups * grouped.shape[axis]), shift=False)
            factors = np.expand_dims(scale.reshape(groups, -1), (3 - axis, 3))
            with np.errstate(all="ignore"):
                filters = grouped * factors.astype(np.float32)
        filters = np.require(filters, requirements=["C", "ALIGNED"])
        _native.call_helper("pack_filters", [filters, target], {**settings, "threads": threads})

    isa = _native.instruction_set()
    layout = f"filters v{_LAYOUT_VERSION} for {isa} {dict(settings)}{_names(folds)}"
    nbytes = _native.call_helper("pack_filters", [], settings)
    return emit.packed([weights, *_constants(folds)], layout, nbytes, pack, ElementType.FLOAT)


def folded_bias(bias: Value | None, folds: Sequence[Fold], channels: int, emit: Emitter) -> Value:
    given = [] if bias is None else [bias]

    def pack(sources: Sequence[Array], target: Array) -> None:
        start = sources[0].astype(np.float64) if given else np.zeros(channels)
        with np.errstate(all="ignore"):
            target.view(np.float32)[:] = _apply(folds, sources[len(given) :], start, shift=True)

    layout = f"{channels} {'biases' if given else 'zeros'}{_names(folds)}"
    return emit.packed(given + _constants(folds), layout, 4 * channels, pack, ElementType.FLOAT)


def stays_in_range(weights: Value, bias: Value | None, folds: Sequence[Fold]) -> bool:
    """Whether folding leaves weights and a bias that are well within float32's range.

    Otherwise their products could overflow, and give NaN where the graph does not.
    """
    arrays = [_read(value) for value in _constants(folds)]
    start = np.zeros(1) if bias is None else _read(bias).astype(np.float64)
    if not np.abs(_apply(folds, arrays, start, shift=True)).max() <= _LARGEST:
        return False
    if folds[-1].op_type in _SHIFTS:
        return True
    gain = float(np.abs(_apply(folds, arrays, np.ones(1), shift=False)).max())
    if gain <= 1:  # Spares reading the weights.
        return True
    filters = _read(weights)
    return gain * max(float(filters.max()), -float(filters.min()), 1.0) <= _LARGEST


def _read(value: Value) -> Array:
    assert value.constant is not None
    return value.constant.numpy()


def _constants(folds: Sequence[Fold]) -> list[Value]:
    return [value for fold in folds for value in fold.constants]


def _names(folds: Sequence[Fold]) -> str:
    return "".join(f", then {fold}" for fold in folds)


def _apply(folds: Sequence[Fold], arrays: Sequence[Array], y: Array, shift: bool) -> Array:
    """Apply the folds, whose constants are `arrays`, to a number for each channel."""
    remaining = (array.astype(np.float64).ravel() for array in arrays)
    with np.errstate(all="ignore"):
        for fold in folds:
            match fold.op_type, [next(remaining) for _ in fold.constants]:
                case "Add", [term]:
                    y = y + term if shift else y
                case "Sub", [term]:
                    y = y - term if shift else y
                case "Mul", [factor]:
                    y = y * factor
                case "Div", [divisor]:
                    y = y / divisor
                case _, [gain, bias, mean, variance]:
                    scale = gain / np.sqrt(variance + fold.epsilon)
                    y = (y - mean) * scale + bias if shift else y * scale
    return y
