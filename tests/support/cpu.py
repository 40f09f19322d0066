"""Runs operators on the CPU provider alone, and compares what comes out with an oracle."""

import ml_dtypes
import numpy as np
from onnx import helper

import ortcore
from ortcore_providers import OPSET
from tests.fuzz.corpus import CORPUS, Recording
from tests.support.models import model, node, tensor

FLOATS = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
NUMBERS = FLOATS + INTEGERS
SPECIALS = [np.nan, np.inf, -np.inf, 0.0, -0.0]


def cpu_session(proto, threads=2, optimize=True, **config):
    """A session that fails, where another would fall back to the reference provider."""
    options = ortcore.SessionOptions()
    options.intra_op_num_threads = threads
    if not optimize:
        options.graph_optimization_level = ortcore.GraphOptimizationLevel.ORT_DISABLE_ALL
    for key, value in {"disable_reference_fallback": "1", **config}.items():
        options.add_session_config_entry(f"session.{key}", value)
    kind = Recording if CORPUS else ortcore.InferenceSession
    return kind(proto, options, providers=["CPUExecutionProvider"])


def run_nodes(nodes, feed, outputs, weights=None, domains=(), opset=OPSET, **settings):
    """Run a graph whose inputs have the types of `feed`, and no declared shapes."""
    feed = {name: np.asarray(array) for name, array in feed.items()}
    inputs = [tensor(k, None, helper.np_dtype_to_tensor_dtype(v.dtype)) for k, v in feed.items()]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    proto = model(nodes, inputs, results, opset, domains, **(weights or {}))
    return cpu_session(proto, **settings).run(None, feed)


def run_operator(op_type, *inputs, outputs=1, constant=(), domain="", **attributes):
    """Run one node. None omits an input, and `constant` lists those to store in the model.

    Returns the result, or a list of them if `outputs` is not 1.
    """
    names = ["" if array is None else f"x{i}" for i, array in enumerate(inputs)]
    feed = {name: array for name, array in zip(names, inputs, strict=True) if name}
    weights = {names[i]: feed.pop(names[i]) for i in constant}
    written = [f"y{i}" for i in range(outputs)]
    nodes = [node(op_type, names, written, name="tested", domain=domain, **attributes)]
    results = run_nodes(nodes, feed, written, weights, [(domain, 1)] if domain else ())
    return results[0] if outputs == 1 else results


def sample(shape, dtype=np.float32, seed=0, specials=False):
    """Seeded values: floats near zero, with NaN and infinities if asked; integers of any size."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    values = np.asarray(rng.standard_normal(shape))
    if dtype.kind == "O":
        return values.round(2).astype(str).astype(object)
    if dtype.kind == "b":
        return np.asarray(values > 0)
    if specials and values.size:
        values.flat[rng.integers(0, values.size, 2 * len(SPECIALS))] = SPECIALS * 2
    return values.astype(dtype)


def assert_close(got, want, dtype=None, ulps=4):
    """`got` has `dtype` (by default that of `want`), and is `want` to within a few roundings.

    The error allowed is relative to each element, or to 1 for those that are smaller.
    """
    want = np.asarray(want)
    dtype = np.dtype(dtype or want.dtype)
    assert (got.dtype, got.shape) == (dtype, want.shape)
    if dtype not in map(np.dtype, FLOATS):
        np.testing.assert_array_equal(got, want.astype(dtype))
        return
    with np.errstate(all="ignore"):
        want = want.astype(dtype).astype(np.float64)
        got = got.astype(np.float64)
    bound = ulps * float(ml_dtypes.finfo(dtype).eps)
    np.testing.assert_allclose(got, want, rtol=bound, atol=bound)
