"""Folds float16 arithmetic in float32, as the CPU runs it, so that folding adds no overflow."""

from __future__ import annotations

import dataclasses

import numpy as np

from ortcore_providers import Array, Constant, DerivedConstant, ElementType, Node, TensorType, Value
from ortcore_providers._for_core import MOVEMENT

_DEPEND_ON_THE_TYPE = ("BitCast", "ConstantOfShape", "EyeLike", "IsInf")


class UnroundedConstants:
    """Remembers the float32 results behind folded float16 constants, for the next fold to read."""

    def __init__(self) -> None:
        self._unrounded: dict[Constant, Constant] = {}

    def widen(self, node: Node) -> Node:
        """Return a node of constants in float32, or the node itself if that would gain nothing."""
        if node.op_type in _DEPEND_ON_THE_TYPE:
            return node
        computes = node.op_type not in MOVEMENT and any(map(_is_float16, node.writes))
        if not computes and not any(value.constant in self._unrounded for value in node.reads):
            return node
        attributes = node.attributes
        if attributes.get("to") == ElementType.FLOAT16:
            if node.reads[0].element_type is ElementType.DOUBLE:
                return dataclasses.replace(node, attributes={"to": int(ElementType.DOUBLE)})
            attributes = {**attributes, "to": int(ElementType.FLOAT)}
        wide = {value: self._widen(value) for value in node.reads + node.writes}
        inputs = tuple(value and wide[value] for value in node.inputs)
        outputs = tuple(value and wide[value] for value in node.outputs)
        return dataclasses.replace(node, inputs=inputs, outputs=outputs, attributes=attributes)

    def rounded(self, node: Node, output: Value | None, result: Array) -> Constant | None:
        """Return the constant for one of a node's outputs, or None if float16 cannot hold it."""
        # A view would keep the whole of its source in memory.
        if output is None or not _is_float16(output) or result.dtype == np.float16:
            return Constant.from_numpy(result.copy())
        if not fits_float16(result):
            return None
        constant = Constant.from_numpy(result.astype(np.float16))
        if node.op_type != "Cast":
            self._unrounded[constant] = Constant.from_numpy(result.copy())
        return constant

    def _widen(self, value: Value) -> Value:
        if not _is_float16(value):
            return value
        wide = None
        if narrow := value.constant:
            wide = self._unrounded.get(narrow) or DerivedConstant(
                ElementType.FLOAT, narrow.shape, np.asarray, [value]
            )
        return Value(value.name, TensorType(ElementType.FLOAT, value.shape), wide)


def fits_float16(array: Array) -> bool:
    """Whether rounding makes no finite element infinite, and does not leave only zeros."""
    largest = np.abs(array).max(initial=0, where=np.isfinite(array))
    with np.errstate(all="ignore"):
        return bool(largest == 0 or 0 < np.float16(largest) < np.inf)


def _is_float16(value: Value) -> bool:
    return value.element_type is ElementType.FLOAT16
