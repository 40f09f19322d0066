"""Compares one of onnxruntime's own operators with what onnxruntime makes of it."""

import numpy as np
import onnxruntime
from onnx import helper

from tests.support.cpu import cpu_session
from tests.support.models import model, node, tensor


def contrib_model(op_type, inputs, outputs=(0,), constant=(), domain="com.microsoft", **attributes):
    """Return a model of one node, and its feed. `outputs` and `constant` list positions."""
    names = ["" if array is None else f"x{i}" for i, array in enumerate(inputs)]
    feed = {name: np.asarray(array) for name, array in zip(names, inputs, strict=True) if name}
    weights = {names[i]: feed.pop(names[i]) for i in constant if names[i]}
    written = [f"y{i}" if i in outputs else "" for i in range(max(outputs) + 1)]

    def result(name):  # onnxruntime infers no type for the scores.
        is_scores = name == "y3" and "Attention" in op_type
        return tensor(name) if is_scores else helper.make_empty_tensor_value_info(name)

    proto = model(
        [node(op_type, names, written, name="tested", domain=domain, **attributes)],
        [tensor(k, v.shape, helper.np_dtype_to_tensor_dtype(v.dtype)) for k, v in feed.items()],
        [result(name) for name in written if name],
        domains=[("com.microsoft", 1)],
        **weights,
    )
    return proto, feed


def ours(op_type, *inputs, **settings):
    proto, feed = contrib_model(op_type, inputs, **settings)
    return cpu_session(proto).run(None, feed)


def theirs(op_type, *inputs, **settings):
    proto, feed = contrib_model(op_type, inputs, **settings)
    return onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feed)


def assert_all_close(got, want, tolerance=2e-5):
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, strict=True)


def assert_as_onnxruntime(op_type, *inputs, tolerance=2e-5, **settings):
    proto, feed = contrib_model(op_type, inputs, **settings)
    want = theirs(op_type, *inputs, **settings)
    for optimize in (True, False):
        assert_all_close(cpu_session(proto, optimize=optimize).run(None, feed), want, tolerance)


def normal(*shape):
    """Values that differ from call to call, yet are the same in every run of a test."""
    return RANDOM.standard_normal(shape).astype(np.float32)


def reseed():
    RANDOM.bit_generator.state = np.random.default_rng(0).bit_generator.state


RANDOM = np.random.default_rng(0)
