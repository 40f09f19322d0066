import concurrent.futures
import ctypes
import json
import time

import numpy as np
import pytest

import ortcore
from ortcore.errors import InvalidArgument, OutOfMemory
from ortcore_cuda._driver import Gpu, cu, invoke
from ortcore_cuda._libraries import cudnn
from ortcore_cuda._stream import CudaStream, create_stream
from tests.cuda.support import (
    CUDA,
    ON_STANDINS,
    assert_close,
    counting,
    graph,
    normal,
    reference,
    session,
    standins_only,
)
from tests.support.models import node, relative_error, unary, weighted

W, X = normal(64, 32), normal(8, 64)
PRODUCT = weighted("MatMul", W)
IMAGE = {"x": normal(1, 8, 6, 6)}
CONV = graph([node("Conv", ["x", "w"], ["y"])], IMAGE, w=normal(8, 8, 3, 3))


def check(cuda, x=X, run_options=None):
    assert_close(cuda.run(None, {"x": x}, run_options)[0], x.astype(np.float64) @ W)


def stats(kind="default"):
    return next(d for d in ortcore.get_ep_devices() if d.ep_name == CUDA).allocator_stats()[kind]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_tf33": 1}, "use_tf32"),
        ({"cudnn_conv_algo_search": "FAST"}, "EXHAUSTIVE, HEURISTIC, DEFAULT"),
        ({"device_id": 99}, "no device 99"),
        ({"gpu_mem_limit": 0}, "positive"),
        ({"gpu_external_alloc": 1 << 20}, "gpu_external_free"),
        ({"user_compute_stream": 7}, "address"),
        ({"tunable_op_tuning_enable": 1}, "needs tunable_op_enable"),
    ],
)
def test_a_bad_option_says_what_is_valid(options, message):
    with pytest.raises(InvalidArgument, match=message):
        session(PRODUCT, **options)


@pytest.mark.parametrize("setting", ["0", "1"])
def test_onnxruntimes_other_options_are_accepted(setting):
    names = """cudnn_conv_use_max_workspace cudnn_conv1d_pad_to_nc1d prefer_nhwc fuse_conv_bias
    use_ep_level_unified_stream enable_skip_layer_norm_strict_mode sdpa_kernel"""
    options = dict.fromkeys(names.split(), setting)
    cuda = session(CONV, **options)
    assert_close(cuda.run(None, IMAGE)[0], reference(CONV, IMAGE)[0])
    reported = cuda.get_provider_options()[CUDA]
    assert reported.items() >= options.items()
    check(session(PRODUCT, **reported))


@pytest.mark.parametrize(("setting", "limit"), [(0, 32 << 20), (1, 256 << 20)])
def test_the_workspace_option_limits_cudnns_engines(setting, limit, monkeypatch):
    limits, plans = set(), cudnn.plans
    monkeypatch.setattr(cudnn, "plans", lambda *given: limits.add(given[4]) or plans(*given))
    session(CONV, cudnn_conv_use_max_workspace=setting).run(None, IMAGE)
    assert limits == {limit}


def test_a_unified_stream_serves_every_thread(monkeypatch):
    cuda, streams, submit = (
        session(PRODUCT, use_ep_level_unified_stream=1),
        set(),
        CudaStream.submit,
    )

    def slow_submit(stream, command):
        streams.add(stream)
        time.sleep(0.002)  # Makes the runs overlap.
        submit(stream, command)

    monkeypatch.setattr(CudaStream, "submit", slow_submit)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: check(cuda), range(8)))
    assert len(streams) == 1


@standins_only
@pytest.mark.parametrize(
    ("flag", "stream", "is_legacy"),
    [(0, 0, False), (1, None, False), (1, 0, True), (None, 0, True)],
)
def test_stream_0_is_the_legacy_stream_unless_the_flag_says_there_is_none(flag, stream, is_legacy):
    cuda = session(PRODUCT, has_user_compute_stream=flag, user_compute_stream=stream)
    with counting("work on stream 0") as counts:
        check(cuda)
    assert bool(counts[0]) == is_legacy


def test_the_limit_gives_the_sizes_and_the_session_survives():
    cuda = session(PRODUCT, gpu_mem_limit=1 << 20)
    with pytest.raises(OutOfMemory, match=r"(?s)2097152.*1048576"):
        cuda.run(None, {"x": normal(8192, 64)})
    check(cuda)


def test_exact_growth_reserves_less():
    def reserved(strategy):
        with session(PRODUCT, arena_extend_strategy=strategy, gpu_mem_limit=1 << 30) as cuda:
            check(cuda)
            return stats().bytes_reserved

    assert reserved("kSameAsRequested") < reserved("kNextPowerOfTwo")


def test_external_functions_supply_and_get_back_every_block():
    live, emptied = set(), []

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)
    def alloc(nbytes):
        live.add(address := int(invoke(cu.cuMemAlloc, nbytes)))
        return address

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def free(address):
        live.remove(address)
        invoke(cu.cuMemFree, address)

    empty_cache = ctypes.CFUNCTYPE(None)(lambda: emptied.append(True))
    functions = {"alloc": alloc, "free": free, "empty_cache": empty_cache}
    options = {
        f"gpu_external_{name}": str(ctypes.cast(function, ctypes.c_void_p).value)
        for name, function in functions.items()
    }
    with session(PRODUCT, **options) as cuda:
        check(cuda)
        assert live
    assert not live
    assert emptied


def test_tf32_is_used_only_by_the_session_that_asks():
    x, w = normal(256, 256), normal(256, 256, seed=1)
    fast, exact = (session(weighted("MatMul", w), use_tf32=flag) for flag in (1, 0))
    errors = [relative_error(s.run(None, {"x": x})[0], x.astype(float) @ w) for s in (exact, fast)]
    assert errors[0] < 1e-5 < errors[1] < 2e-3


@pytest.mark.parametrize(
    ("search", "tf32", "engine"),
    [("EXHAUSTIVE", 0, 2), ("HEURISTIC", 0, 1), ("HEURISTIC", 1, 0), ("DEFAULT", 0, 3)],
)
def test_the_search_chooses_the_convolution_engine(search, tf32, engine):
    cuda = session(CONV, cudnn_conv_algo_search=search, use_tf32=tf32)
    assert_close(cuda.run(None, IMAGE)[0], reference(CONV, IMAGE)[0], 2e-3 if tf32 else None)
    if ON_STANDINS:
        with counting(f"cuDNN engine {engine}") as runs:
            cuda.run(None, IMAGE)
        assert runs == [1]


def test_tuning_results_carry_over_to_another_session():
    tuned = session(PRODUCT, tunable_op_enable=1, tunable_op_tuning_enable=1)
    check(tuned)
    results = json.loads(json.dumps(tuned.get_tuning_results()))
    assert list(results[0]["results"]["Gemm"]) == [  # Stored results have this key.
        "element_type=float32,m=8,k=64,n=32,batch=1,a_stride=0,b_stride=0,transpose_a=False,"
        "transpose_b=False,has_bias=False,has_c=False,activation=,tf32=False,alignment=256"
    ]
    other = session(PRODUCT, tunable_op_enable=1, enable_cuda_graph=1)
    check(other)
    other.set_tuning_results(results, error_on_invalid=True)
    assert other.get_tuning_results() == results
    if ON_STANDINS:
        with counting("cublasLt algorithm 0", "cublasLt algorithm 1") as runs:
            check(other)
        assert runs == [0, 1]
    results[0]["validators"]["DEVICE_MODEL"] = "Another"
    with pytest.raises(InvalidArgument, match="Another"):
        other.set_tuning_results(results, error_on_invalid=True)


@standins_only
def test_tuning_stops_at_its_time_limit():
    options = {"tunable_op_enable": 1, "tunable_op_tuning_enable": 1}
    cuda = session(
        weighted("MatMul", normal(256, 256)), **options, tunable_op_max_tuning_duration_ms=1
    )
    with counting("cublasLt algorithm 1") as runs:
        cuda.run(None, {"x": normal(64, 256)})
    assert runs == [0]


@pytest.mark.parametrize("graphs", [0, 1])
@pytest.mark.parametrize("copies_in_stream", [0, 1])
@pytest.mark.parametrize("legacy", [False, True])
def test_work_goes_to_the_callers_stream(graphs, copies_in_stream, legacy):
    with Gpu(0):
        stream = 0 if legacy else create_stream()
    options = {"enable_cuda_graph": graphs, "do_copy_in_default_stream": copies_in_stream}
    with session(PRODUCT, user_compute_stream=str(stream), **options) as cuda:
        for seed in range(3):
            check(cuda, normal(8, 64, seed=seed))
        if ON_STANDINS:
            with counting(f"work on stream {stream}", "cuStreamWaitEvent") as counts:
                check(cuda)
            assert counts == ([3, 0] if copies_in_stream else [5, 4])
    with Gpu(0):
        invoke(cu.cuStreamSynchronize, stream)


@pytest.mark.parametrize("graphs", [0, 1])
def test_threads_share_a_session_over_changing_shapes(graphs):
    cuda = session(PRODUCT, enable_cuda_graph=graphs)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: check(cuda, normal(1 + i % 70, 64, seed=i)), range(150)))


def test_a_graph_follows_changing_addresses_and_leaves_results_alone():
    cuda = session(PRODUCT, enable_cuda_graph=1)
    xs = [normal(8, 64, seed=seed) for seed in range(9)]
    values = [ortcore.OrtValue.ortvalue_from_numpy(x, "cuda", 0) for x in xs]
    results = []
    for value in values:
        binding = cuda.io_binding()
        binding.bind_ortvalue_input("x", value)
        binding.bind_output("y", "cuda")
        cuda.run_with_iobinding(binding)
        results += binding.get_outputs()
    for x, y in zip(xs, results, strict=True):
        assert_close(y.numpy(), x @ W)


def test_a_graph_copies_an_output_that_is_a_view_of_an_input():
    cuda = session(unary("Flatten"), enable_cuda_graph=1)
    for seed in range(3):
        x = normal(2, 3, 4, seed=seed)
        assert_close(cuda.run(None, {"x": x})[0], x.reshape(2, 12))


@standins_only
def test_graph_ids_skip_and_release_captures():
    cuda, skip = session(PRODUCT, enable_cuda_graph=1), ortcore.RunOptions()
    skip.add_run_config_entry("gpu_graph_id", "-1")
    before = stats().bytes_in_use
    with counting("cuStreamEndCapture") as captures:
        check(cuda, X, skip)
    assert captures == [0]
    check(cuda)
    assert stats().bytes_in_use > before
    cuda.release_captured_graph(0)
    assert stats().bytes_in_use == before
    check(cuda)
