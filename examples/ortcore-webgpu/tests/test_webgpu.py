import itertools
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from ortcore_webgpu import WebGpuProvider
from wgpu.backends.wgpu_native import GPUBuffer, GPUDevice, GPUQueue

import ortcore
from ortcore.testing import assert_runs_on
from ortcore_providers import Buffer, Fail, InvalidArgument, MemoryKind, OutOfMemory, Tensor

NAME = "WebGpuExecutionProvider"
RANDOM = np.random.default_rng(0)
W = RANDOM.standard_normal((70, 70), np.float32)


def session(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in weights.items())
    return ortcore.InferenceSession(model.SerializeToString(), providers=[NAME])


def run(text, *arrays, **weights):
    made = session(text, **weights)
    assert_runs_on(made, NAME)
    return made.run(None, {i.name: x for i, x in zip(made.get_inputs(), arrays, strict=True)})[0]


def host(array):
    return Tensor.from_numpy(array).buffer


def allocate(device, kind, nbytes):
    return Buffer.borrow(nbytes, handle=device.allocators[kind].allocate(nbytes))


@pytest.fixture(scope="module")
def device():
    return WebGpuProvider().devices()[0]


@pytest.fixture
def calls(monkeypatch):
    """Counts calls into wgpu."""
    counts = Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: counts.update([name]) or original(*a, **k))

    count(GPUQueue, "submit")
    count(GPUBuffer, "write_mapped")
    for name in ("_create_buffer", "create_bind_group", "create_compute_pipeline"):
        count(GPUDevice, name)
    return counts


def test_discovery_does_not_import_wgpu():
    script = "import sys, ortcore; ortcore.SessionManager(); sys.exit('wgpu' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_warm_run_is_one_submit_and_a_new_shape_compiles_nothing(calls):
    made = session(
        """(int64[n] i) => (float[n, 70] y) {
        a = Gather(w, i) b = MatMul(a, w) c = Add(a, b) y = Relu(c) }""",
        w=W,
    )
    made.run(None, {"i": np.arange(5)})
    assert calls["create_bind_group"] == 4
    calls.clear()
    (y,) = made.run(None, {"i": np.arange(5, 10)})
    assert (calls["submit"], calls["create_bind_group"]) == (1, 0)
    np.testing.assert_allclose(y, np.maximum(W[5:10] @ W + W[5:10], 0), atol=1e-4)
    made.run(None, {"i": np.arange(9)})
    assert calls["create_compute_pipeline"] == 0


def test_weights_are_written_where_they_stay(calls):
    made = session("(float[70] x) => (float[70] y) { y = MatMul(x, w) }", w=W + 1)
    assert calls == {"_create_buffer": 1, "write_mapped": 1}
    assert [weight.allocator for weight in made.explain().weights] == ["read_only"]


def test_the_kind_decides_whether_a_block_starts_mapped(device):
    states = {
        kind: allocate(device, kind, 16).handle.buffer.map_state for kind in device.allocators
    }
    assert [kind for kind in states if states[kind] == "mapped"] == [MemoryKind.READ_ONLY]


def test_host_accessible_memory_is_mapped_only_during_a_copy(device, calls):
    if MemoryKind.HOST_ACCESSIBLE not in device.allocators:
        pytest.skip("the adapter cannot map storage buffers")
    buffer, back = allocate(device, MemoryKind.HOST_ACCESSIBLE, W.nbytes), np.zeros_like(W)
    device.upload(host(W), buffer, None)
    device.download(buffer, host(back), None)
    np.testing.assert_array_equal(back, W)
    assert calls == {"_create_buffer": 1, "write_mapped": 1}
    assert buffer.handle.buffer.map_state == "unmapped"


def test_ctrl_c_during_a_copy_leaves_nothing_locked_or_mapped(device):
    if MemoryKind.HOST_ACCESSIBLE not in device.allocators:
        pytest.skip("the adapter cannot map storage buffers")
    buffer = allocate(device, MemoryKind.HOST_ACCESSIBLE, W.nbytes)
    lock = buffer.handle.gpu.lock

    def interrupt(frame, event, argument):
        if frame.f_globals["__name__"].startswith(("ortcore_webgpu", "contextlib")):
            calls_left[0] -= 1
            if not calls_left[0]:
                raise KeyboardInterrupt

    for count in itertools.count(1):
        calls_left = [count]
        try:
            sys.settrace(interrupt)
            device.upload(host(W), buffer, None)
            break
        except KeyboardInterrupt:
            with ThreadPoolExecutor(1) as other:
                assert other.submit(lock.acquire, blocking=False).result()
                other.submit(lock.release).result()
            assert buffer.handle.buffer.map_state == "unmapped"
        finally:
            sys.settrace(None)
    assert count > 5


@pytest.mark.parametrize("kind", MemoryKind)
def test_copies_need_not_be_aligned_nor_between_two_buffers(device, kind):
    if kind not in device.allocators:
        pytest.skip("the adapter cannot map storage buffers")
    buffer, want, back = allocate(device, kind, 64), np.arange(64, dtype="u1"), np.zeros(61, "u1")
    device.upload(host(want), buffer, None)
    device.upload(host(np.full(6, 200, "u1")), buffer.slice(3, 6), None)
    device.copy(buffer.slice(0, 16), buffer.slice(32, 16), None)
    device.download(buffer.slice(1, 61), host(back), None)
    want[3:9] = 200
    want[32:48] = want[:16]
    np.testing.assert_array_equal(back, want[1:62])


def test_what_would_abort_is_an_error(device):
    source, target = (allocate(device, MemoryKind.DEFAULT, 16) for _ in range(2))
    stream = device.create_stream()
    device.copy(source, target, stream)
    device.allocators[MemoryKind.DEFAULT].free(source.handle)
    with pytest.raises(Fail, match="freed while work on it was queued"):
        stream.synchronize()
    with pytest.raises(Fail, match="after it had been freed"):
        device.copy(source, target, stream)
    with pytest.raises(InvalidArgument, match="not memory of this WebGPU device"):
        device.copy(host(W[0, :4]), target, stream)

    weight = allocate(device, MemoryKind.READ_ONLY, 16)
    device.copy(weight, target, stream)  # It is still mapped.
    stream.synchronize()
    device.allocators[MemoryKind.READ_ONLY].seal(weight.handle)
    with pytest.raises(Fail, match="sealed"):
        device.copy(target, weight, stream)


def test_a_tensor_past_the_limit_is_declined_or_refused(device):
    limit = device.allocators[MemoryKind.DEFAULT].max_nbytes
    text = "(float[n, 1] a, float[n] b) => (float[n, n] y) { y = Add(a, b) }"
    (node,) = session(text.replace("n", "30000")).explain().nodes
    assert f"the limit is {limit}" in node.declined[NAME]
    with pytest.raises(OutOfMemory, match=str(limit)):
        run(text, np.ones((30000, 1), np.float32), np.ones(30000, np.float32))


def test_more_workgroups_than_one_dimension_holds():
    x = np.arange(65540, dtype=np.float32).reshape(-1, 1)
    text = "(float[n, 1] x) => (float[n, 1] y) { y = ReduceSum(x, axes) }"
    np.testing.assert_array_equal(run(text, x, axes=np.array([1])), x)


def test_a_long_loop_is_right_or_refused(device):
    text = "(float[k] a) => (float y) { y = MatMul(a, a) }"
    assert run(text, np.ones(200000, np.float32)) == 200000
    if device.name.startswith("llvmpipe"):
        with pytest.raises(InvalidArgument, match="limit is 65535"):
            run(text, np.ones(1100000, np.float32))


@pytest.mark.parametrize("index", [70, -71, 2**32, -(2**32)])
def test_an_index_out_of_range_is_an_error(index):
    made = session("(int64[1] i) => (float[1, 70] y) { y = Gather(w, i) }", w=W)
    with pytest.raises(InvalidArgument, match="outside -70 to 69"):
        made.run(None, {"i": np.array([index])})
    np.testing.assert_array_equal(made.run(None, {"i": np.array([-70])})[0], W[:1])


def test_int64_is_rounded_once():
    x = RANDOM.integers(-(2**63), 2**63, 999) >> RANDOM.integers(0, 64, 999)
    x[:4] = -(2**63), -(2**32), 2**40 + 2**16, 2**40 + 2**16 + 1
    y = run("(int64[n] x) => (float[n] y) { y = Cast<to = 1>(x) }", x)
    np.testing.assert_array_equal(y, x.astype(np.float32))


def test_pow_has_the_special_cases_of_c():
    x = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, -2, 3], np.float32)
    exponents = np.array([[np.nan, np.inf, -np.inf, 0, 1, -1, 2, -2, 3, 1.5, -1.5]], np.float32).T
    y = run("(float[n] x, float[m, 1] e) => (float[m, n] y) { y = Pow(x, e) }", x, exponents)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(y, np.power(x, exponents), rtol=1e-5)


def test_a_child_forked_after_listing_has_the_device():
    code = """if True:
        import os, ortcore
        ortcore.get_available_providers()
        if pid := os.fork():
            raise SystemExit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        import numpy
        value = ortcore.OrtValue.ortvalue_from_numpy(numpy.float32([3]), "webgpu")
        print(value.numpy(), flush=True)
        os._exit(0)
    """
    assert subprocess.check_output([sys.executable, "-c", code], timeout=60) == b"[3.]\n"
