"""The fused activations, normalisations and matmuls that onnxruntime's optimisers write."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ortcore_cpu._composites import composite
from ortcore_providers import DerivedConstant, ElementType, Node, NodeBuilder, Value

_INT32, _INT64 = ElementType.INT32, ElementType.INT64


def _plus(build: NodeBuilder, x: Value | None, term: Value | None) -> Value | None:
    return x if term is None else build.add("Add", x, term)


@composite("com.microsoft.Gelu", "com.microsoft.FastGelu")
@composite("com.microsoft.BiasGelu")
def gelu(node: Node, build: NodeBuilder) -> None:
    x = _plus(build, node.input(0), node.input(1))
    approximate = "tanh" if node.op_type == "FastGelu" else "none"
    build.become("Gelu", x, approximate=approximate)


@composite("com.microsoft.QuickGelu")
def quick_gelu(node: Node, build: NodeBuilder) -> None:
    build.become("Swish", node.input(0), alpha=node.attributes.get("alpha", 1.702))


@composite("SimplifiedLayerNormalization")
def simplified_normalization(node: Node, build: NodeBuilder) -> None:
    settings = {"axis": -1, "epsilon": 1e-5, **node.attributes}
    outputs = (node.outputs[0], None, *node.outputs[1:])
    build.add("RMSNormalization", *node.inputs[:2], into=outputs, **settings)


@composite("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def skip_normalization(node: Node, build: NodeBuilder) -> None:
    x, skip, scale, shift, bias = map(node.input, range(5))
    name = "LayerNormalization"
    if "Simplified" in node.op_type:
        name, shift, bias = "RMSNormalization", None, shift
    total = build.add("Add", _plus(build, x, bias), skip, into=node.outputs[3:])
    epsilon = node.attributes.get("epsilon", 1e-12)
    build.add(name, total, scale, shift, into=node.outputs[:3], axis=-1, epsilon=epsilon)


@composite("com.microsoft.EmbedLayerNormalization", types={_INT32})
def embed(node: Node, build: NodeBuilder) -> None:
    def read(index: int, rows: Value | None) -> Value | None:
        table = node.input(index)
        return table if rows is None else build.add("Gather", table, rows, axis=0)

    expand_embedding(node, build, read, node.input(8))


def expand_embedding(
    node: Node,
    build: NodeBuilder,
    read: Callable[[int, Value | None], Value | None],
    position_ids: Value | None = None,
) -> None:
    """`read(index, rows)` gives those rows of an input as floats, or else all of it."""
    ids, segment_ids, segments, mask = map(node.input, (0, 1, 4, 7))
    if (segment_ids is None) != (segments is None):
        raise ValueError("segment_ids and segment_embedding are not given together")

    if position_ids is None:
        length = build.add("Gather", build.add("Shape", ids, start=0), 1, axis=0)
        position_ids = build.add("Range", 0, length, 1)
    total = read(2, ids)
    terms = [read(3, position_ids)] + ([read(4, segment_ids)] if segments else [])
    for count, term in enumerate(terms, 1):
        into = node.outputs[2:] if count == len(terms) else ()
        total = build.add("Add", total, term, into=into)
    scale, shift = read(5, None), read(6, None)
    settings = {"axis": -1, "epsilon": node.attributes.get("epsilon", 1e-12)}
    build.add("LayerNormalization", total, scale, shift, into=node.outputs[:1], **settings)

    if any(lengths := node.outputs[1:2]):
        mask = mask or build.add("Sub", ids, ids)
        build.add("ReduceSum", mask, [1], into=lengths, keepdims=0, noop_with_empty_axes=0)


@composite("com.microsoft.BiasSoftmax")
def bias_softmax(node: Node, build: NodeBuilder) -> None:
    """The bias's rows are repeated one by one (`is_inner_broadcast`) or tiled, to match x's."""
    x, bias = node.inputs[:2]
    axis = node.attributes.get("axis", 1)

    def count(value: Value | None, start: int) -> Value:
        shape = build.add("Shape", value, start=start)
        return build.add("ReduceProd", shape, keepdims=1, noop_with_empty_axes=0)

    def reshaped(value: Value | None, *shape: Value | list[int]) -> Value:
        return build.add("Reshape", value, build.add("Concat", *shape, axis=0), allowzero=0)

    columns = count(x, axis)
    rows = build.add("Div", count(bias, 0), columns)
    if node.attributes.get("is_inner_broadcast"):
        terms = reshaped(x, rows, [-1], columns), reshaped(bias, rows, [1], columns)
    else:
        terms = reshaped(x, [-1], rows, columns), reshaped(bias, rows, columns)
    weights = build.add("Softmax", build.add("Add", *terms), axis=-1)
    build.become("Reshape", weights, build.add("Shape", x, start=0), allowzero=1)


@composite("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(node: Node, build: NodeBuilder) -> None:
    operands = []
    in_place: dict[str, Any] = {}
    for name, value in zip("AB", node.inputs, strict=False):
        assert value is not None
        swap, batch = (node.attributes.get(key + name) for key in ("trans", "transBatch"))
        if value.shape is None:
            if batch:
                raise ValueError(f"transBatch{name} is set, and the rank of {name} is not known")
            in_place |= {f"trans{name}": 1} if swap else {}
        elif (swap or batch) and (rank := len(value.shape)) >= 2:
            perm = [*range(1, rank - 1), 0, rank - 1] if batch else list(range(rank))
            perm[-2:] = perm[-2:][:: -1 if swap else 1]
            value = _transposed(build, value, tuple(perm))
        operands.append(value)
    name = "ortcore_cpu.TransposedMatMul" if in_place else "MatMul"
    alpha = node.attributes.get("alpha", 1.0)
    y = build.add(name, *operands, into=node.outputs if alpha == 1 else (), **in_place)
    if alpha != 1:
        build.become("Mul", y, alpha)


def _transposed(build: NodeBuilder, x: Value, perm: tuple[int, ...]) -> Value:
    if x.constant is None:
        return build.add("Transpose", x, perm=perm)
    shape = [x.constant.shape[axis] for axis in perm]
    moved = DerivedConstant(x.constant.element_type, shape, lambda w: w.transpose(perm), [x])
    return moved.named(build.new_name("transposed"))


_SCALED = {"ScaledTanh": "Tanh", "ParametricSoftplus": "Softplus"}  # alpha * f(beta * x)
_ACTIVATIONS: dict[str, dict[str, float]] = {  # Their parameters in order, with ONNX's defaults.
    **{name: {} for name in ("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish")},
    "Clip": {"min": -float("inf"), "max": float("inf")},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "Selu": {"alpha": 1.6732632, "gamma": 1.050701},
    "ThresholdedRelu": {"alpha": 1.0},
    **{name: {"alpha": 1.0, "beta": 1.0} for name in _SCALED},
}


def _activate(node: Node, build: NodeBuilder, x: Value | None) -> None:
    name, given = node.attributes.get("activation"), node.attributes
    if not name:
        build.become("Identity", x)
        return
    if name not in _ACTIVATIONS:
        raise ValueError(
            f"the activation is {name!r}, not one of {', '.join(sorted(_ACTIVATIONS))}"
        )
    settings = {k: given.get(f"activation_{k}", value) for k, value in _ACTIVATIONS[name].items()}
    settings.update(zip(list(settings), given.get("activation_params", ()), strict=False))
    if name == "Clip":
        build.become(name, x, *settings.values())
    elif name in _SCALED:
        y = build.add(_SCALED[name], build.add("Mul", x, settings["beta"]))
        build.become("Mul", y, settings["alpha"])
    else:
        build.become(name, x, **settings)


def _without_activation(node: Node) -> dict[str, Any]:
    return {key: value for key, value in node.attributes.items() if "activation" not in key}


@composite("com.microsoft.FusedGemm")
def fused_gemm(node: Node, build: NodeBuilder) -> None:
    settings = {"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0, **_without_activation(node)}
    _activate(node, build, build.add("Gemm", *node.inputs[:3], **settings))


@composite("com.microsoft.FusedConv")
def fused_convolution(node: Node, build: NodeBuilder) -> None:
    settings = {"auto_pad": "NOTSET", "group": 1, **_without_activation(node)}
    result = build.add("Conv", *node.inputs[:3], **settings)
    _activate(node, build, _plus(build, result, node.input(3)))
