"""Conversions between real numbers, quantised values and packed bits."""

from __future__ import annotations

import numpy as np

from ortcore_providers._graph.element_types import Array, ElementType
from ortcore_providers._graph.graph import Node
from ortcore_providers._operators import check
from ortcore_providers._operators.rule import Family, Resolved, require
from ortcore_providers._operators.symbolic import Shape, may_reach, replaced

FAMILY = Family()
_UINT8 = ElementType.UINT8


@FAMILY.rule("QuantizeLinear", types=[("output_dtype", 2, _UINT8)], partial=True)
@FAMILY.rule("DequantizeLinear", types=[("output_dtype", 1)], partial=True)
@FAMILY.rule("DynamicQuantizeLinear", types=[_UINT8, ElementType.FLOAT, _UINT8])
def quantize(node: Node, x: Shape, *_: Shape | None) -> Resolved:
    return [x, (), ()], None


@FAMILY.rule("DequantizePacked", types=["output_dtype"], partial=True)
def dequantize_packed(node: Node, x: Shape) -> Resolved:
    check.rank(x, 1, "the input")
    return [check.sizes(np.array(node.attributes["shape"]), "the shape")], None


@FAMILY.rule("Pack", types=["output_type"], partial=True)
def pack(node: Node, x: Shape) -> Resolved:
    """Each group of digits is stored as one number, and a row of numbers is padded to a word."""
    attributes = node.attributes
    axis, digits = check.axis(attributes["axis"], len(x)), attributes.get("group_size", 1)
    bits, radix = attributes.get("bits"), attributes.get("radix", 0)
    is_valid = 1 <= bits <= 8 if bits is not None else 2 <= radix <= 256 and 1 <= digits < 63
    require(is_valid, "it needs 1 to 8 bits, or a radix of 2 to 256 and a group_size of 1 to 62")
    width = bits or (radix**digits - 1).bit_length()
    groups, word = (x[axis] + (digits - 1)) // digits, ElementType(attributes["output_type"]).bits
    return [replaced(x, axis, (groups * width + (word - 1)) // word)], axis


@FAMILY.rule("Unpack", types=[_UINT8], host=[1], partial=True)
def unpack(node: Node, x: Shape, count: Array) -> Resolved:
    axis = check.axis(node.attributes["axis"], len(x))
    length = check.scalar(count, "count")
    require(may_reach(length, 0), f"count is {length}, which is negative")
    return [replaced(x, axis, length)], axis
