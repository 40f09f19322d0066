"""What fuses with the products of `integer_products`, whose results stay the same."""

from __future__ import annotations

import dataclasses

from ortcore_cpu._activations import ACTIVATIONS, activation_attributes
from ortcore_cpu._operators.integer_products import (
    FIRST_B,
    PRODUCT,
    QUANTIZED,
    SIGNATURES,
    as_product,
    constant_matrix,
    dynamic_product,
    integer_product,
    named_inputs,
)
from ortcore_cpu._table import fuse
from ortcore_providers import ElementType, Node, RewriteContext, TensorType, Value, rewrite

_FLOAT = ElementType.FLOAT


def _is_row(value: Value | None, columns: int) -> bool:
    return value is not None and value.element_type is _FLOAT and value.shape in ((), (columns,))


def _open(value: Value | None, context: RewriteContext) -> Node | None:
    """Return the packed float product that writes only `value`, with no activation yet."""
    node = context.private_producer(value, PRODUCT)
    if node is None or len(node.outputs) != 1 or "activation" in node.attributes:
        return None
    is_open = node.writes[0].element_type is _FLOAT and constant_matrix(node.input(FIRST_B))
    return node if is_open else None


@rewrite("com.microsoft.MatMulIntegerToFloat", "com.microsoft.DynamicQuantizeMatMul")
def make_product(node: Node, context: RewriteContext) -> Node | list[Node] | None:
    y = node.writes[0]
    if y.element_type is not _FLOAT:
        return None
    if node.op_type in SIGNATURES:
        return as_product(node)
    return dynamic_product(
        node, tuple(Value(context.new_value(y).name, TensorType(t)) for t in QUANTIZED)
    )


@rewrite("Mul")
def absorb_scales(mul: Node, context: RewriteContext) -> Node | None:
    """Cast(MatMulInteger(a, b)) * (s * t) -> one product with the scales s and t. Exact."""
    for sums, scale in (mul.inputs, mul.inputs[::-1]):
        cast = context.private_producer(sums, "Cast")
        product = cast and context.private_producer(cast.inputs[0], "MatMulInteger")
        shape = product and constant_matrix(product.input(1))
        if not product or not shape or sums is scale or not _is_row(scale, shape[1]):
            continue
        operands = named_inputs(product, SIGNATURES["MatMulInteger"]) | {"b_scale": scale}
        if factors := context.private_producer(scale, "Mul"):
            for s, t in (factors.inputs, factors.inputs[::-1]):
                if s and s.shape == () and _is_row(t, shape[1]):
                    operands |= {"a_scale": s, "b_scale": t}
                    break
        return integer_product(mul.outputs, {}, **operands)
    return None


@rewrite("Add")
def absorb_addend(add: Node, context: RewriteContext) -> Node | None:
    """product + z -> the product with z as its bias if that is a row, or else as its residual."""
    for result, addend in (add.inputs, add.inputs[::-1]):
        product = _open(result, context)
        if product is None or addend is result:
            continue
        operands = named_inputs(product)
        shape = constant_matrix(operands["b"])
        if shape is None or operands["residual"] is not None:
            continue
        role = "bias" if operands["bias"] is None and _is_row(addend, shape[1]) else "residual"
        return integer_product(add.outputs, product.attributes, **(operands | {role: addend}))
    return None


@rewrite(*ACTIVATIONS)
def absorb_activation(node: Node, context: RewriteContext) -> Node | None:
    """f(product) -> the product with the activation f."""
    product = _open(node.inputs[0], context)
    if product is None or (activation := activation_attributes(node)) is None:
        return None
    return dataclasses.replace(product, outputs=node.outputs, attributes=activation)


@rewrite("ortcore.Attention")
def merge_projections(attention: Node, context: RewriteContext) -> list[Node] | None:
    """Attention of three products with one A -> Attention of one product's three outputs."""
    old = attention.reads[:3]
    products = [product for value in old if (product := _open(value, context))]
    if len(products) != 3 or old != attention.inputs[:3]:
        return None
    shared = products[0].inputs[:FIRST_B]
    if shared[-1] is not None or any(p.inputs[:FIRST_B] != shared for p in products):
        return None
    inputs = (*shared, *(value for p in products for value in p.inputs[FIRST_B:]))
    new = tuple(context.new_value(value) for value in old)
    return [
        dataclasses.replace(products[0], inputs=inputs, outputs=new),
        dataclasses.replace(attention, inputs=(*new, *attention.inputs[3:])),
    ]


fuse(make_product, absorb_scales, absorb_addend, absorb_activation, merge_projections, stage=20)
