"""The fused activations, normalisations and matmuls that onnxruntime's optimisers write."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._lowerings.builder import LoweringBuilder
from ortcore_providers._lowerings.families.named_activations import activate, default_parameters
from ortcore_providers._lowerings.family import Family, Lowering
from ortcore_providers._lowerings.sizes import Size, larger

FAMILY = Family("com.microsoft.")
_FLOAT = ElementType.FLOAT


def _plus(build: LoweringBuilder, x: Value, term: Value | None) -> Value:
    return x if term is None else build.add("Add", x, term)


@FAMILY.lowers("BiasGelu FastGelu Gelu", widen=True)
def gelu(node: Node, build: LoweringBuilder) -> Value:
    x = _plus(build, build.required(0), build.input(1))
    return build.add("Gelu", x, approximate="tanh" if node.op_type == "FastGelu" else "none")


@FAMILY.lowers("QuickGelu")
def quick_gelu(node: Node, build: LoweringBuilder) -> Value:
    return build.add("Swish", build.required(0), alpha=node.attributes.get("alpha", 1.702))


def _inverse_rms(
    build: LoweringBuilder, x: Value, axes: Value | list[int], epsilon: float
) -> Value:
    mean = build.add("ReduceMean", build.add("Mul", x, x), axes)
    return build.add("Div", 1, build.add("Sqrt", build.add("Add", mean, epsilon)))


def simplified_normalization(node: Node, build: LoweringBuilder) -> list[Value]:
    x, scale = build.required(0), build.required(1)
    settings = {"axis": -1, "epsilon": 1e-5, "stash_type": 1, **node.attributes}
    y = build.add("RMSNormalization", x, scale, into=scale.element_type, **settings)
    if not build.wants(1):
        return [y]
    axes = build.slice(build.arange(build.size(build.shape(x), 0)), 0, settings["axis"])
    return [y, _inverse_rms(build, x, axes, settings["epsilon"])]


# It is onnxruntime's operator, though it is in ONNX's domain.
FAMILY["SimplifiedLayerNormalization"] = Lowering(simplified_normalization, widen=True)


@FAMILY.lowers("SkipLayerNormalization SkipSimplifiedLayerNormalization", widen=True)
def skip_normalization(node: Node, build: LoweringBuilder) -> list[Value | None]:
    x, skip, scale = map(build.required, range(3))
    is_rms, epsilon = "Simplified" in node.op_type, node.attributes.get("epsilon", 1e-12)
    total = build.add("Add", _plus(build, x, build.input(3 if is_rms else 4)), skip)
    settings = {"axis": -1, "epsilon": epsilon, "stash_type": 1}
    count = 3 if build.wants(1) or build.wants(2) else 1
    if is_rms:
        y = build.add("RMSNormalization", total, scale, **settings)
        inverse = _inverse_rms(build, total, [-1], epsilon) if count > 1 else None
        return [y, inverse and build.full(build.shape(inverse), 0, inverse), inverse, total]
    operands, types = (total, scale, build.input(3)), [x.element_type, _FLOAT, _FLOAT][:count]
    results = build.add_many(count, "LayerNormalization", *operands, into=types, **settings)
    return [*results, *[None] * (3 - count), total]


@FAMILY.lowers("EmbedLayerNormalization")
def embed(node: Node, build: LoweringBuilder) -> list[Value]:
    def read(index: int, rows: Value | None) -> Value:
        table = build.required(index)
        return build.widened(table if rows is None else build.add("Gather", table, rows))

    return embedded(node, build, read, build.input(8))


def embedded(
    node: Node,
    build: LoweringBuilder,
    read: Callable[[int, Value | None], Value],
    position_ids: Value | None = None,
) -> list[Value]:
    """`read(index, rows)` gives those rows of an input as floats, or else all of it."""
    ids, segment_ids, mask = build.required(0), build.input(1), build.input(7)
    if (segment_ids is None) != (build.input(4) is None):
        raise ValueError("segment_ids and segment_embedding are not given together")
    total = build.add(
        "Add", read(2, ids), read(3, position_ids or build.arange(build.size(ids, 1)))
    )
    total = _plus(build, total, segment_ids and read(4, segment_ids))
    settings = {"axis": -1, "epsilon": node.attributes.get("epsilon", 1e-12), "stash_type": 1}
    y = build.add("LayerNormalization", total, read(5, None), read(6, None), **settings)
    return [y, build.add("ReduceSum", mask or build.add("Sub", ids, ids), [1], keepdims=0), total]


@FAMILY.lowers("BiasSoftmax", widen=True)
def bias_softmax(node: Node, build: LoweringBuilder) -> Value:
    """The bias's rows are repeated one by one (`is_inner_broadcast`) or tiled, to match x's."""
    x, bias = build.required(0), build.required(1)

    def count(value: Value, start: int) -> Size:
        return build.elements(build.add("ReduceProd", build.add("Shape", value, start=start)))[0]

    columns = count(x, node.attributes.get("axis", 1))
    rows = count(bias, 0) // larger(columns, 1)
    repeats = count(x, 0) // larger(rows * columns, 1)
    if node.attributes.get("is_inner_broadcast"):
        terms = build.reshape(x, [rows, repeats, columns]), build.reshape(bias, [rows, 1, columns])
    else:
        terms = build.reshape(x, [repeats, rows, columns]), build.reshape(bias, [rows, columns])
    return build.add("Reshape", build.add("Softmax", build.add("Add", *terms)), build.shape(x))


@FAMILY.lowers("FusedMatMul TransposeMatMul")
def fused_matmul(node: Node, build: LoweringBuilder) -> Value:
    def arranged(x: Value, name: str) -> Value:
        swap, batch = (node.attributes.get(key + name) for key in ("trans", "transBatch"))
        if not (swap or batch) or (rank := build.rank(x)) < 2:
            return x
        perm = [*range(1, rank - 1), 0, rank - 1] if batch else list(range(rank))
        perm[-2:] = perm[-2:][:: -1 if swap else 1]
        return build.transpose(x, perm)

    a, b = arranged(build.required(0), "A"), arranged(build.required(1), "B")
    if (alpha := node.attributes.get("alpha", 1.0)) == 1:
        return build.add("MatMul", a, b)
    # The sums may be out of float16's range until they are scaled.
    return build.add("Mul", build.add("MatMul", build.widened(a), build.widened(b)), alpha)


@FAMILY.lowers("FusedConv FusedGemm")
def fused_layer(node: Node, build: LoweringBuilder) -> Value:
    given, name = node.attributes, node.attributes.get("activation")
    settings: dict[str, Any] = {key: given[key] for key in given if "activation" not in key}
    y = build.add(node.op_type.removeprefix("Fused"), *build.inputs[:3], **settings)
    y = _plus(build, y, build.input(3))
    if not name:
        return y
    parameters = {k: given.get(f"activation_{k}", v) for k, v in default_parameters(name).items()}
    parameters.update(zip(list(parameters), given.get("activation_params", ()), strict=False))
    return activate(build, name, parameters, y)


@FAMILY.lowers("GatedAdd", widen=True)
def gated_add(node: Node, build: LoweringBuilder) -> Value:
    x, y, gate = map(build.required, range(3))
    if projection := build.input(3):
        gate = build.add("Sigmoid", build.add("MatMul", gate, projection))
    return build.add("Add", x, build.add("Mul", y, gate))


@FAMILY.lowers("LinearAttentionGate", widen=True)
def attention_gates(node: Node, build: LoweringBuilder) -> list[Value | None]:
    a, bias, scale = map(build.required, range(3))
    decay = build.add("Mul", build.add("Softplus", build.add("Add", a, bias)), scale)
    return [decay, build.input(3) and build.add("Sigmoid", build.input(3))]
