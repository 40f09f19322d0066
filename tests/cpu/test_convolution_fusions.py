"""What fuses into a convolution, on each of its kernels."""

from unittest import mock

import numpy as np
import pytest

from ortcore_cpu._lowering import Emitter
from tests.support.cpu import cpu_session, sample
from tests.support.models import model, node, tensor
from tests.support.windows import assert_near, convolve

# Operator, shape of the weights, output channels and attributes. Each keeps the image's size.
KINDS = {
    "pointwise": ("Conv", (32, 21, 1, 1), 32, {}),
    "ragged": ("Conv", (21, 21, 1, 3), 21, {"pads": [0, 1, 0, 1]}),
    "thin": ("Conv", (1, 21, 1, 1), 1, {}),
    "grouped": ("Conv", (6, 7, 1, 1), 6, {"group": 3}),
    "depthwise": ("Conv", (21, 1, 3, 3), 21, {"pads": [1] * 4, "group": 21}),
    "winograd": ("Conv", (32, 21, 3, 3), 32, {"pads": [1] * 4}),
    "ragged winograd": ("Conv", (21, 21, 3, 3), 21, {"pads": [1] * 4}),
    "transposed": ("ConvTranspose", (21, 5, 3, 3), 15, {"pads": [1] * 4, "group": 3}),
}
X = sample((2, 21, 7, 13))


def run(nodes, feed, weights, shapes=False, optimize=True):
    """Return the output y, and the name and attributes of each step."""
    inputs = [tensor(name, array.shape if shapes else None) for name, array in feed.items()]
    proto = model(nodes, inputs, [tensor("y", None)], 24, **weights)
    with mock.patch.object(Emitter, "step", autospec=True, side_effect=Emitter.step) as step:
        session = cpu_session(proto, optimize=optimize)
    return session.run(None, feed)[0], [call.args[1::3] for call in step.call_args_list]


def check(kind, nodes, steps, feed=None, bias=True, **weights):
    """`nodes` follow a convolution that writes c. Fused, they are `steps` and give the same."""
    op_type, shape, channels, attributes = KINDS[kind]
    weights |= {"w": sample(shape, seed=1) / 4} | ({"b": sample(channels, seed=2)} if bias else {})
    nodes = [node(op_type, ["x", "w", "b"][: 2 + bias], ["c"], **attributes), *nodes]
    feed = {"x": X, **(feed or {})}
    got, emitted = run(nodes, feed, weights)
    want, plain = run(nodes, feed, weights, optimize=False)
    assert [name for name, *_ in emitted] == steps
    assert len(plain) == len(nodes)
    assert_near(got, want.astype(np.float64), 3e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("bias", [False, True])
def test_constants_by_channel_fold_into_the_weights(kind, bias):
    channels = KINDS[kind][2]
    vectors = {name: abs(sample(channels, seed=ord(name))) + 0.5 for name in "gsmv"}
    nodes = [
        node("Add", ["row", "c"], ["c1"]),
        node("BatchNormalization", ["c1", *vectors], ["c2"], epsilon=0.1),
        node("Mul", ["c2", "column"], ["c3"]),
        node("Sub", ["c3", "three"], ["c4"]),
        node("Div", ["c4", "three"], ["y"]),
    ]
    shaped = {"row": sample((1, channels, 1, 1)), "column": sample((channels, 1, 1), seed=3)}
    check(kind, nodes, ["Conv"], bias=bias, three=np.float32(3), **vectors, **shaped)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("activation", ["Relu", "Clip", "HardSwish", "LeakyRelu", "Gelu"])
def test_a_residual_and_an_activation_fuse(kind, activation):
    bounds = {"low": np.float32(-1), "high": np.float32(2)} if activation == "Clip" else {}
    nodes = [
        node("MaxPool", ["z"], ["dying"], kernel_shape=[1, 1]),
        node("Add", ["dying", "c"], ["sum"]),
        node(activation, ["sum", *bounds], ["a"]),
        node("MaxPool", ["a"], ["y"], kernel_shape=[1, 1]),
    ]
    z = sample((2, KINDS[kind][2], 7, 13), seed=4)
    check(kind, nodes, ["Pool", "Conv", "Pool"], {"z": z}, **bounds)


@pytest.mark.parametrize("kind", ["ragged", "depthwise", "ragged winograd"])
def test_the_residual_may_be_the_input(kind):
    op_type, shape, _, attributes = KINDS[kind]
    nodes = [
        node("MaxPool", ["x"], ["last"], kernel_shape=[1, 1]),
        node(op_type, ["last", "w"], ["c"], **attributes),
        node("Add", ["c", "last"], ["sum"]),
        node("Neg", ["sum"], ["y"]),
    ]
    w = sample(shape, seed=1)
    assert_near(run(nodes, {"x": X}, {"w": w})[0], -convolve(X, w, **attributes) - X, 1e-5)


@pytest.mark.parametrize("shape", [(), (13,), (1, 32, 1, 1), (3, 1, 1, 7, 1)])
def test_a_residual_of_unknown_shape_may_broadcast(shape):
    nodes = [node("Add", ["c", "z"], ["sum"]), node("Relu", ["sum"], ["y"])]
    check("pointwise", nodes, ["Conv"], {"z": sample(shape, seed=4)})


@pytest.mark.parametrize(
    ("op_type", "inputs", "constant"),
    [
        ("Mul", ["c", "k"], sample(13)),
        ("Mul", ["c", "k"], sample((1, 1, 32, 1, 1))),
        ("Mul", ["c", "k"], np.float32(np.inf)),
        ("Div", ["c", "k"], np.float32(0)),
        ("Sub", ["k", "c"], np.float32(2)),
    ],
)
def test_other_arithmetic_stays(op_type, inputs, constant):
    check("pointwise", [node(op_type, inputs, ["y"])], ["Conv", op_type], k=constant)


def test_nothing_folds_past_an_activation_a_residual_or_a_second_reader():
    scale, two = node("Mul", ["t", "k"], ["y"]), np.float32(-2)
    check("depthwise", [node("Relu", ["c"], ["t"]), scale], ["Conv", "Mul"], k=two)
    check("depthwise", [node("Add", ["c", "x"], ["t"]), scale], ["Conv", "Mul"], k=two)
    nodes = [node("Relu", ["c"], ["t"]), node("Sub", ["c", "t"], ["y"])]
    check("depthwise", nodes, ["Conv", "Relu", "Sub"])


@pytest.mark.parametrize(
    ("widths", "fill", "mode", "steps"),
    [
        ([0, 0, 1, 0, 0, 0, 2, 3], 0, "constant", 1),
        ([0, 0, 1, 0, 0, 0, 2, 3], 1, "constant", 2),
        ([0, 0, 1, 0, 0, 0, 2, 3], 0, "edge", 2),
        ([0, 0, -1, 0, 0, 0, 2, 3], 0, "constant", 2),
        ([1, 0, 1, 0, 0, 0, 2, 3], 0, "constant", 2),
    ],
)
def test_only_zeros_around_the_image_become_pads(widths, fill, mode, steps):
    nodes = [
        node("Pad", ["x", "widths", "fill"], ["p"], mode=mode),
        node("Conv", ["p", "w"], ["y"], pads=[1, 2, 0, 0], strides=[2, 1]),
    ]
    weights = {"w": sample((4, 21, 2, 3)), "widths": np.int64(widths), "fill": np.float32(fill)}
    got, emitted = run(nodes, {"x": X}, weights)
    assert len(emitted) == steps
    assert_near(got, run(nodes, {"x": X}, weights, optimize=False)[0])


def test_a_pad_before_a_valid_convolution_becomes_its_pads():
    nodes = [node("Pad", ["x", "widths"], ["p"]), node("Conv", ["p", "w"], ["y"], auto_pad="VALID")]
    w = sample((4, 21, 3, 3))
    got, emitted = run(nodes, {"x": X}, {"w": w, "widths": np.int64([0, 0, 0, 1, 0, 0, 2, 1])})
    assert len(emitted) == 1
    assert_near(got, convolve(X, w, pads=[0, 1, 2, 1]))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_a_channels_last_tensor_is_padded_as_it_lies(mode):
    nodes = [node("Conv", ["x", "w"], ["c"]), node("Pad", ["c", "widths"], ["y"], mode=mode)]
    w, widths = sample((5, 21, 1, 1)), np.int64([[1, 2, 0, 3], [0, 1, 2, 1]])
    got, _ = run(nodes, {"x": X}, {"w": w, "widths": widths.ravel()})
    assert_near(got, np.pad(convolve(X, w), widths.T, mode))


def test_branches_are_joined_channels_last():
    a, b = sample((5, 21, 1, 1), seed=1), sample((18, 21, 1, 1), seed=2)
    nodes = [node("Conv", ["x", "a"], ["p"]), node("Conv", ["x", "b"], ["q"])]
    nodes.append(node("Concat", ["p", "x", "q"], ["y"], axis=1))
    want = np.concatenate([convolve(X, a), X, convolve(X, b)], 1)
    assert_near(run(nodes, {"x": X}, {"a": a, "b": b})[0], want)


def test_one_weight_folded_in_two_ways_is_packed_twice():
    w, k = sample((4, 21, 1, 1)), np.float32(3)
    for op_type, factor in [("Mul", 3), ("Div", 1 / 3)]:
        nodes = [node("Conv", ["x", "w"], ["c"]), node(op_type, ["c", "k"], ["t"])]
        nodes += [node("Conv", ["x", "w"], ["d"], strides=[1, 1]), node("Max", ["t", "d"], ["y"])]
        want = np.maximum(convolve(X, w), convolve(X, w) * factor)
        assert_near(run(nodes, {"x": X}, {"w": w, "k": k})[0], want)


def test_an_activation_fuses_into_a_normalization():
    weights = {"g": sample(21, seed=1), "s": sample(21, seed=2)}
    nodes = [node("InstanceNormalization", ["x", "g", "s"], ["n"]), node("Swish", ["n"], ["y"])]
    got, steps = run(nodes, {"x": X}, weights)
    assert [name for name, _ in steps] == ["GroupNormalization"]
    assert_near(got, run(nodes, {"x": X}, weights, optimize=False)[0])


@pytest.mark.parametrize(
    ("op_type", "weight", "constants"),
    [
        ("Mul", 1e30, [1e10]),
        ("Div", 1e10, [1e-30]),
        ("Div", 1e-10, [1e-40]),
        ("BatchNormalization", 1e30, [1e10, 0, 0, 1]),
        ("BatchNormalization", 1, [1, 0, 0, 0]),
    ],
)
def test_a_fold_that_would_overflow_is_declined(op_type, weight, constants):
    weights = {f"k{i}": np.float32([each]) for i, each in enumerate(constants)}
    attributes = {"epsilon": 0.0} if len(constants) > 1 else {}
    nodes = [node("Conv", ["x", "w"], ["c"]), node(op_type, ["c", *weights], ["y"], **attributes)]
    weights["w"] = np.float32([weight, -weight]).reshape(1, 2, 1, 1)
    feed = {"x": np.float32([2e-10, 1e-10]).reshape(1, 2, 1, 1)}
    got, steps = run(nodes, feed, weights)
    assert len(steps) == 2
    assert got.item() > 0
    assert got == run(nodes, feed, weights, optimize=False)[0]
