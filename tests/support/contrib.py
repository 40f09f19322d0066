"""Compares one of onnxruntime's own operators with what onnxruntime makes of it."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from ortcore._loading import load_model
from ortcore_providers import ElementType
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
    results = cpu_session(proto).run(None, feed)
    assert_rule_holds(proto, results)
    return results


def assert_rule_holds(proto, results):
    """Check the operator's rule against real results: with exact inputs, then with ever less."""
    proto = onnx.ModelProto.FromString(proto.SerializeToString())
    for hidden in ("nothing", "sizes", "ranks"):
        for tensor_type in (info.type.tensor_type for info in proto.graph.input):
            for dimension in tensor_type.shape.dim if hidden == "sizes" else ():
                dimension.dim_param = "n"
            if hidden == "ranks":
                tensor_type.ClearField("shape")
        for value, result in zip(load_model(proto).graph.outputs, results, strict=True):
            assert value.element_type is ElementType.of(result.dtype)
            assert_hint_holds(value.shape, result.shape, f"with {hidden} hidden")


def assert_hint_holds(hint, shape, message):
    if hint is not None:
        assert len(hint) == len(shape), message
        for claimed, size in zip(hint, shape, strict=True):
            assert claimed == size or not isinstance(claimed, int), message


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
    assert_rule_holds(proto, want)


def normal(*shape):
    """Values that differ from call to call, yet are the same in every run of a test."""
    return RANDOM.standard_normal(shape).astype(np.float32)


def reseed():
    RANDOM.bit_generator.state = np.random.default_rng(0).bit_generator.state


RANDOM = np.random.default_rng(0)
