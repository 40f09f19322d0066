"""Softmax, LogSoftmax, LayerNormalization and RMSNormalization against NumPy in float64."""

import numpy as np
import pytest
from onnx.helper import np_dtype_to_tensor_dtype

from ortcore import OrtError
from tests.support.cpu import cpu_session
from tests.support.graphs import normal
from tests.support.models import model, node, tensor, unary

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# A few units in the last place of each type, as a relative and an absolute error.
TOLERANCES = {np.float32: 3e-6, np.float64: 1e-13, np.float16: 2e-3}
each_type = pytest.mark.parametrize("dtype", TOLERANCES)


def assert_near(got, want, dtype):
    assert (got.shape, got.dtype) == (want.shape, dtype)
    np.testing.assert_allclose(got, want, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])


def spoil(x):
    """Put a NaN and both infinities in a tensor that has room for them."""
    if x.size > 100:
        x.flat[[0, x.size // 2, -1]] = np.nan, np.inf, -np.inf
    return x


@each_type
@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax_runs_along_any_axis(op_type, axis, dtype):
    session = cpu_session(unary(op_type, np_dtype_to_tensor_dtype(np.dtype(dtype)), axis=axis))
    for shape in [(1, 1), (3, 5, 67), (70, 9, 17), (2, 3001), (0, 3), (3, 0)]:
        x = spoil(normal(*shape, dtype=dtype) * 4 + 500)
        shifted = x.astype(float) - x.max(axis, keepdims=True, initial=-np.inf)
        logarithm = shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))

        (y,) = session.run(None, {"x": x})

        assert_near(y, np.exp(logarithm) if op_type == "Softmax" else logarithm, dtype)


def normalize(op_type, outputs, axis, **feed):
    element_type = np_dtype_to_tensor_dtype(feed["x"].dtype)
    proto = model(
        [node(op_type, list(feed), outputs, axis=axis, epsilon=2**-10)],
        [tensor(name, None, element_type) for name in feed],
        [tensor("y", None, element_type), *(tensor(name) for name in outputs[1:] if name)],
        opset=23,
    )
    return cpu_session(proto).run(None, feed)


CASES = [
    ((5, 1), -1, (1,)),
    ((3, 11, 67), -1, (67,)),
    ((3, 11, 67), 1, (11, 67)),
    ((3, 11, 67), 1, (11, 1)),
    ((3, 11, 67), 2, (3, 1, 67)),
    ((3, 11, 67), 2, (3, 11, 67)),
    ((4, 5), 0, ()),
    ((2, 5003), -1, (1, 5003)),
    ((0, 8), -1, (8,)),
    ((3, 0), -1, (0,)),
]


@each_type
@pytest.mark.parametrize(("shape", "axis", "weight_shape"), CASES, ids=str)
def test_layer_normalization_keeps_its_digits_under_an_offset(shape, axis, weight_shape, dtype):
    x = spoil(normal(*shape, dtype=dtype) + 1000)
    scale, bias = (np.asarray(normal(*weight_shape, seed=seed, dtype=dtype)) for seed in (1, 2))
    axes = tuple(range(axis % x.ndim, x.ndim))
    mean = x.astype(float).mean(axes, keepdims=True)
    factor = 1 / np.sqrt(((x - mean) ** 2).mean(axes, keepdims=True) + 2**-10)

    y, means, factors = normalize("LayerNormalization", ["y", "m", "f"], axis, x=x, s=scale, b=bias)
    (unbiased,) = normalize("LayerNormalization", ["y"], axis, x=x, s=scale)

    # The mean's last bit, 1e-13 at this offset, is itself uncertain in float64.
    slack = max(TOLERANCES[dtype], 1e-11)
    np.testing.assert_allclose(y, (x - mean) * factor * scale + bias, slack, slack)
    np.testing.assert_allclose(unbiased, (x - mean) * factor * scale, slack, slack)
    assert (y.shape, y.dtype) == (shape, dtype)
    assert_near(means, mean, np.float32)
    assert_near(factors, factor, np.float32)


@each_type
@pytest.mark.parametrize(("shape", "axis", "weight_shape"), CASES, ids=str)
def test_rms_normalization(shape, axis, weight_shape, dtype):
    x, scale = spoil(normal(*shape, dtype=dtype)), np.asarray(normal(*weight_shape, dtype=dtype))
    squares = (x.astype(float) ** 2).mean(tuple(range(axis % x.ndim, x.ndim)), keepdims=True)

    (y,) = normalize("RMSNormalization", ["y"], axis, x=x, s=scale)

    assert_near(y, x / np.sqrt(squares + 2**-10) * scale, dtype)


@pytest.mark.parametrize(
    ("axis", "weight_shape", "message"),
    [(2, (4,), "axis 2"), (1, (5,), "broadcast"), (1, (2, 3, 4), "broadcast")],
)
def test_a_bad_axis_or_scale_is_refused(axis, weight_shape, message):
    with pytest.raises(OrtError, match=message):
        normalize("LayerNormalization", ["y"], axis, x=normal(3, 4), s=normal(*weight_shape))
