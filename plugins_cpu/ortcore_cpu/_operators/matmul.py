"""MatMul and Gemm, and what fuses with them.

A float32 matmul with a constant matrix becomes the node `ortcore_cpu.Linear`:

    y = activation(alpha * (x @ weights) + bias + residual)

Its inputs are x, the residual, and then the weights and the bias of each output. Only a node with
one output has a residual, which broadcasts as in Add.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ortcore_cpu import _native
from ortcore_cpu._bfloat16 import fit_bfloat16
from ortcore_cpu._epilogues import ACTIVATIONS, activation_attributes, projection_rule
from ortcore_cpu._lowering import Emitter
from ortcore_cpu._table import operator
from ortcore_cpu._types import FLOAT32, FLOATS
from ortcore_providers import Array, ElementType, Epilogue, Node, RewriteContext, Value, rewrite

_LINEAR = "ortcore_cpu.Linear"
_RESIDUAL, _WEIGHTS, _BIAS = 1, 2, 3  # The positions of its inputs.
_TYPES = FLOATS | {ElementType.INT32, ElementType.INT64, ElementType.UINT32, ElementType.UINT64}


@operator("MatMul", "Gemm", types=_TYPES, widen=True)
def lower_matmul(node: Node, emit: Emitter) -> None:
    if linear := _as_linear(node, rank=len(node.reads[0].shape or ())):
        emit.lower(linear)
    else:
        emit.step("MatMul", node.inputs, node.outputs, node.attributes)


@operator(_LINEAR, types=FLOAT32)
def lower_linear(node: Node, emit: Emitter) -> None:
    inputs, attributes = list(node.inputs), node.attributes
    narrow = fit_bfloat16(inputs[_WEIGHTS::2], emit)
    for index, columns in enumerate(attributes["columns"]):
        weights, transposed = inputs[_WEIGHTS + 2 * index], attributes["transposed"][index]
        assert weights is not None
        block = Block(attributes["depth"], columns, transposed)
        inputs[_WEIGHTS + 2 * index] = packed_blocks(weights, [block], narrow, emit)
    emit.step("Linear", inputs, node.outputs, {**attributes, "narrow": int(narrow)})


class Block(NamedTuple):
    """A matrix of `depth` x `columns` weights, which may be stored transposed."""

    depth: int
    columns: int
    transposed: int


def _panel_width() -> int:
    return _native.call_helper("panel_width", [], {})


def suits_packing(depth: int, columns: int) -> bool:
    """Whether a matrix has weights, and padding would not be most of its packed form."""
    return depth > 0 and 2 * columns >= _panel_width()


def packed_blocks(weights: Value, blocks: Sequence[Block], narrow: bool, emit: Emitter) -> Value:
    """Pack the matrices that lie one after another in `weights`, as bfloat16 if `narrow`."""
    width, threads = _panel_width(), emit.context.threads
    sizes = [(2 if narrow else 4) * b.depth * -(-b.columns // width) * width for b in blocks]

    def pack(sources: Sequence[Array], target: Array) -> None:
        source = np.require(sources[0], requirements=["C", "ALIGNED"]).reshape(-1)
        for block, nbytes in zip(blocks, sizes, strict=True):
            count = block.depth * block.columns
            settings = {**block._asdict(), "narrow": int(narrow), "threads": threads}
            _native.call_helper("pack_weights", [source[:count], target[:nbytes]], settings)
            source, target = source[count:], target[nbytes:]

    layout = "; ".join(
        f"{depth}x{columns} in panels of {width}" + ", transposed" * transposed
        for depth, columns, transposed in blocks
    )
    return emit.packed([weights], layout + ", as bfloat16" * narrow, sum(sizes), pack)


def _is_bias(value: Value, columns: int, rank: int) -> bool:
    """Whether a value is a constant row that adds no axis to a result of `rank` axes or more."""
    if value.constant is None:
        return False
    shape = value.constant.shape
    return len(shape) <= max(rank, 1) and shape == (1,) * (len(shape) - 1) + (columns,)


def _as_linear(node: Node, rank: int) -> Node | None:
    """Return the Linear node that equals a MatMul or Gemm whose A has `rank` axes or more."""
    x, weights, bias = node.input(0), node.input(1), node.input(2)
    attributes = node.attributes
    if weights is None or weights.constant is None or attributes.get("transA"):
        return None
    if weights.element_type is not ElementType.FLOAT or len(weights.constant.shape) != 2:
        return None
    transposed = int(bool(attributes.get("transB")))
    depth, columns = weights.constant.shape[:: -1 if transposed else 1]
    if not suits_packing(depth, columns):
        return None
    if bias is not None and (attributes["beta"] != 1 or not _is_bias(bias, columns, rank)):
        return None
    settings = {"alpha": attributes.get("alpha", 1.0), "depth": depth}
    settings |= {"columns": (columns,), "transposed": (transposed,)}
    return Node("Linear", (x, None, weights, bias), node.outputs, settings, "ortcore_cpu")


@rewrite("MatMul", "Gemm")
def make_linear(node: Node, context: RewriteContext) -> Node | None:
    """MatMul or Gemm with a constant float32 matrix -> Linear."""
    return _as_linear(node, rank=len(context.shape(node.inputs[0]) or ()))


def addend_input(linear: Node, addend: Value, context: RewriteContext) -> int | None:
    """A constant row becomes the bias, and a tensor that is not constant the residual."""
    (columns,), rank = linear.attributes["columns"], len(context.shape(linear.inputs[0]) or ())
    if addend.constant is None:
        return _RESIDUAL
    return _BIAS if _is_bias(addend, columns, rank) else None


def _merged_attributes(linears: Sequence[Node]) -> dict[str, Any] | None:
    if len({(node.attributes["alpha"], node.attributes["depth"]) for node in linears}) != 1:
        return None
    attributes = dict(linears[0].attributes)
    for key in ("columns", "transposed"):
        attributes[key] = tuple(node.attributes[key][0] for node in linears)
    return attributes


EPILOGUE = Epilogue([_LINEAR], ACTIVATIONS, activation_attributes, addend_input)
MERGE_PROJECTIONS = projection_rule(EPILOGUE, _WEIGHTS, _RESIDUAL, _merged_attributes)


@rewrite("MatMul")
def absorb_transposes(node: Node, context: RewriteContext) -> Node | None:
    """MatMul(Transpose(a), b) -> a MatMul that reads a transposed in place; likewise for b."""
    inputs, attributes = list(node.inputs), dict(node.attributes)
    for index, key in enumerate(["transA", "transB"]):
        transpose = context.private_producer(inputs[index], "Transpose")
        perm = tuple(transpose.attributes.get("perm") or ()) if transpose else ()
        rank = len(perm)
        if transpose and rank >= 2 and perm == (*range(rank - 2), rank - 1, rank - 2):
            inputs[index], attributes[key] = transpose.inputs[0], 1
    if not attributes:
        return None
    return Node("TransposedMatMul", tuple(inputs), node.outputs, attributes, "ortcore_cpu")


@operator("ortcore_cpu.TransposedMatMul", types=_TYPES, widen=True)
def lower_transposed(node: Node, emit: Emitter) -> None:
    emit.step("MatMul", node.inputs, node.outputs, node.attributes)
