"""onnxruntime's fused and quantised layers, against onnxruntime."""

import numpy as np
import pytest

from ortcore_providers._lowerings.families import block_weights
from tests.support.contrib import theirs
from tests.support.cpu import sample
from tests.support.lowerings import check_lowered

X, ROW = sample((2, 3, 8)), sample((8,), seed=1)
BYTES, MATRIX = sample((3, 8), np.uint8), sample((8, 8), np.uint8, seed=1)
IDS = np.int32([[0, 2, 1], [1, 1, 0]])
STEP = np.float32(1 / 64), np.uint8(120)
WIDE_STEP = np.float32(0.37), np.uint8(100)


def check_contrib(op_type, *inputs, outputs=1, constant=(), **settings):
    want = theirs(op_type, *inputs, outputs=range(outputs), constant=constant, **settings)
    settings |= {"domain": "com.microsoft", "outputs": outputs, "constant": constant}
    check_lowered(op_type, *inputs, want=want, ulps=256, **settings)


@pytest.mark.parametrize(
    ("op_type", "operands", "settings"),
    [
        ("FastGelu", [X, ROW], {}),
        ("QuickGelu", [X], {}),
        ("SkipLayerNormalization", [X, X[::-1], ROW, ROW, ROW], {"outputs": 4}),
        ("SkipSimplifiedLayerNormalization", [X, X[::-1], ROW], {"outputs": 4}),
        ("EmbedLayerNormalization", [IDS, None, X[0], X[1], None, ROW, ROW], {"outputs": 2}),
        ("FusedMatMul", [X, X], {"transB": 1, "alpha": 0.5}),
        ("FusedGemm", [X[0], X[1].T], {"activation": "LeakyRelu", "activation_alpha": 0.3}),
        ("QLinearAdd", [BYTES, *STEP, BYTES[0], *STEP, *WIDE_STEP], {}),
        ("QLinearGlobalAveragePool", [BYTES[None], *STEP, *WIDE_STEP], {"channels_last": 1}),
        ("QGemm", [BYTES, *STEP, MATRIX, *STEP, IDS[0, :1], *WIDE_STEP], {"transB": 1}),
        ("DynamicQuantizeMatMul", [X, MATRIX, *STEP, ROW], {}),
    ],
)
def test_layers(op_type, operands, settings):
    check_contrib(op_type, *operands, **settings)


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, "packed"), (4, "float"), (8, "packed")])
def test_block_weights_are_unpacked_in_slices(bits, zeros, monkeypatch):
    monkeypatch.setattr(block_weights, "_SLICE_ELEMENTS", 80)
    packed, scales = sample((5, 3, 2 * bits), np.uint8), sample((15,)) / 2**bits
    points = {"packed": sample((5, -(-3 * bits // 8)), np.uint8), "float": sample((15,))}.get(zeros)
    operands = sample((2, 3, 40)), packed, scales, points, None, ROW[:5]
    check_contrib("MatMulNBits", *operands, constant=[1, 2], K=40, N=5, bits=bits, block_size=16)


@pytest.mark.parametrize("zeros", [None, sample((3, 1), np.uint8)])
def test_quantised_rows_are_gathered(zeros):
    operands = sample((3, 16), np.uint8), np.array([[2, -1], [0, 1]]), sample((3, 2)), zeros
    check_contrib("GatherBlockQuantized", *operands, constant=[0], block_size=16, bits=4)
