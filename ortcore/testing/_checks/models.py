"""Small whole models. The provider runs all that it can, or a part, and the CPU runs the rest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ortcore.testing._allocation_tracker import intercept
from ortcore.testing._cases import Batch, Case
from ortcore.testing._checks.model_builder import ModelBuilder, RandomArrays
from ortcore.testing._harness import Harness
from ortcore.testing._verification import ModelVariant, Run, verify_variants
from ortcore_providers import Array, Backend, Claims, Graph, Node

Feeds = Callable[[int], dict[str, Array]]
Builder = Callable[[ModelBuilder, RandomArrays, int | str], tuple[list[str], Feeds]]

_SIZES = (3, 1, 7, 3)
_SLACK = 10  # Each of up to fifty operators adds its own rounding.


def batches() -> Iterator[Batch]:
    for build in (perceptron, convolutional, transformer, branches, tied_weights):
        yield Batch(f"models/{build.__name__}", functools.partial(_cases, build))


def _cases(build: Builder) -> Iterator[Case]:
    prefix = f"models/{build.__name__}"
    for memory, pooled in (("guarded", False), ("pooled", True)):
        yield Case(f"{prefix}/whole/{memory}", functools.partial(_whole, build), pooled)
        yield Case(f"{prefix}/split/{memory}", functools.partial(_split, build), pooled)


def _whole(build: Builder, harness: Harness) -> None:
    verify_variants(
        harness, [_variant(build, "n", True), _variant(build, 3, True), _variant(build, 3, False)]
    )


def _split(build: Builder, harness: Harness) -> None:
    def claim(original: Callable[..., Claims], graph: Graph, nodes: Sequence[Node]) -> Claims:
        withheld = set(graph.nodes[1::2] if len(graph.nodes) < 8 else graph.nodes[3::4])
        return original(graph, [node for node in nodes if node not in withheld])

    def open_(original: Callable[[Any], Backend], options: Any) -> Backend:
        backend = original(options)
        harness.cleanup.enter_context(intercept(backend, "claim", claim))
        return backend

    with intercept(harness.device, "open", open_):
        verify_variants(harness, [_variant(build, "n", True), _variant(build, 3, True)])


def _variant(build: Builder, size: int | str, optimize: bool) -> ModelVariant:
    net = ModelBuilder()
    outputs, feeds = build(net, RandomArrays(build.__name__), size)
    sizes = _SIZES if isinstance(size, str) else (size, size)
    form = f"With {'symbolic' if isinstance(size, str) else 'fixed'} shapes"
    return ModelVariant(
        form if optimize else f"{form} and no optimisation",
        net.model(outputs, np.float32),
        lambda: (Run(feed, net.evaluate(feed), 1, _SLACK) for feed in map(feeds, sizes)),
        optimize,
        alone=False,
    )


def _dense(net: ModelBuilder, x: RandomArrays, y: str, inputs: int, outputs: int) -> str:
    return net("Add", net("MatMul", y, x(inputs, outputs, scale=inputs**-0.5)), x(outputs))


def perceptron(net: ModelBuilder, x: RandomArrays, n: int | str) -> tuple[list[str], Feeds]:
    y = net("Relu", _dense(net, x, net.input("x", np.float32, [n, 19]), 19, 33))
    y = net("Tanh", net("Gemm", y, x(21, 33, scale=0.2), x(21), transB=1))
    return [net("Softmax", _dense(net, x, y, 21, 10))], lambda size: {"x": x(size, 19)}


def convolutional(net: ModelBuilder, x: RandomArrays, n: int | str) -> tuple[list[str], Feeds]:
    def unit(y: str, inputs: int, outputs: int, side: int) -> str:
        w = x(outputs, inputs, side, side, scale=(inputs * side * side) ** -0.5)
        y = net("Conv", y, w, pads=[side // 2] * 4)
        statistics = x(outputs, scale=0.1), x(outputs, positive=True)
        return net("BatchNormalization", y, x(outputs), x(outputs), *statistics)

    y = net("Relu", unit(net.input("x", np.float32, [n, 3, 13, 11]), 3, 8, 3))
    y = net("MaxPool", y, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    features = net("Relu", net("Add", unit(net("Relu", unit(y, 8, 5, 1)), 5, 8, 3), y))
    y = net("Gemm", net("Flatten", net("GlobalAveragePool", features)), x(8, 4), x(4))
    return [y, features], lambda size: {"x": x(size, 3, 13, 11)}


def transformer(net: ModelBuilder, x: RandomArrays, n: int | str) -> tuple[list[str], Feeds]:
    """Build a layer as exporters do, with GELU and a layer norm decomposed, and computed shapes."""

    def number(value: float) -> Array:
        return np.array(value, np.float32)

    def heads(perm: list[int]) -> str:
        return net("Transpose", net("Reshape", _dense(net, x, y, 24, 24), split), perm=perm)

    y = net("Gather", x(50, 24), net.input("tokens", np.int64, [2, n]))
    y = net("LayerNormalization", y, x(24), x(24))
    split = net("Concat", net("Shape", y, end=2), np.array([3, 8]), axis=0)
    scores = net("Div", net("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), number(8**0.5))
    scores = net("Softmax", net("Add", scores, net.input("mask", np.float32, [2, 1, 1, n])))
    mixed = net("Transpose", net("MatMul", scores, heads([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    y = net("Add", _dense(net, x, net("Reshape", mixed, np.array([0, 0, 24])), 24, 24), y)

    last = np.array([-1])
    centred = net("Sub", y, net("ReduceMean", y, last))
    variance = net("ReduceMean", net("Pow", centred, number(2)), last)
    y = net("Div", centred, net("Sqrt", net("Add", variance, number(1e-5))))
    y = net("Add", net("Mul", y, x(24)), x(24))
    wide = _dense(net, x, y, 24, 40)
    gate = net("Add", net("Erf", net("Div", wide, number(2**0.5))), number(1))
    y = net("Add", _dense(net, x, net("Mul", net("Mul", wide, gate), number(0.5)), 40, 24), y)

    def feeds(size: int) -> dict[str, Array]:
        hidden = x.flags(2, 1, 1, size) & (np.arange(size) > 0)
        return {"tokens": x.indices(50, 2, size), "mask": hidden * number(-1e4)}

    return [y], feeds


def branches(net: ModelBuilder, x: RandomArrays, n: int | str) -> tuple[list[str], Feeds]:
    """Values with several readers, which must not be fused away or overwritten in place."""
    a = net.input("x", np.float32, [n, 9])
    product = net("MatMul", a, x(9, 9, scale=0.3))
    biased = net("Add", product, x(9))
    active = net("Relu", biased)
    square = net("Mul", active, active)
    total = net("Add", net("Add", net("Sigmoid", biased), square), net("Add", product, a))
    view = net("Reshape", active, np.array([-1]))
    return [total, biased, active, view], lambda size: {"x": x(size, 9)}


def tied_weights(net: ModelBuilder, x: RandomArrays, n: int | str) -> tuple[list[str], Feeds]:
    """One weight in several roles, so that each packed form needs a layout of its own."""
    a, w = net.input("x", np.float32, [n, 16]), net.weight(x(16, 16, scale=0.25))
    outputs = [net("MatMul", a, w), net("Gemm", a, w, transB=1), net("Gemm", a, w, alpha=2.0)]
    outputs.append(net("MatMul", w, net("Transpose", a)))
    return outputs, lambda size: {"x": x(size, 16)}
