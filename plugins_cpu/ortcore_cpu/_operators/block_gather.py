"""GatherBlockQuantized, which dequantises only what it gathers."""

from __future__ import annotations

import numpy as np

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._table import operator
from ortcore_cpu._types import FLOAT32
from ortcore_providers import ElementType, Node

_INTEGER_TYPES = ElementType.UINT8, ElementType.UINT4, ElementType.INT4
_FLOAT_TYPES = (
    ElementType.FLOAT8E4M3FN,
    ElementType.FLOAT8E4M3FNUZ,
    ElementType.FLOAT8E5M2,
    ElementType.FLOAT8E5M2FNUZ,
    ElementType.FLOAT4E2M1,
)


def _guard(node: Node) -> str | None:
    stored, bits = node.reads[0].element_type, node.attributes.get("bits", 4)
    if stored not in (accepted := _INTEGER_TYPES + _FLOAT_TYPES):
        return f"the data is {stored}, and the CPU kernel takes {', '.join(map(str, accepted))}"
    if stored in _FLOAT_TYPES and node.input(3):
        return f"{stored} data takes no zero points"
    if stored is ElementType.UINT8 and bits not in (2, 4, 8):
        return f"bits is {bits} where 2, 4 or 8 was expected"
    return None


@operator(
    "com.microsoft.GatherBlockQuantized", types=FLOAT32, typed_input=2, widen=True, guard=_guard
)
def gather_blocks(node: Node, emit: Emitter) -> None:
    stored = node.reads[0].element_type
    assert stored is not None
    # uint8 data packs values of `bits` bits, whose zero point defaults to the middle of the range.
    is_packed = stored is ElementType.UINT8
    bits = node.attributes.get("bits", 4) if is_packed else stored.bits
    attributes = {
        **node.attributes,
        "bits": bits,
        "levels": np.arange(2**bits, dtype=np.uint8).view(stored.dtype).astype(float).tolist(),
        "default_zero": 2 ** (bits - 1) if is_packed else 0,
        "is_float": int(stored in _FLOAT_TYPES),
    }
    emit.step("GatherBlockQuantized", node.inputs, node.outputs, attributes)
