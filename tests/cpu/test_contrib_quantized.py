"""onnxruntime's own quantised operators, against NumPy and against onnxruntime."""

from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import ortcore
from ortcore.errors import InvalidArgument
from ortcore_cpu._lowering import Emitter
from tests.support.contrib import assert_as_onnxruntime, contrib_model, ours, theirs
from tests.support.cpu import cpu_session, run_operator, sample
from tests.support.graphs import parse
from tests.support.models import model, node, tensor
from tests.support.steps import step_names
from tests.support.windows import assert_near

f32 = np.float32


def weights(*shape, seed=1):
    """Of seven bits, because without VNNI onnxruntime's sums of wider ones saturate."""
    return sample(shape, np.int8, seed) // 2


def assert_within_a_code(op_type, *inputs, **settings):
    (got,), (want,) = ours(op_type, *inputs, **settings), theirs(op_type, *inputs, **settings)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert len(np.unique(want)) > 2
    assert np.abs(got.astype(int) - want).max() <= 1


def pack_values(quantized, bits):
    quantized = np.pad(quantized, [(0, 0), (0, -quantized.shape[1] % (8 // bits))])
    groups = quantized.reshape(len(quantized), -1, 8 // bits) << np.arange(0, 8, bits)
    return groups.sum(-1).astype(np.uint8)


def block_weights(depth, columns, bits, block, zeros):
    """Return B, the scales and the zero points, and the matrix that they stand for."""
    blocks = -(-depth // block)
    quantized = sample((columns, blocks * block), np.uint8) >> (8 - bits)
    scales, points = sample((columns, blocks), seed=1), np.full((columns, blocks), 2 ** (bits - 1))
    given = None
    if zeros == "packed":
        points = sample(points.shape, np.uint8, 2) >> (8 - bits)
        given = pack_values(points, bits)
    elif zeros == "float":
        given = points = sample(points.shape, seed=2) + 2
    real = (quantized - points.repeat(block, 1).astype(float)) * scales.repeat(block, 1)
    return (pack_values(quantized, bits).reshape(columns, blocks, -1), scales, given), real[
        :, :depth
    ].T


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", [None, "packed", "float"])
@pytest.mark.parametrize(("depth", "columns", "block"), [(37, 5, 16), (600, 70, 128)])
@pytest.mark.parametrize("constant", [(), (1, 2, 3)])
def test_block_weights_multiply_as_their_floats_do(bits, zeros, depth, columns, block, constant):
    operands, real = block_weights(depth, columns, bits, block, zeros)
    settings = {"K": depth, "N": columns, "bits": bits, "block_size": block, "constant": constant}
    for rows, bias in [((1,), None), ((1, 2), sample(columns)), ((3, 67), sample(columns))]:
        a = sample((*rows, depth), seed=3)
        (got,) = ours("MatMulNBits", a, *operands, None, bias, **settings)
        assert_near(got, a @ real + (0 if bias is None else bias), 1e-5)


@pytest.mark.parametrize("order", [None, np.arange(96, dtype=np.int32) % 3])
@pytest.mark.parametrize(("dtype", "tolerance"), [(f32, 1e-4), (np.float16, 5e-2)])
def test_block_weights_are_read_as_onnxruntime_reads_them(order, dtype, tolerance):
    (b, scales, zeros), _ = block_weights(96, 20, 4, 32, "packed")
    zeros = zeros if order is None else None  # With g_idx, onnxruntime 1.32 ignores them.
    inputs = sample((3, 96), dtype), b, (scales / 8).astype(dtype), zeros, order
    settings = {"K": 96, "N": 20, "bits": 4, "block_size": 32, "constant": (1, 2, 3)}
    assert_as_onnxruntime("MatMulNBits", *inputs, tolerance=tolerance, **settings)


def test_g_idx_picks_the_zero_point_too():
    operands, real = block_weights(64, 3, 4, 16, "packed")
    order, settings = np.arange(64, dtype=np.int32) // 16, {"K": 64, "N": 3, "block_size": 16}
    assert_near(ours("MatMulNBits", np.eye(64, dtype=f32), *operands, order, **settings)[0], real)


@pytest.mark.parametrize("wrong", [{"K": 64}, {"N": 3}, {"bits": 3}, {"block_size": 24}], ids=str)
@pytest.mark.parametrize("constant", [(), (1, 2)])
def test_block_weights_that_do_not_fit_are_refused(wrong, constant):
    operands, _ = block_weights(32, 4, 4, 16, None)
    settings = {"K": 32, "N": 4, "bits": 4, "block_size": 16, "constant": constant} | wrong
    with pytest.raises(ortcore.OrtError, match="tested"):
        ours("MatMulNBits", sample((1, 32)), *operands[:2], **settings)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_rows_are_gathered_from_packed_bytes(bits, has_zeros):
    (b, scales, zeros), real = block_weights(48, 9, bits, 16, has_zeros and "packed")
    indices = np.array([[8, 0], [-2, 3]])
    inputs, settings = (b.reshape(9, -1), indices, scales, zeros), {"bits": bits, "block_size": 16}
    assert_near(ours("GatherBlockQuantized", *inputs, **settings)[0], real.T[indices])
    assert_as_onnxruntime("GatherBlockQuantized", *inputs, **settings)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_four_bit_tensors_are_gathered_along_any_axis(dtype, axis, has_zeros):
    data, zeros = (sample(shape, np.int8).astype(dtype) for shape in [(3, 40, 4), (3, 3, 4)])
    inputs = data, np.array([2, -1]), sample(zeros.shape), zeros if has_zeros else None
    settings = {"gather_axis": axis, "block_size": 16, "constant": (0, 3)}
    assert_as_onnxruntime("GatherBlockQuantized", *inputs, **settings)


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn])
@pytest.mark.parametrize(("block_size", "blocks"), [(16, (5, 3)), (0, (5, 1)), (0, (1, 1))])
def test_rows_are_gathered_from_small_floats(dtype, block_size, blocks):
    data, scales, indices = sample((5, 40)).astype(dtype), sample(blocks), np.int32([4, 0, -2])
    want = data.astype(np.float32) * scales.repeat(block_size or 40, 1)[:, :40]
    settings = {"block_size": block_size, "constant": (0, 2)}
    assert_near(ours("GatherBlockQuantized", data, indices, scales, **settings)[0], want[indices])
    assert_as_onnxruntime("GatherBlockQuantized", data, indices, scales, **settings)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_an_index_out_of_range_gathers_zeros(dtype):
    inputs = sample((3, 12), np.uint8), np.array([3, 1, -4]), sample((3, 3), dtype)
    settings = {"bits": 2, "block_size": 16}
    (y,) = ours("GatherBlockQuantized", *inputs, **settings)
    assert y.any(1).tolist() == [False, True, False]
    assert_as_onnxruntime("GatherBlockQuantized", *inputs, **settings)
    with pytest.raises(InvalidArgument, match=r"the scales must have the shape \[3, 2\]"):
        ours("GatherBlockQuantized", *inputs, bits=2, block_size=32)


@pytest.mark.parametrize("shape", [(), (21,)])
@pytest.mark.parametrize("constant", [(), (1,)])
def test_matmuls_with_float_results(shape, constant):
    b, bias = weights(33, 21), sample(21)
    scale, zero = sample(shape) / 64, np.asarray(weights(*shape))
    a = sample((2, 5, 33))
    assert_as_onnxruntime("DynamicQuantizeMatMul", a, b, scale, zero, bias, constant=constant)
    inputs = sample(a.shape, np.uint8), b, f32(0.01), scale, np.uint8(99), zero, bias
    assert_as_onnxruntime("MatMulIntegerToFloat", *inputs, constant=constant)


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("c_shape", [(7,), (1, 7), (5, 7), (5, 1)])
@pytest.mark.parametrize("constant", [(), (3,)])
def test_gemm(transposed, c_shape, constant):
    a, b = sample((5, 9), np.uint8), weights(9, 7)
    a, b = (a.T.copy(), b.T.copy()) if transposed else (a, b)
    c = sample(c_shape, np.int16).astype(np.int32)
    inputs = a, f32(0.1), np.uint8(120), b, sample(7) / 9, weights(7), c
    settings = {"transA": transposed, "transB": transposed, "alpha": 0.5, "constant": constant}
    assert_as_onnxruntime("QGemm", *inputs, **settings)
    assert_within_a_code("QGemm", *inputs, f32(3), np.uint8(128), **settings)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_layers_between_two_conversions(dtype):
    def quantized(*shape):
        return sample(shape, dtype, len(shape)), f32(0.02 * len(shape)), dtype(7)

    x, row, y = quantized(2, 3, 6, 5), quantized(5), (f32(0.1), dtype(11))
    unit = f32(1 / 256), dtype(np.iinfo(dtype).min)
    assert_within_a_code("QLinearAdd", *x, *row, *y)
    assert_within_a_code("QLinearMul", *x, *row, *y)
    assert_within_a_code("QLinearSigmoid", *x, *unit)
    assert_within_a_code("QLinearLeakyRelu", *x, *y, alpha=0.3)
    assert_within_a_code("QLinearConcat", *y, *x, *quantized(2, 1, 6, 5), axis=1)
    assert_within_a_code("QLinearWhere", sample((6, 1), bool), *x, *row, *y)
    for opset in (11, 13):
        assert_within_a_code("QLinearSoftmax", *x, *unit, axis=2, opset=opset)
    for last in (0, 1):
        window = {"kernel_shape": [2, 3], "pads": [1, 1, 0, 1], "strides": [1, 2]}
        assert_within_a_code("QLinearAveragePool", *x, *y, channels_last=last, **window)
        assert_within_a_code("QLinearGlobalAveragePool", *x, *y, channels_last=last)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_conversions(dtype):
    scale, zero = np.abs(sample(3)) / 50, sample(3, dtype)
    assert_as_onnxruntime("QuantizeLinear", sample((2, 3, 4)), scale, zero, axis=1)
    assert_as_onnxruntime("DequantizeLinear", sample((2, 3, 4), dtype), scale, zero, axis=1)


@pytest.mark.parametrize("shape", [(2,), (2, 20)])
@pytest.mark.parametrize("constant", [(), (1, 2, 8, 9, 10, 11)])
def test_lstm_differs_only_by_the_rounding_of_activations(shape, constant):
    parameters = np.abs(sample(shape)) / 300, np.zeros(shape, np.int8)
    inputs = sample((4, 3, 6)), weights(2, 6, 20), weights(2, 5, 20), sample((2, 40))
    assert_as_onnxruntime(
        "DynamicQuantizeLSTM",
        *(*inputs, None, None, None, None, *parameters, *parameters),
        outputs=(0, 1, 2),
        constant=constant,
        tolerance=1e-2,
        hidden_size=5,
        direction="bidirectional",
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("shape", [(2,), (2, 140)])
@pytest.mark.parametrize("batch", [1, 3])
def test_lstm_keeps_its_weights_in_bytes_and_follows_the_float_lstm(dtype, shape, batch):
    scale, zero = (np.abs(sample(shape)) + 1) / 1000, sample(shape, dtype, 3)
    x, bias = sample((5, batch, 22)), sample((2, 280))
    quantized = sample((2, 22, 140), dtype, 1), sample((2, 35, 140), dtype, 2)
    by_gate = 2, -1, 1
    floats = [
        (w.swapaxes(1, 2) - f32(zero).reshape(by_gate)) * scale.reshape(by_gate) for w in quantized
    ]
    settings = {"hidden_size": 35, "direction": "bidirectional"}
    inputs = x, *quantized, bias, *[None] * 4, scale, zero, scale, zero
    with mock.patch.object(Emitter, "packed", autospec=True, side_effect=Emitter.packed) as packed:
        got = run_operator(
            "DynamicQuantizeLSTM",
            *inputs,
            constant=[1, 2, 8, 9, 10, 11],
            domain="com.microsoft",
            **settings,
        )

    assert (
        0 < sum(call.args[3] for call in packed.call_args_list) < sum(w.nbytes for w in floats) / 2
    )
    np.testing.assert_allclose(got, run_operator("LSTM", x, *floats, bias, **settings), atol=0.02)


def test_lstm_may_use_one_matrix_as_both_of_its_weights():
    w, x = weights(1, 5, 20), sample((4, 3, 5))
    constants = {"w": w, "r": w, "s": f32([0.01]), "z": np.int8([0])}
    text = """(float[4, 3, 5] x) => (y) {{
        y = com.microsoft.DynamicQuantizeLSTM<hidden_size=5>(x, w, {}, , , , , , s, z, s, z)
    }}"""
    shared, apart = (parse(text.format(name), **constants) for name in "wr")
    for proto in (shared, apart):
        proto.opset_import.add(domain="com.microsoft", version=1)
    got, want = (cpu_session(proto).run(None, {"x": x})[0] for proto in (shared, apart))
    np.testing.assert_array_equal(got, want)


def test_bnb4_may_read_one_value_twice():
    def multiply(b):
        attributes = "K=16, N=16, block_size=16, quant_type=1"
        body = f"y = com.microsoft.MatMulBnb4<{attributes}>(x, {b}, x)"
        proto = parse(f"(float[16] x) => (y) {{ {body} }}", b=packed)
        proto.opset_import.add(domain="com.microsoft", version=1)
        return cpu_session(proto).run(None, {"x": x})[0]

    x, packed = sample(16), sample(128, np.uint8)
    (want,) = theirs("MatMulBnb4", x, packed, x, K=16, N=16, block_size=16, quant_type=1)
    assert_near(multiply("b"), want)
    with pytest.raises(ortcore.OrtError, match="weights of uint8"):
        multiply("x")


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("segments", [True, False])
def test_quantized_embedding(dtype, segments):
    ids = np.int32([[1, 5, 2, 0], [8, 3, 3, 7]])
    shapes = [(9, 12), (6, 12), (2, 12), (12,), (12,)]
    tables = [sample(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    scales, zeros = [f32(0.01 * n) for n in range(1, 6)], [dtype(7 * n) for n in range(5)]
    if not segments:
        tables[2] = scales[2] = zeros[2] = None
    mask = np.int32([[1, 1, 0, 0], [1, 1, 1, 1]])
    inputs = ids, ids % 2 if segments else None, *tables, mask, *scales, *zeros
    constant = [*range(2, 7), *range(8, 18)]
    assert_as_onnxruntime("QEmbedLayerNormalization", *inputs, outputs=(0, 1), constant=constant)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("name", ["Add", "Mul"])
@pytest.mark.parametrize(
    "shapes", [((3, 37), (3, 37)), ((2, 1, 19), (5, 1)), ((), (70,)), ((33,), (1,)), ((0,), (1,))]
)
def test_sums_and_products_round_as_the_float_operators_do(dtype, name, shapes):
    a, b = (np.asarray(sample(shape, dtype, seed)) for seed, shape in enumerate(shapes))
    (got,) = ours(f"QLinear{name}", a, f32(0.3), dtype(7), b, f32(0.01), None, f32(0.25), dtype(9))
    real = (a.astype(f32) - 7) * f32(0.3), b.astype(f32) * f32(0.01)
    quantized = np.rint((np.add if name == "Add" else np.multiply)(*real) / f32(0.25)) + 9
    limits = np.iinfo(dtype)
    np.testing.assert_array_equal(
        got, quantized.clip(limits.min, limits.max).astype(dtype), strict=True
    )


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("channels_last", "group"), [(0, 1), (1, 1), (1, 2), (1, 6)])
def test_convolution_with_channels_first_or_last(rank, channels_last, group):
    x = sample((2, *[6] * (rank + 1)), np.uint8)
    w, bias = weights(6, 6 // group, *[3] * rank), np.arange(6, dtype=np.int32) * 99
    inputs = x, f32(0.02), np.uint8(120), w, f32(0.01), np.int8(0), f32(0.1), np.uint8(99), bias
    settings = {"channels_last": channels_last, "group": group, "strides": [2] * rank}
    assert_within_a_code("QLinearConv", *inputs, constant=range(1, 9), **settings)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_max_pool_with_channels_last(dtype, rank):
    x = sample((2, *[7] * rank, 37), dtype)
    window = {"kernel_shape": [3] * rank, "strides": [2] * rank, "pads": [1] * rank + [0] * rank}
    assert_as_onnxruntime("NhwcMaxPool", x, ceil_mode=1, tolerance=0, **window)


@pytest.mark.parametrize("constant", [(), (1, 2)])
@pytest.mark.parametrize(("kind", "transposed"), [(0, 1), (1, 1), (1, 0)])
def test_four_bit_floats(constant, kind, transposed):
    a = sample((2, 3, 37 if transposed else 21))
    stored = sample((37 * 21 + 1) // 2, np.uint8), sample(49, seed=1)
    settings = {"K": 37, "N": 21, "block_size": 16, "quant_type": kind, "transB": transposed}
    if transposed:
        assert_as_onnxruntime("MatMulBnb4", a, *stored, constant=constant, **settings)
    else:  # onnxruntime's CPU kernel has no such form, but it can give the matrix.
        (matrix,) = theirs("MatMulBnb4", np.eye(37, dtype=f32), *stored, **settings | {"transB": 1})
        assert_near(ours("MatMulBnb4", a, *stored, constant=constant, **settings)[0], a @ matrix.T)
    with pytest.raises(ortcore.OrtError, match="389 and 49 elements"):
        ours("MatMulBnb4", a, stored[0][1:], stored[1], constant=constant, **settings)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("order", [1, -1])
def test_a_quantised_swish_is_one_look_up(dtype, order):
    first, second = [["x", "s", "z"], ["gate", "t", "z"]][::order]
    nodes = [
        node("QLinearSigmoid", ["x", "s", "z", "t", "z"], ["gate"], domain="com.microsoft"),
        node("QLinearMul", [*first, *second, "s", "z"], ["y"], domain="com.microsoft"),
    ]
    x = sample((3, 700), dtype)
    typed = [tensor(name, x.shape, helper.np_dtype_to_tensor_dtype(x.dtype)) for name in "xy"]
    parameters = {"s": f32(0.05), "t": f32(0.011), "z": dtype(30)}
    proto = model(nodes, typed[:1], typed[1:], domains=[("com.microsoft", 1)], **parameters)
    (got,) = cpu_session(proto).run(None, {"x": x})

    steps = x.astype(float) - 30
    gate = np.rint(1 / (1 + np.exp(-0.05 * steps)) / 0.011) * 0.011
    assert np.abs(got - np.rint(steps * gate + 30)).max() <= 1
    np.testing.assert_array_equal(got, cpu_session(proto, optimize=False).run(None, {"x": x})[0])
    assert step_names(proto)[-2:] == ["QLinearMul", "LookUp"]


@pytest.mark.parametrize(
    ("pads", "want"), [([0, 0], [20, 40, 55]), ([1, 1], [10, 30, 50, 30])], ids=str
)
def test_a_window_that_overhangs_the_pads_averages_as_the_float_operator_does(pads, want):
    """onnxruntime's quantised kernel divides by the whole window, unlike its AveragePool."""
    x, parameters = np.uint8([[[10, 20, 30, 40, 50, 60]]]), (f32(1), np.uint8(0)) * 2
    window = {"kernel_shape": [3], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}
    assert theirs("AveragePool", f32(x), domain="", pads=pads, **window)[0].tolist() == [[want]]
    assert ours("QLinearAveragePool", x, *parameters, pads=pads, **window)[0].tolist() == [[want]]


@pytest.mark.parametrize("ones", [(1,), (1, 1), (1, 1, 1, 1)], ids=len)
@pytest.mark.parametrize("constant", [(), (1,)])
def test_a_bias_or_a_scale_may_have_leading_ones(ones, constant):
    a, b = sample((2, 3, 8)), weights(8, 5)
    scale, bias = sample(5) / 64, sample(5, seed=2)
    for s, c in [(scale.reshape(*ones, 5), None), (scale, bias.reshape(*ones, 5))]:
        assert_as_onnxruntime("DynamicQuantizeMatMul", a, b, s, None, c, constant=constant)
        inputs = sample(a.shape, np.uint8), b, f32(0.01), s, np.uint8(99), None, c
        assert_as_onnxruntime("MatMulIntegerToFloat", *inputs, constant=constant)


@pytest.mark.parametrize("shapes", [((), (4,)), ((), (4, 1)), ((2, 4, 1), (4,))], ids=str)
@pytest.mark.parametrize("order", [1, -1])
def test_the_scales_of_a_float_result_come_in_either_order(shapes, order):
    a, b = sample((2, 4, 8), np.uint8), weights(8, 4)
    s, t = (sample(shape, seed=seed) / 64 for seed, shape in enumerate(shapes[::order]))
    assert_near(ours("MatMulIntegerToFloat", a, b, s, t)[0], a.astype(int) @ b * s * t)
    assert_as_onnxruntime("MatMulIntegerToFloat", a, b, s, t, constant=[1])


@pytest.mark.parametrize(
    ("depth", "columns", "shape"),
    [(0, 4, (4, 0, 8)), (16, 0, (0, 1, 8)), (0, 0, (0, 0, 8)), (32, 4, (0, 0, 0))],
)
@pytest.mark.parametrize("constant", [(), (1, 2)])
def test_empty_block_weights_are_zeros(depth, columns, shape, constant):
    inputs = sample((2, 3, depth)), np.zeros(shape, np.uint8), sample(0), None, None
    settings = {"K": depth, "N": columns, "bits": 4, "block_size": 16}
    for bias in (None, sample(columns)):
        assert_as_onnxruntime("MatMulNBits", *inputs, bias, constant=constant, **settings)


def test_block_weights_may_prove_empty_only_in_the_run():
    inputs = sample((3, 32)), np.zeros((4, 0, 8), np.uint8), sample(8), None, None, sample(4)
    proto, feed = contrib_model("MatMulNBits", inputs, K=32, N=4, block_size=16)
    proto.graph.input[1].type.tensor_type.shape.dim[1].dim_param = "blocks"
    assert_near(cpu_session(proto).run(None, feed)[0], np.tile(inputs[-1], (3, 1)))


@pytest.mark.parametrize("constant", [(), (1, 2)])
def test_four_bit_floats_may_be_stored_with_padding(constant):
    inputs = sample((3, 16)), sample(40, np.uint8), sample(6, seed=1)
    settings = {"K": 16, "N": 4, "block_size": 16, "quant_type": 1, "constant": constant}
    assert_as_onnxruntime("MatMulBnb4", *inputs, **settings)
