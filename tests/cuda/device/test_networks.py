import ml_dtypes
import numpy as np
import onnxruntime
import pytest

from benchmarks.gpu import networks
from tests.cuda.support import (
    ON_STANDINS,
    assert_close,
    counting,
    graph,
    normal,
    session,
    standins_only,
)
from tests.support.models import minilm_feed, minilm_path, node

SMALL = {
    "encoder": {"layers": 2, "width": 32, "heads": 4, "vocabulary": 50},
    "decoder": {"layers": 2, "width": 32, "heads": 4, "vocabulary": 50},
    "resnet": {"blocks": (2, 1), "width": 4, "classes": 10},
}
LAUNCHES = ("cuLaunchKernel", "cublasLtMatmul", "cudnnBackendExecute")


def network(name, dtype=np.float32):
    ids = np.random.default_rng(0).integers(0, 50, (2, 37))
    side = 20 if ON_STANDINS else 224
    feed = {
        "encoder": {"ids": ids, "mask": (np.arange(37) < [[37], [9]]).astype(np.int64)},
        "decoder": {"ids": ids},
        "resnet": {"images": normal(2, 3, side, side, dtype=dtype)},
    }[name]
    return getattr(networks, name)(dtype, **(SMALL[name] if ON_STANDINS else {})), feed


def oracle(source, feed):
    source = source if isinstance(source, str) else source.SerializeToString()
    peer = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    return peer.run(None, feed)[0]


def assert_one_graph_gives(source, feed, want, tolerance=None):
    """A warm run can be one graph launch only if the model is one partition."""
    cuda = session(source, enable_cuda_graph=1)
    for _ in range(3):
        assert_close(cuda.run(None, feed)[0], want, tolerance)
    assert len(cuda.explain().partitions) == 1
    if ON_STANDINS:
        with counting("cuGraphLaunch", *LAUNCHES) as launches:
            cuda.run(None, feed)
        assert launches == [1, 0, 0, 0]


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_network_matches_onnxruntime_as_one_graph(name, dtype):
    proto, feed = network(name, getattr(ml_dtypes, dtype, dtype))
    tolerance = {"float32": 2e-5, "float16": 1e-2, "bfloat16": 8e-2}[dtype]
    assert_one_graph_gives(proto, feed, oracle(*network(name)), tolerance)


@standins_only
@pytest.mark.parametrize(
    ("name", "most"), [("encoder", [14, 12, 0]), ("decoder", [21, 9, 0]), ("resnet", [12, 1, 12])]
)
def test_fusion_leaves_few_kernels(name, most):
    proto, feed = network(name)
    cuda = session(proto, cudnn_conv_algo_search="HEURISTIC")
    with counting(*LAUNCHES) as launches:
        (y,) = cuda.run(None, feed)
    assert_close(y, oracle(proto, feed))
    assert launches == most


@standins_only
@pytest.mark.parametrize(("name", "tf32"), [("decoder", 0), ("resnet", 0), ("resnet", 1)])
def test_epilogues_that_a_library_refuses_run_as_our_kernels(name, tf32, monkeypatch):
    monkeypatch.setenv("STANDIN_NO_FUSION", "1")
    proto, feed = network(name)
    (y,) = session(proto, use_tf32=tf32).run(None, feed)
    assert_close(y, oracle(proto, feed), 1e-2 if tf32 else None)


def test_batch_normalization_is_not_folded_into_weights_that_float16_cannot_hold():
    nodes = [node("Conv", ["x", "w"], ["c"]), node("BatchNormalization", ["c", *"gsmv"], ["y"])]
    vectors = dict(zip("gsmv", np.float16([[300], [0], [0], [1]]), strict=True))
    feed = {"x": np.full((1, 1, 2, 2), 2**-10, np.float16)}
    proto = graph(nodes, feed, w=np.full((1, 1, 1, 1), 256, np.float16), **vectors)
    assert_close(session(proto).run(None, feed)[0], np.full((1, 1, 2, 2), 75.0))


@standins_only
def test_the_published_minilm_is_one_graph():
    feed = minilm_feed([3, 2])
    assert_one_graph_gives(minilm_path(), feed, oracle(minilm_path(), feed))


@standins_only
def test_resnet_50_is_one_partition():
    assert len(session(networks.resnet(np.float16)).explain().partitions) == 1
