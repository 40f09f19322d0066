"""QDQ groups run on the integer kernels, and give what their nodes give in float32."""

from collections import Counter
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

from ortcore_cpu._lowering import Emitter
from tests.support.cpu import cpu_session, sample
from tests.support.graphs import normal, parse, run_onnxruntime

BYTES = [np.uint8, np.int8]
IMAGE = (2, 8, 7, 9)
f32 = np.float32


def check(body, feed, *, exact=False, outputs="y", opset=21, **weights):
    """Compare with onnxruntime's unfused nodes, and count the steps.

    sx and zx are parameters for the input, and sy and zy are others.
    """
    dtype = next(iter(feed.values())).dtype
    middle = 128 if dtype == np.uint8 else 0
    zeros = {"zx": middle - 9, "zy": middle - 30}
    defaults = {"sx": 0.02, "sy": 0.031} | {k: np.array(z, dtype) for k, z in zeros.items()}
    inputs = ", ".join(
        f"{x.dtype.name.removesuffix('32')}{list(x.shape)} {k}" for k, x in feed.items()
    )
    body = body.replace("DQ", "DequantizeLinear").replace(" Q", " QuantizeLinear")
    proto = parse(f"({inputs}) => ({outputs}) {{ {body} }}", opset, **defaults | weights)
    with mock.patch.object(Emitter, "step", autospec=True, side_effect=Emitter.step) as step:
        session = cpu_session(proto)
    for got, want in zip(session.run(None, feed), run_onnxruntime(proto, feed), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert len(np.unique(want)) > 3
        if exact:
            np.testing.assert_array_equal(got, want)
        elif got.dtype == f32:
            np.testing.assert_allclose(got, want, atol=1e-5 * abs(want).max())
        else:  # A float32 sum near a rounding tie may fall on its other side.
            assert abs(got.astype(int) - want).max() <= 1
            assert np.count_nonzero(got != want) <= 1 + want.size // 200
    return Counter(call.args[1] for call in step.call_args_list)


def quantized_weights(shape, axis, dtype=np.int8, by_channel=True):
    """Weights w and a bias b, whose scale is not the product of the others."""
    count = shape[axis]
    sizes = (count,) if by_channel else ()
    scale = (abs(normal(*sizes)) + 1) / f32(200 * np.sqrt(np.prod(shape) / count))
    zero = np.zeros(sizes, dtype) if dtype == np.int8 else sample(sizes, dtype, 5) // 8 + 112
    bias = sample(count, np.int16).astype(np.int32)
    return {"w": sample(shape, dtype, 1), "sw": f32(scale), "zw": zero, "b": bias, "sb": 1e-5}


CONV = "a = DQ(x, sx, zx)  f = DQ<axis=0>(w, sw, zw)  g = DQ(b, sb)  c = Conv{}(a, f, g)"


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize(
    ("weight_type", "by_channel"), [(np.int8, 1), (np.uint8, 1), (np.uint8, 0)]
)
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((70, 8, 1, 1), ""),
        ((20, 8, 3, 3), "<pads=[1, 0, 2, 1], strides=[2, 1]>"),
        ((6, 4, 2, 3), "<group=2, dilations=[2, 3], pads=[4, 4, 4, 4], strides=[5, 6]>"),
        ((16, 1, 3, 3), "<group=8>"),
        ((8, 1, 3, 3), '<group=8, auto_pad="SAME_UPPER", strides=[2, 2]>'),
    ],
)
def test_a_convolution_is_one_step(dtype, weight_type, by_channel, shape, attributes):
    weights = quantized_weights(shape, 0, weight_type, by_channel)
    feed, body = {"x": sample(IMAGE, dtype)}, CONV.format(attributes)
    assert check(f"{body}  y = Q(c, sy, zy)", feed, **weights) == {"IntegerConv": 1}
    assert check(body, feed, outputs="c", **weights) == {"IntegerConv": 1}


@pytest.mark.parametrize("channels", [3, 16, 32, 83, 144])
@pytest.mark.parametrize("kernel", [(3, 3), (5, 5), (1, 2), (7, 1)])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("depthwise", [False, True])
def test_convolutions_of_any_width(channels, kernel, stride, depthwise):
    weights = quantized_weights((channels, 1 if depthwise else channels, *kernel), 0)
    attributes = f"<group={channels**depthwise}, pads=[2, 1, 0, 1], strides=[{stride}, {stride}]>"
    body, feed = CONV.format(attributes), {"x": sample((2, channels, 11, 13), np.uint8)}
    assert check(f"{body}  y = Q(c, sy, zy)", feed, **weights) == {"IntegerConv": 1}


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize(
    ("activation", "lowest_zero", "clips"),
    [
        ("Relu(c)", True, 0),
        ("Relu(c)", False, 1),
        ("Clip(c, zero, nine)", True, 0),
        ("Clip(c, zero, one)", True, 1),
        ("Clip(c, , one)", False, 1),
    ],
)
def test_an_activation_is_folded_into_the_range(dtype, activation, lowest_zero, clips):
    weights = quantized_weights((5, 8, 3, 3), 0) | {"zero": 0.0, "one": 1.0, "nine": 9.0}
    weights |= {"zy": dtype(np.iinfo(dtype).min)} if lowest_zero else {}
    body = f"{CONV.format('')}  r = {activation}  y = Q(r, sy, zy)"
    assert check(body, {"x": sample(IMAGE, dtype)}, **weights) == Counter(IntegerConv=1, Clip=clips)


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize(
    ("shape", "axis", "body"),
    [
        ((37, 70), 1, "c = MatMul(a, f)"),
        ((37, 70), 1, "m = MatMul(a, f)  c = Add(m, g)"),
        ((37, 70), 1, "c = Gemm<alpha=0.5>(a, f, g)"),
        ((70, 37), 0, "c = Gemm<transB=1>(a, f, g)"),
        ((70, 37), 0, "m = Gemm<transB=1>(a, f)  c = Add(m, g)"),
    ],
)
def test_a_matmul_is_one_step(dtype, shape, axis, body):
    body = f"a = DQ(x, sx, zx)  f = DQ<axis={axis}>(w, sw, zw)  {body}  y = Q(c, sy, zy)"
    weights = quantized_weights(shape, axis) | {"g": normal(70)}
    assert check(body, {"x": sample((9, 37), dtype)}, **weights) == {"IntegerMatMul": 1}


@pytest.mark.parametrize("dtype", BYTES)
def test_a_matmul_of_two_activations_is_one_step(dtype):
    body = "a = DQ(x, sx, zx)  f = DQ(k, sy, zy)  c = MatMul(a, f)  y = Q(c, s, zx)"
    feed = {"x": sample((2, 3, 9, 18), dtype), "k": sample((3, 18, 70), dtype)}
    assert check(body, feed, s=0.5) == {"IntegerMatMul": 1}


def test_weights_that_the_model_quantises_are_quantised_once():
    body = """q = Q<axis=0>(real, sw, zw)  f = DQ<axis=0>(q, sw, zw)  a = DQ(x, sx, zx)
        p = Pad(a, widths)  y = Conv(p, f)"""
    weights = quantized_weights((5, 8, 3, 3), 0) | {"real": normal(5, 8, 3, 3) / 20}
    weights["widths"] = np.int64([0, 0, 1, 2, 0, 0, 1, 0])
    assert check(f" {body}", {"x": sample(IMAGE, np.int8)}, **weights) == {"IntegerConv": 1}


@pytest.mark.parametrize("dtype", BYTES)
def test_a_shared_input_serves_several_groups_and_a_float_reader(dtype):
    body = f"""{CONV.format("")}  q = Q(c, sy, zy)  d = DQ(q, sy, zy)
        s = Add(d, a)  y = Q(s, ss, zx)  n = Neg(a)"""
    weights = quantized_weights((8, 8, 1, 1), 0)
    steps = check(body, {"x": sample(IMAGE, dtype)}, outputs="y, n", ss=0.04177, **weights)
    assert steps == {"IntegerConv": 1, "DequantizeLinear": 1, "Neg": 1}


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("weight_type", BYTES)
@pytest.mark.parametrize(("filters", "groups"), [(83, 1), (64, 1), (6, 2), (8, 8)])
@pytest.mark.parametrize(
    ("pixels", "scale", "adds"), [((7, 9), "sy", 0), ((1, 9), "sy", 1), ((7, 9), "sx", 1)]
)
def test_a_residual_is_added_by_the_convolution(
    dtype, weight_type, filters, groups, pixels, scale, adds
):
    """Unless it broadcasts, or the result is read with another scale than it was written with."""
    body = f"""{CONV.format(f"<group={groups}>")}  q = Q(c, sy, zy)  d = DQ(q, {scale}, zy)
        e = DQ(k, sk, zx)  s = Add(e, d)  y = Q(s, ss, zx)"""
    weights = quantized_weights((filters, 8 // groups, 1, 1), 0, weight_type)
    weights["sw"] *= 3  # So that some results saturate before they are added.
    feed = {"x": sample(IMAGE, dtype), "k": sample((2, filters, *pixels), dtype, 1)}
    steps = check(body, feed, sk=0.01713, ss=0.04177, **weights)
    assert steps == Counter(IntegerConv=1, QLinearAdd=adds)


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("name", ["Add", "Mul"])
def test_sums_and_products_are_exact(dtype, name):
    body = f"a = DQ(x, sx, zx)  b = DQ(k, sy)  c = {name}(a, b)  y = Q(c, sy, zy)"
    feed = {"x": sample(IMAGE, dtype), "k": sample((8, 1, 1), dtype) // 4}
    assert check(body, feed, exact=True) == {f"QLinear{name}": 1}


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize(
    "pool",
    [
        "GlobalAveragePool",
        "AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>",
        "AveragePool<kernel_shape=[3, 2], pads=[1, 1, 0, 1], strides=[2, 2], count_include_pad=1>",
    ],
)
def test_an_average_is_one_step(dtype, pool):
    body = f"a = DQ(x, sx, zx)  c = {pool}(a)  y = Q(c, s, zy)"
    assert check(body, {"x": sample((2, 300, 5, 4), dtype)}, s=0.01237) == {"IntegerAveragePool": 1}


MOVES = {
    "Transpose": "c = Transpose<perm=[0, 2, 3, 1]>(a)",
    "MaxPool": "c = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[2, 2]>(a)",
    "Pad": "c = Pad(a, widths)",
    "Resize": "c = Resize(a, , factors)",
    "Slice": "c = Slice(a, one, three, one)",
    "Gather": "c = Gather<axis=2>(a, three)",
    "Split": "c, unread = Split<axis=1, num_outputs=2>(a)",
    "Concat": "c = Concat<axis=1>(a, a)",
    "DepthToSpace": "c = DepthToSpace<blocksize=2>(a)",
}
MOVE_OPERANDS = {
    "widths": np.int64([0, 0, 1, 2, 0, 0, 3, 0]),
    "factors": f32([1, 1, 2, 2]),
    "one": np.int64([1]),
    "three": np.int64([3]),
}


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("name", MOVES)
def test_elements_move_as_bytes(dtype, name):
    feed, body = {"x": sample(IMAGE, dtype)}, f"a = DQ(x, sx, zx)  {MOVES[name]}"
    steps = check(f"{body}  y = Q(c, sx, zx)", feed, exact=True, **MOVE_OPERANDS)
    assert steps == {"Pool" if name == "MaxPool" else name: 1}
    assert "LookUp" in check(f"{body}  y = Q(c, sy, zy)", feed, exact=True, **MOVE_OPERANDS)


@pytest.mark.parametrize("result", BYTES)
def test_functions_of_one_tensor_are_a_lookup(result):
    body = """a = DQ(x, sx, zx)  s = Sigmoid(a)  q = Q(s, small, zy)  d = DQ(q, small, zy)
        m = Mul(a, d)  r = Q(m, sy, zy)  e = DQ(r, sy, zy)  h = Mul(e, half)  t = Tanh(h)
        y = Q(t, small, z)"""
    steps = check(body, {"x": sample(IMAGE, np.uint8)}, small=0.007, half=0.5, z=result(20))
    assert steps["LookUp"] == 2


@pytest.mark.parametrize(
    ("body", "weights", "kept"),
    [
        ("f = DQ<axis=1>(w, sw, zw)  c = Conv(a, f)", {}, "IntegerConv"),
        ("p = DQ(x, sw)  f = DQ<axis=0>(w, sw, zw)  c = Conv(p, f)", {}, "IntegerConv"),
        (
            "f = DQ(w, sx)  c = Conv(a, f)",
            {"w": sample((8, 8, 1, 1), np.int16) // 999},
            "IntegerConv",
        ),
        ("f = DQ<axis=0>(m, s)  c = MatMul(a, f)", {}, "IntegerMatMul"),
        ("f = DQ(m, sx)  r = Flatten<axis=3>(a)  c = Gemm<beta=2.0>(r, f, s)", {}, "IntegerMatMul"),
        ("f = DQ(m, sx)  n = Abs(f)  c = Add(n, f)", {}, "QLinearAdd"),
        ("k = Cast<to=3>(x)  f = DQ(k, sx)  c = Add(a, f)", {}, "QLinearAdd"),
        ("c = Mul(a, s)", {"s": normal(9)}, "LookUp"),
        ("p = DQ(x, s, zx)  c = MaxPool<kernel_shape=[2, 2]>(p)", {"s": -0.02}, "LookUp"),
        ('c = Resize<mode="linear">(a, , s)', {"s": f32([1, 1, 2, 2])}, "LookUp"),
    ],
)
def test_near_misses_stay_in_float32(body, weights, kept):
    others = {"m": sample((9, 9), np.int8), "s": abs(normal(9)) / 300}
    weights = quantized_weights((8, 8, 1, 1), 0) | others | weights
    body = f"a = DQ(x, sx, zx)  {body}  y = Q(c, sy, zy)"
    assert kept not in check(body, {"x": sample(IMAGE, np.uint8)}, **weights)


def test_a_result_that_is_also_read_in_float32_is_not_requantised_in_place():
    body, weights = f"{CONV.format('')}  y = Q(c, sy, zy)", quantized_weights((5, 8, 1, 1), 0)
    steps = check(body, {"x": sample(IMAGE, np.uint8)}, outputs="y, c", **weights)
    assert steps == {"IntegerConv": 1, "QuantizeLinear": 1}


@pytest.mark.parametrize("depth", [33025, 33026, 70000])
def test_the_longest_sums_do_not_overflow(depth):
    body = "a = DequantizeLinear(x, s)  f = DequantizeLinear(w, s, z)  y = MatMul(a, f)"
    weights = {"w": np.full((depth, 1), -128, np.int8), "s": 1.0, "z": np.int8(127)}
    session = cpu_session(parse(f"(uint8[1, {depth}] x) => (y) {{ {body} }}", **weights))
    (y,) = session.run(None, {"x": np.full((1, depth), 255, np.uint8)})
    assert y.item() == pytest.approx(-255 * 255 * depth, rel=1e-3)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
@pytest.mark.parametrize("zero", ["", ", z"])
@pytest.mark.parametrize(("depth", "block"), [(64, 32), (75, 16), (48, 24)])
def test_weights_in_blocks_stay_compressed(dtype, zero, depth, block):
    blocks = -(-depth // block)
    weights = {
        "w": sample((depth, 21), np.uint8).astype(dtype),
        "z": sample((blocks, 21), np.uint8, 1).astype(dtype),
        "s": normal(blocks, 21),
    }
    body = f"f = DQ<axis=0, block_size={block}>(w, s{zero})  y = MatMul(x, f)"
    assert ("BlockMatMul" in check(body, {"x": normal(3, depth)}, **weights)) == (block != 24)
