"""Matmuls with weights that stay quantised in blocks, and what fuses with them.

MatMulNBits and MatMulBnb4 become the node `ortcore_cpu.BlockLinear`:

    y = activation(x @ weights + bias + residual)

Its inputs are x, the residual, and then the weights, bias, scales and zero points of each matrix.
Only a node with one matrix has a residual. Several matrices have an output each, unless the node is
`gated`. It then has two, and computes `activation(first result) * second result`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ortcore_cpu import _native
from ortcore_cpu._bfloat16 import fit_bfloat16
from ortcore_cpu._epilogues import ACTIVATIONS, activation_attributes, projection_rule
from ortcore_cpu._lowering import Emitter
from ortcore_cpu._operators.matmul import addend_input
from ortcore_cpu._quantized import unpack_values
from ortcore_cpu._table import operator
from ortcore_cpu._types import FLOAT32
from ortcore_providers import (
    Array,
    ElementType,
    Epilogue,
    Node,
    RewriteContext,
    Value,
    rewrite,
)

_BLOCK_LINEAR = "ortcore_cpu.BlockLinear"
_RESIDUAL, _WEIGHTS, _SCALES = 1, 2, 4  # The positions of its inputs, which start like Linear's.
_INPUTS_PER_MATRIX = 4


@dataclasses.dataclass(frozen=True)
class Blocks:
    """How a matrix is quantised. Its operands have one row for each column of the result."""

    depth: int
    columns: int
    bits: int
    size: int

    @property
    def count(self) -> int:
        return -(-self.depth // self.size)

    @property
    def row_nbytes(self) -> int:
        return self.count * self.size * self.bits // 8

    def floats(self, values: Array) -> Array:
        """Read scales or zero points as float32. uint8 ones are packed like the weights."""
        if values.dtype == np.uint8:
            rows = values.reshape(self.columns, -(-self.count * self.bits // 8))
            values = unpack_values(rows, self.bits)[:, : self.count]
        return np.require(values, np.float32, ["C", "ALIGNED"]).reshape(self.columns, self.count)

    def matmul(
        self,
        x: Value | None,
        matrix: tuple[Value | None, Value | None, Value | None, Value | None],
        outputs: tuple[Value | None, ...],
        *,
        allows_int8: bool = False,
        levels: tuple[float, ...] = (),
    ) -> Node:
        """Make a BlockLinear node. `matrix` is the weights, bias, scales and zero points.

        With `levels`, each 4-bit weight is an index into those 16 numbers.
        """
        zeros = matrix[3]
        # bfloat16 holds every integer zero point exactly.
        zero_bits = 0 if zeros is None else 16 if zeros.element_type is ElementType.UINT8 else 32
        attributes = {
            "depth": self.depth,
            "columns": (self.columns,),
            "bits": self.bits,
            "block_size": self.size,
            "zero_bits": zero_bits,
            "allows_int8": int(allows_int8),
            "levels": levels or None,
        }
        return Node("BlockLinear", (x, None, *matrix), outputs, attributes, "ortcore_cpu")


@operator(_BLOCK_LINEAR, types=FLOAT32)
def lower_block_linear(node: Node, emit: Emitter) -> None:
    given = node.attributes
    all_scales = node.inputs[_SCALES::_INPUTS_PER_MATRIX]
    # The scales of a model that was trained in bfloat16 often fit it. That saves a tenth of the
    # bytes that decoding reads.
    narrow = all(
        scales and scales.constant is not None and scales.element_type is ElementType.FLOAT
        for scales in all_scales
    ) and fit_bfloat16(all_scales, emit, smallest_size=1)
    layout = {
        "format": "lookup4" if given["levels"] else f"int{given['bits']}",
        "block_size": given["block_size"],
        "scale_bits": 16 if narrow else 32,
        "zero_bits": given["zero_bits"],
    }
    inputs, are_constant = list(node.inputs[:_WEIGHTS]), True
    for index, columns in enumerate(given["columns"]):
        first = _WEIGHTS + _INPUTS_PER_MATRIX * index
        weights, bias, scales, zeros = node.inputs[first : first + _INPUTS_PER_MATRIX]
        blocks = Blocks(given["depth"], columns, given["bits"], given["block_size"])
        sources = [value for value in (weights, scales, zeros) if value]
        inputs += [_packed(sources, blocks, layout, emit), bias]
        are_constant &= _are_constant(sources)
    matrices = inputs[_WEIGHTS::2]
    if are_constant and (len(matrices) == 1 or given.get("gated")):
        emit.announce("BlockMatMul", matrices)
    emit.step("BlockMatMul", inputs, node.outputs, {**given, **layout})


def _are_constant(values: Sequence[Value]) -> bool:
    return all(value.constant is not None and value.constant.size for value in values)


def _packed(
    sources: list[Value], blocks: Blocks, layout: Mapping[str, Any], emit: Emitter
) -> Value:
    """Pack a matrix's weights, scales and zero points now, or in each run if they are inputs."""
    settings = {**layout, "depth": blocks.depth, "columns": blocks.columns}
    nbytes = _native.call_helper("pack_blocks", [], settings)
    threads = emit.context.threads

    def pack(arrays: Sequence[Array], target: Array) -> None:
        weights, scales, *zeros = arrays
        parameters = [blocks.floats(scales), blocks.floats(*zeros) if zeros else np.empty(0)]
        operands = [target, np.ascontiguousarray(weights), *parameters]
        _native.call_helper("pack_blocks", operands, {**settings, "threads": threads})

    if _are_constant(sources):
        name = f"{settings} in panels of {_native.call_helper('block_panel_width', [], {})}"
        return emit.packed(sources, name, nbytes, pack, ElementType.UINT32)

    def pack_inputs(*arrays: Array) -> Array:
        if arrays[0].size == 0:
            return np.empty(0, np.uint32)
        arrays[0].reshape(blocks.columns, blocks.row_nbytes)  # Raises before anything is allocated.
        target = np.empty(nbytes // 4, np.uint32)
        pack(arrays, target)
        return target

    packed = emit.temporary(ElementType.UINT32)
    emit.numpy(pack_inputs, sources, [packed])
    return packed


def _merged_attributes(nodes: Sequence[Node]) -> dict[str, Any] | None:
    """Return the attributes of one node for several matrices, if those are quantised alike."""
    shared = ("depth", "bits", "block_size", "zero_bits", "allows_int8", "levels")
    if len({tuple(node.attributes[key] for key in shared) for node in nodes}) != 1:
        return None
    return {**nodes[0].attributes, "columns": tuple(n.attributes["columns"][0] for n in nodes)}


EPILOGUE = Epilogue([_BLOCK_LINEAR], ACTIVATIONS, activation_attributes, addend_input)
MERGE_PROJECTIONS = projection_rule(EPILOGUE, _WEIGHTS, _RESIDUAL, _merged_attributes)


@rewrite("Mul")
def merge_gate(mul: Node, context: RewriteContext) -> Node | None:
    """activation(x @ gate) * (x @ up) -> one gated BlockLinear, as for SwiGLU."""
    for first, second in (mul.inputs, mul.inputs[::-1]):
        gate = context.private_producer(first, _BLOCK_LINEAR)
        up = EPILOGUE.producer(second, context)
        if gate is None or up is None or not gate.attributes.get("activation"):
            continue
        if gate.inputs[_RESIDUAL] or gate.inputs[:_WEIGHTS] != up.inputs[:_WEIGHTS]:
            continue
        attributes = _merged_attributes([gate, up])
        if attributes and gate.attributes["columns"] == up.attributes["columns"]:
            inputs = (*gate.inputs, *up.inputs[_WEIGHTS:])
            return dataclasses.replace(
                gate, inputs=inputs, outputs=mul.outputs, attributes={**attributes, "gated": 1}
            )
    return None
