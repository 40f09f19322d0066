"""Whole models on the simulated device, and its options."""

import time

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

import ortcore
from ortcore.errors import InvalidArgument, OutOfMemory
from tests.support.models import (
    minilm_feed,
    minilm_path,
    model,
    node,
    ramp,
    relative_error,
    tensor,
    unary,
)

NAME = "SimulatedExecutionProvider"


def session(source, manager=None, **options):
    source = source if isinstance(source, str) else source.SerializeToString()
    return ortcore.InferenceSession(source, providers=[(NAME, options)], manager=manager)


def check_runs_whole(source, feed):
    """The only copies are those of the inputs and outputs, so no node ran anywhere else."""
    simulated = session(source)
    peer = source if isinstance(source, str) else source.SerializeToString()
    expected = onnxruntime.InferenceSession(peer).run(None, feed)
    with ortcore.count_transfers() as transfers:
        results = simulated.run(None, feed)
    for got, want in zip(results, expected, strict=True):
        assert relative_error(got, want) < 1e-5
    assert transfers.copies == len(feed) + len(results)


def weights(**shapes):
    random = np.random.default_rng(0)
    return {name: random.uniform(0.1, 0.5, s).astype(np.float32) for name, s in shapes.items()}


def test_minilm_runs_whole():
    check_runs_whole(minilm_path(), minilm_feed([9, 5]))


def test_minilm_split_with_another_provider_gives_the_same():
    feed = minilm_feed([7])
    (want,) = onnxruntime.InferenceSession(minilm_path()).run(None, feed)
    (got,) = session(minilm_path(), operators="MatMul,Add,Transpose").run(None, feed)
    assert relative_error(got, want) < 1e-5


def test_a_residual_network_runs_whole():
    nodes = [
        node("Conv", ["x", "stem"], ["a"], strides=[2, 2], pads=[1] * 4),
        node("BatchNormalization", ["a", "scale", "bias", "mean", "variance"], ["b"]),
        node("MaxPool", ["b"], ["c"], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        node("Conv", ["c", "block"], ["d"]),
        node("Add", ["c", "d"], ["e"]),
        node("Relu", ["e"], ["f"]),
        node("GlobalAveragePool", ["f"], ["g"]),
        node("Flatten", ["g"], ["h"]),
        node("Gemm", ["h", "head"], ["y"], transB=1),
    ]
    w = weights(stem=(4, 3, 3, 3), block=(4, 4, 1, 1), head=(5, 4))
    w |= weights(scale=4, bias=4, mean=4, variance=4)
    network = model(nodes, [tensor("x", ["n", 3, "h", "w"])], [tensor("y")], **w)
    check_runs_whole(network, {"x": np.sin(ramp(2, 3, 13, 11))})


def test_a_causal_decoder_runs_whole():
    nodes = [
        node("Shape", ["ids"], ["shape"]),
        node("Gather", ["shape", "one"], ["length"]),
        node("Range", ["zero", "length", "one"], ["positions"]),
        node("Gather", ["tokens", "ids"], ["t"]),
        node("Gather", ["places", "positions"], ["p"]),
        node("Add", ["t", "p"], ["h"]),
        node("LayerNormalization", ["h", "scale"], ["n"]),
        node("MatMul", ["n", "projection"], ["qkv"]),
        node("Split", ["qkv"], ["q", "k", "v"], axis=-1, num_outputs=3),
        node("Transpose", ["k"], ["kt"], perm=[0, 2, 1]),
        node("MatMul", ["q", "kt"], ["scores"]),
        node("Shape", ["scores"], ["square"], start=1),
        node("ConstantOfShape", ["square"], ["zeros"]),
        node("Sub", ["zeros", "large"], ["full"]),
        node("Trilu", ["full", "one"], ["mask"]),
        node("Add", ["scores", "mask"], ["masked"]),
        node("Softmax", ["masked"], ["attention"]),
        node("MatMul", ["attention", "v"], ["mixed"]),
        node("Gelu", ["mixed"], ["y"], approximate="tanh"),
    ]
    w = weights(tokens=(10, 4), places=(8, 4), scale=4, projection=(4, 12))
    ids = tensor("ids", ["batch", "length"], TensorProto.INT64)
    decoder = model(nodes, [ids], [tensor("y")], zero=0, one=1, large=np.float32(1e9), **w)
    check_runs_whole(decoder, {"ids": ramp(2, 3, dtype=np.int64)})


def test_a_kernels_error_surfaces_from_run_and_the_session_survives():
    indices = tensor("i", None, TensorProto.INT64)
    nodes = [node("Gather", ["table", "i"], ["y"], name="lookup")]
    lookup = session(model(nodes, [indices], [tensor("y")], table=ramp(3)))
    with pytest.raises(InvalidArgument, match=r"'lookup'.*index 3"):
        lookup.run(None, {"i": np.array([3])})
    assert lookup.run(None, {"i": np.array([-1])})[0].tolist() == [3]


def test_device_id_chooses_the_device():
    manager = ortcore.SessionManager()
    session(unary("Neg"), manager, device_id=1).run(None, {"x": ramp(3)})
    devices = [
        device for device in manager.get_ep_devices(include_emulated=True) if device.ep_name == NAME
    ]
    assert [d.allocator_stats()["default"].allocations > 0 for d in devices] == [False, True]


def test_the_memory_limit_is_kept_and_the_session_survives():
    limited = session(unary("Neg"), memory_limit=1 << 16)
    with pytest.raises(OutOfMemory):
        limited.run(None, {"x": ramp(1 << 16)})
    assert limited.run(None, {"x": ramp(2)})[0].tolist() == [-1, -2]


def test_latency_stalls_the_stream(monkeypatch):
    stalls = []
    monkeypatch.setattr(time, "sleep", stalls.append)
    session(unary("Neg"), latency_ms="250").run(None, {"x": ramp(2)})
    assert stalls == [0.25]


@pytest.mark.parametrize(("operators", "copies"), [("Add, Neg", 2), ("Add", 0), ("", 0)])
def test_operators_restricts_what_the_device_takes(operators, copies):
    negate = session(unary("Neg"), operators=operators)
    with ortcore.count_transfers() as transfers:
        assert negate.run(None, {"x": ramp(1)})[0].tolist() == [-1]
    assert transfers.copies == copies


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"operators": "Add,Mull"}, "names Mull, which.*It has Abs, Add"),
        ({"memory_limit": 0}, "memory_limit must be a positive"),
        ({"latency_ms": -1}, "latency_ms must be"),
        ({"device_id": 2}, "no device 2"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InvalidArgument, match=message):
        session(unary("Neg"), **options)
