"""What the tests that need a device share. They run on the stand-ins, or on a GPU."""

import contextlib
import os

import numpy as np
import onnx
import pytest

import ortcore
from tests.cuda import standin
from tests.support.models import model, node, relative_error, tensor

CUDA = "CUDAExecutionProvider"
ON_STANDINS = os.environ.get("ORTCORE_TEST_CUDA") == "standin"
standins_only = pytest.mark.skipif(not ON_STANDINS, reason="it reads the stand-ins' counters")
gpu_only = pytest.mark.skipif(ON_STANDINS, reason="it needs a real GPU")
# Several roundings of each type, and for float32 the error of a sum of a thousand terms.
TOLERANCES = {"float32": 1e-5, "float16": 5e-3, "bfloat16": 4e-2}


def session(proto, **options):
    """A session in which no node may fall back to another provider."""
    settings = ortcore.SessionOptions()
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return ortcore.InferenceSession(proto, settings, providers=[(CUDA, options)])


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def graph(nodes, feed, **weights):
    """A model with inputs of `feed`'s types and ranks, and the last node's outputs."""
    kind = onnx.helper.np_dtype_to_tensor_dtype
    inputs = [tensor(name, [None] * x.ndim, kind(x.dtype)) for name, x in feed.items()]
    outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in nodes[-1].output]
    return model(nodes, inputs, outputs, opset=23, **weights)


def compute(op_type, *inputs, **attributes):
    feed = {f"x{index}": np.asarray(x) for index, x in enumerate(inputs)}
    return session(graph([node(op_type, list(feed), ["y"], **attributes)], feed)).run(None, feed)[0]


def reference(proto, feed):
    return ortcore.InferenceSession(proto, providers=["ReferenceExecutionProvider"]).run(None, feed)


def assert_close(got, want, tolerance=None):
    assert relative_error(got, np.asarray(want)) <= (tolerance or TOLERANCES[got.dtype.name])


@contextlib.contextmanager
def counting(*names):
    """Yield a list that, after the block, has how much each of the stand-ins' counters rose."""
    before, rises = [standin.counter(name) for name in names], []
    yield rises
    rises += [standin.counter(name) - start for name, start in zip(names, before, strict=True)]
