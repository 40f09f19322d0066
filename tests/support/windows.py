"""Convolutions in float64 NumPy, and the models that test them."""

import numpy as np
from onnx import helper

import ortcore
from ortcore_providers import OPSET
from tests.support.cpu import run_nodes
from tests.support.models import model, node, tensor


def convolve(x, w, bias=None, group=1, strides=None, dilations=None, pads=None):
    rank = x.ndim - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads or [0] * 2 * rank
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    x = x.reshape(len(x), group, w.shape[1], *x.shape[2:])
    filters = w.astype(np.float64).reshape(group, len(w) // group, *w.shape[1:])
    y = 0
    for tap in np.ndindex(w.shape[2:]):
        axes = zip(tap, w.shape[2:], x.shape[3:], strides, dilations, strict=True)
        taken = [slice(j * d, n - (k - 1 - j) * d, s) for j, k, n, s, d in axes]
        y = y + np.einsum("bgc...,gmc->bgm...", x[..., *taken], filters[..., *tap])
    y = y.reshape(len(x), len(w), *y.shape[3:])
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


def assert_near(got, want, tolerance=2e-6):
    """No element is further from `want` than `tolerance` times the largest."""
    assert got.shape == want.shape
    bound = tolerance * np.abs(want[np.isfinite(want)]).max(initial=1e-30)
    np.testing.assert_allclose(got.astype(np.float64), want, rtol=0, atol=bound)


def run_channels_last(op_type, x, *constants, **attributes):
    """Run one node on float32 that a pool of one element has left channels-last."""
    weights = {f"c{i}": array for i, array in enumerate(constants) if array is not None}
    names = ["" if array is None else f"c{i}" for i, array in enumerate(constants)]
    nodes = [
        node("MaxPool", ["x"], ["last"], kernel_shape=[1] * (x.ndim - 2)),
        node(op_type, ["last", *names], ["y"], **attributes),
    ]
    return run_nodes(nodes, {"x": x}, ["y"], weights)[0]


def run_reference(op_type, *inputs, outputs=1, **attributes):
    """As `run_operator`, but on the reference provider."""
    names = ["" if array is None else f"x{i}" for i, array in enumerate(inputs)]
    feed = {name: np.asarray(a) for name, a in zip(names, inputs, strict=True) if name}
    written = [f"y{i}" for i in range(outputs)]
    declared = [tensor(k, None, helper.np_dtype_to_tensor_dtype(v.dtype)) for k, v in feed.items()]
    results = [helper.make_empty_tensor_value_info(name) for name in written]
    proto = model([node(op_type, names, written, **attributes)], declared, results, OPSET)
    session = ortcore.InferenceSession(proto, providers=["ReferenceExecutionProvider"])
    arrays = session.run(None, feed)
    return arrays[0] if outputs == 1 else arrays
