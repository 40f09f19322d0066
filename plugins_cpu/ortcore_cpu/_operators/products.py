"""MatMul and Gemm, and what fuses with them.

A float32 product with a constant matrix becomes the node `ortcore_cpu.Linear`:

    y = activation(alpha * (x @ weights) + bias + residual)

Its inputs are x, the residual, and then the weights and the bias of each output. Only a node with
one output has a residual, which broadcasts as in Add.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from ortcore_cpu import _native
from ortcore_cpu._activations import ACTIVATIONS, activation_attributes
from ortcore_cpu._lowering import Emitter
from ortcore_cpu._narrow import fit_bfloat16
from ortcore_cpu._table import fuse, operator
from ortcore_cpu._types import FLOAT32, FLOATS
from ortcore_providers import Array, ElementType, Node, RewriteContext, Value, rewrite

LINEAR = "ortcore_cpu.Linear"
_TYPES = FLOATS | {ElementType.INT32, ElementType.INT64, ElementType.UINT32, ElementType.UINT64}


@operator("MatMul", "Gemm", types=_TYPES, widen=True)
def lower_product(node: Node, emit: Emitter) -> None:
    if linear := _as_linear(node, rank=len(node.reads[0].shape or ())):
        emit.lower(linear)
    else:
        emit.step("MatMul", node.inputs, node.outputs, node.attributes)


@operator(LINEAR, types=FLOAT32)
def lower_linear(node: Node, emit: Emitter) -> None:
    inputs, attributes = list(node.inputs), node.attributes
    narrow = fit_bfloat16(inputs[2::2], emit)
    for index, columns in enumerate(attributes["columns"]):
        weights, transposed = inputs[2 + 2 * index], attributes["transposed"][index]
        assert weights is not None
        inputs[2 + 2 * index] = _packed(
            weights, attributes["depth"], columns, transposed, narrow, emit
        )
    emit.step("Linear", inputs, node.outputs, {**attributes, "narrow": int(narrow)})


def _panel_width() -> int:
    return _native.call_helper("panel_width", [], {})


def _packed(
    weights: Value, depth: int, columns: int, transposed: int, narrow: bool, emit: Emitter
) -> Value:
    width = _panel_width()
    settings = {"depth": depth, "columns": columns, "transposed": transposed, "narrow": int(narrow)}
    threads = emit.context.threads

    def pack(sources: Sequence[Array], target: Array) -> None:
        source = np.require(sources[0], requirements=["C", "ALIGNED"])
        _native.call_helper("pack_weights", [source, target], {**settings, "threads": threads})

    layout = f"{depth}x{columns} in panels of {width}" + ", transposed" * transposed
    nbytes = (2 if narrow else 4) * depth * -(-columns // width) * width
    return emit.packed([weights], layout + ", as bfloat16" * narrow, nbytes, pack)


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
    if depth == 0 or 2 * columns < _panel_width():  # Padding would be most of the packed form.
        return None
    if bias is not None and (attributes["beta"] != 1 or not _is_bias(bias, columns, rank)):
        return None
    settings = {"alpha": attributes.get("alpha", 1.0), "depth": depth}
    settings |= {"columns": (columns,), "transposed": (transposed,)}
    return Node("Linear", (x, None, weights, bias), node.outputs, settings, "ortcore_cpu")


def _open_linear(value: Value | None, context: RewriteContext) -> Node | None:
    """Return the Linear node that writes only `value`, for one reader, with no activation yet."""
    linear = context.private_producer(value, LINEAR)
    if linear is None or len(linear.outputs) != 1 or "activation" in linear.attributes:
        return None
    return linear


@rewrite("MatMul", "Gemm")
def make_linear(node: Node, context: RewriteContext) -> Node | None:
    return _as_linear(node, rank=len(context.shape(node.inputs[0]) or ()))


@rewrite("Add")
def absorb_addend(add: Node, context: RewriteContext) -> Node | None:
    """Linear(x) + z -> Linear(x) with z as its bias if it is a constant row, or its residual."""
    for product, addend in (add.inputs, add.inputs[::-1]):
        linear = _open_linear(product, context)
        if linear is None or addend is None or addend is product:
            continue
        x, residual, weights, bias = map(linear.input, range(4))
        (columns,) = linear.attributes["columns"]
        if bias is None and _is_bias(addend, columns, len(context.shape(x) or ())):
            bias = addend
        elif residual is None and addend.constant is None:
            residual = addend
        else:
            continue
        return dataclasses.replace(linear, inputs=(x, residual, weights, bias), outputs=add.outputs)
    return None


@rewrite(*ACTIVATIONS)
def absorb_activation(node: Node, context: RewriteContext) -> Node | None:
    """f(Linear(x)) -> Linear(x) with the activation f."""
    linear = _open_linear(node.inputs[0], context)
    if linear is None or (activation := activation_attributes(node)) is None:
        return None
    attributes = {**linear.attributes, **activation}
    return dataclasses.replace(linear, outputs=node.outputs, attributes=attributes)


@rewrite("ortcore.Attention")
def merge_projections(attention: Node, context: RewriteContext) -> list[Node] | None:
    """Attention(Linear(x), Linear(x), Linear(x)) -> Attention of one Linear's three outputs."""
    old = attention.reads[:3]
    linears = [linear for value in old if (linear := _open_linear(value, context))]
    if len(linears) != 3 or old != attention.inputs[:3]:
        return None
    first = linears[0]
    kinds = {
        (n.input(0), n.input(1), n.attributes["alpha"], n.attributes["depth"]) for n in linears
    }
    if len(kinds) != 1 or first.input(1) is not None:
        return None
    operands = [linear.input(index) for linear in linears for index in (2, 3)]
    new = tuple(context.new_value(value) for value in old)
    attributes = dict(first.attributes)
    for key in ("columns", "transposed"):
        attributes[key] = tuple(linear.attributes[key][0] for linear in linears)
    return [
        Node("Linear", (*first.inputs[:2], *operands), new, attributes, first.domain, first.name),
        dataclasses.replace(attention, inputs=(*new, *attention.inputs[3:])),
    ]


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


# After the shared rewrites, which look for plain MatMul, Add and activation nodes.
fuse(make_linear, absorb_addend, absorb_activation, merge_projections, absorb_transposes, stage=20)
