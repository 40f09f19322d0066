"""The lowerings of Gemm, convolutions and pools, against the reference provider's own loops."""

import numpy as np
import pytest

import ortcore
from tests.support.cpu import sample
from tests.support.lowerings import (
    check_lowered,
    one_node,
    primitives_session,
    run_lowered,
    why_not_lowered,
)
from tests.support.providers import REFERENCE

WINDOWS = [
    {},
    {"strides": [2, 3], "pads": [1, 0, 2, 1]},
    {"dilations": [2, 1], "strides": [1, 2], "pads": [0, 1, 1, 1]},
    {"auto_pad": "SAME_UPPER", "strides": [2, 3]},
    {"auto_pad": "SAME_LOWER", "strides": [3, 2]},
]


def check(op_type, *inputs, **settings):
    proto, feed = one_node(op_type, *inputs, **settings)
    want = ortcore.InferenceSession(proto, providers=[REFERENCE]).run(None, feed)
    check_lowered(op_type, *inputs, want=want, ulps=32, **settings)


@pytest.mark.parametrize(("window", "group"), list(zip(WINDOWS, [1, 2, 4, 1, 2], strict=True)))
def test_convolutions(window, group):
    x, bias = sample((2, 4, 7, 6)), sample((8,))
    check("Conv", x, sample((8, 4 // group, 3, 2)), bias, group=group, constant=[1], **window)
    w = sample((4, 8 // group, 3, 2))
    check("ConvTranspose", x, w, bias, group=group, constant=[1], **window)


@pytest.mark.parametrize("group", [1, 2, 4])
def test_a_convolution_of_few_channels_stacks_its_taps(group):
    x, w = sample((2, 4, 7, 6)), sample((16, 4 // group, 3, 2))
    check("Conv", x, w, group=group, constant=[1], **WINDOWS[2])
    proto, _ = one_node("Conv", x, w, group=group, constant=[1])
    assert primitives_session(proto).explain().partitions[0].operators["MatMul"] == 2


@pytest.mark.parametrize("ceil_mode", [0, 1])
@pytest.mark.parametrize("window", [*WINDOWS, {"strides": [4, 4], "kernel_shape": [8, 1]}])
def test_pools(window, ceil_mode):
    x, window = sample((2, 2, 7, 6)), {"kernel_shape": [3, 2], "ceil_mode": ceil_mode, **window}
    check("MaxPool", x.round(), outputs=2, storage_order=ceil_mode, **window)
    check("LpPool", x, p=3, **window)
    for count_include_pad in (0, 1):
        check("AveragePool", x, count_include_pad=count_include_pad, **window)


def test_special_values_stay_in_their_windows():
    x = sample((1, 2, 9, 9), specials=True)
    check("MaxPool", x, kernel_shape=[2, 2], pads=[1, 1, 1, 1])
    check("ConvTranspose", x, sample((2, 1, 2, 2)), strides=[3, 3], constant=[1])


def test_an_empty_batch():
    x, w = sample((0, 2, 5)), sample((3, 2, 2))
    check_lowered("Conv", x, w, constant=[1], want=sample((0, 3, 4)))
    check_lowered("MaxPool", x, kernel_shape=[2], want=sample((0, 2, 4)))


def test_float16_is_rounded_once():
    x, w = np.ones((1, 1, 40), np.float16), np.float16([[[2048] + [1] * 39]])
    check_lowered("Conv", x, w, constant=[1], want=np.float16([[[2087]]]), ulps=0)
    a, c = np.full((1, 4), 200, np.float16), np.float16([0])
    check_lowered("Gemm", a, a, c, transB=1, alpha=0.125, want=np.float16([[20000]]), ulps=0)


def test_a_window_that_would_be_costly_declines():
    x, far = sample((1, 1, 4)), 10**9
    reason = why_not_lowered("Conv", x, sample((1, 1, 2)), dilations=[far], pads=[far, 0])
    assert "far more memory" in reason
    x, w = sample((1, 1, 64, 64)), sample((1, 1, 64, 64))
    assert "more than 4096 nodes" in why_not_lowered("Conv", x, w)


@pytest.mark.parametrize("p", [1, 2, 10])
def test_powers_neither_overflow_nor_vanish(p):
    x = np.float32([[[3e20, -4e20], [3e-20, 4e-20], [0, 0], [np.inf, 1], [np.nan, 1], [3e4, 1]]])
    want = np.linalg.norm(x.astype(np.float64), p, axis=2, keepdims=True)
    for operator, window in ("GlobalLpPool", {}), ("LpPool", {"kernel_shape": [2]}):
        np.testing.assert_allclose(run_lowered(operator, x, p=p, **window)[0], want, 1e-6)
