"""The ROCm provider's options keep the results: on mocks, or on ORTCORE_TORCH_DEVICE's GPU.

PyTorch has one interface for AMD's GPUs and NVIDIA's, so either runs this code.
"""

import concurrent.futures
import contextlib

import numpy as np
import onnxruntime
import pytest

import ortcore
from benchmarks.gpu import networks
from ortcore_torch import RocmProvider
from ortcore_torch._accelerator import find_accelerator
from tests.pytorch.support import DEVICE, KIND, torch_session
from tests.support.models import relative_error

torch = pytest.importorskip("torch")
standin = pytest.importorskip("tests.pytorch.standin")
pytestmark = pytest.mark.pytorch


class AnyVendor(RocmProvider):
    def devices(self):
        return [find_accelerator(DEVICE)]


@pytest.fixture
def session(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # TunableOp writes its results there.
    manager, is_real = ortcore.SessionManager(), KIND == "cuda"
    manager.unregister(RocmProvider.name)
    manager.register(AnyVendor() if is_real else standin.Rocm())
    with contextlib.nullcontext() if is_real else standin.mocks():
        yield lambda proto, **options: torch_session(proto, RocmProvider.name, manager, **options)


def encoder(seed):
    ids = np.random.default_rng(seed).integers(0, 50, (2, 9))
    return {"ids": ids, "mask": (np.arange(9) < [[9], [seed % 9 + 1]]).astype(np.int64)}


def resnet(seed):
    return {"images": np.random.default_rng(seed).standard_normal((2, 3, 20, 20), np.float32)}


SIZES = {
    encoder: {"layers": 1, "width": 32, "heads": 4, "vocabulary": 50},
    resnet: {"blocks": (1,), "width": 4, "classes": 10},
}


def assert_right(session, network, **options):
    """Each run has other values, so that a replay of old ones shows."""
    source = getattr(networks, network.__name__)(np.float32, **SIZES[network]).SerializeToString()
    ours = session(source, **options)
    oracle = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    for feed in map(network, range(4)):
        assert relative_error(ours.run(None, feed)[0], oracle.run(None, feed)[0]) < 2e-5


def settings():
    tunable, cudnn = torch.cuda.tunable, torch.backends.cudnn
    return (
        (tunable.is_enabled(), tunable.tuning_is_enabled(), tunable.get_max_tuning_duration()),
        (cudnn.benchmark, cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision),
        torch.accelerator.current_stream().native_handle,
    )


@pytest.mark.parametrize("network", SIZES)
@pytest.mark.parametrize(
    "options",
    [
        {"enable_hip_graph": 1},
        {"enable_hip_graph": 1, "user_compute_stream": 0},
        {"miopen_conv_exhaustive_search": 1},
        {"gpu_mem_limit": 1 << 24, "arena_extend_strategy": "kSameAsRequested"},
        {
            "tunable_op_enable": 1,
            "tunable_op_tuning_enable": 1,
            "tunable_op_max_tuning_duration_ms": 1,
        },
    ],
    ids=",".join,
)
def test_an_option_changes_neither_the_results_nor_pytorchs_settings(session, network, options):
    before = settings()
    assert_right(session, network, **options)
    assert settings() == before


def test_a_callers_stream(session):
    stream = torch.Stream(DEVICE)
    assert_right(session, encoder, user_compute_stream=stream.native_handle)


def test_sessions_capture_graphs_from_several_threads(session):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(lambda each: assert_right(session, each, enable_hip_graph=1), [*SIZES] * 2))
