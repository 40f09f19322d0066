"""Providers made from kernel tables, in real sessions."""

import math

import numpy as np
import onnxruntime
import pytest

import ortcore
from ortcore_providers import STANDARD_REWRITES, Device, KernelBackend, KernelTable, Provider
from tests.support.acme import AcmeProvider
from tests.support.models import minilm_feed, minilm_path, model, node, ramp, relative_error, tensor

ARITHMETIC = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Sqrt": np.sqrt,
    "MatMul": np.matmul,
    "Erf": np.vectorize(math.erf, otypes=[float]),
}


def softmax(x, axis=-1):
    exponentials = np.exp(x - x.max(axis, keepdims=True))
    return exponentials / exponentials.sum(axis, keepdims=True)


def attention(call, q, k, v, mask):
    batch, heads, *_ = call.geometry
    q, k, v = (x.reshape(batch, x.shape[1], heads, -1).swapaxes(1, 2) for x in (q, k, v))
    y = softmax(call.attributes["scale"] * q @ k.mT + mask) @ v
    return y.swapaxes(1, 2).reshape(call.output.shape)


# MiniLM's compute operators, and none of those that only its shape arithmetic needs.
FUNCTIONS = {name: lambda call, *xs, f=f: f(*xs) for name, f in ARITHMETIC.items()} | {
    "Cast": lambda call, x: x,
    "Gather": lambda call, x, indices: x.take(indices, call.geometry),
    "ReduceMean": lambda call, x: x.mean(call.geometry, keepdims=True),
    "Softmax": lambda call, x: softmax(x, call.geometry),
    "Transpose": lambda call, x: x.transpose(call.geometry),
    "ortcore.Attention": attention,
}
KERNELS = KernelTable()


@KERNELS.kernel(*FUNCTIONS)
@KERNELS.kernel("Cast", dtypes=[np.float32, np.int64])
def compute(call, *inputs):
    call.backend.launched.append(call.node.operator)
    call.output.numpy()[...] = FUNCTIONS[call.node.operator](call, *(x.numpy() for x in inputs))


class Counting(KernelBackend):
    rewrites = STANDARD_REWRITES

    def __init__(self):
        super().__init__(KERNELS)
        self.runs, self.launched = 0, []

    def run(self, program, inputs, context):
        self.runs += 1
        return super().run(program, inputs, context)


class Tiny(Provider, Device):
    name = "TinyExecutionProvider"
    contract_version = 1

    def devices(self):
        return [self]

    def open(self, options):
        self.backend = Counting()
        return self.backend


@pytest.mark.parametrize("optimize", [True, False])
def test_minilm_is_one_partition_and_is_fused_only_into_kernels_that_exist(optimize):
    provider, manager = Tiny(), ortcore.SessionManager(discover=False)
    manager.register(provider)
    options = ortcore.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_session_config_entry("session.disable_reference_fallback", "1")
    if not optimize:
        options.graph_optimization_level = ortcore.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ortcore.InferenceSession(minilm_path(), options, [provider.name], manager=manager)

    feed = minilm_feed([5, 3])
    (want,) = onnxruntime.InferenceSession(minilm_path()).run(None, feed)
    assert relative_error(session.run(None, feed)[0], want) < 1e-5
    launched = provider.backend.launched
    assert provider.backend.runs == 1
    assert launched.count("ortcore.Attention") == (6 if optimize else 0)
    assert launched.count("Erf") == 6


def test_a_small_provider_runs_a_model_and_gives_all_its_memory_back():
    manager = ortcore.SessionManager(discover=False)
    manager.register(AcmeProvider())
    nodes = [
        node("Flatten", ["x"], ["a"]),
        node("MatMul", ["a", "w"], ["b"]),
        node("Add", ["b", "bias"], ["c"]),
        node("Relu", ["c"], ["d"]),
        node("Transpose", ["d"], ["e"]),
        node("ReduceSum", ["e", "axes"], ["y"], keepdims=0),
    ]
    x, w = ramp(3, 2, 2), ramp(4, 5)
    proto = model(nodes, [tensor("x")], [tensor("y")], w=w, bias=np.float32(-140), axes=[0])
    (device,) = manager.get_ep_devices(include_emulated=True)

    with ortcore.InferenceSession(
        proto.SerializeToString(), providers=[AcmeProvider.name], manager=manager
    ) as session:
        want = np.maximum(x.reshape(3, 4) @ w - 140, 0).sum(1)
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], want, strict=True)
        assert device.allocator_stats()["read_only"].bytes_in_use >= w.nbytes
    assert [stats.bytes_in_use for stats in device.allocator_stats().values()] == [0, 0, 0]
