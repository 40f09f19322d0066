"""The simulated device's three memories, as onnxruntime's values, bindings and initializers."""

import numpy as np
import onnxruntime
import pytest
from onnxruntime import OrtDeviceMemoryType, OrtValue

import ortcore
from ortcore_providers import MemoryKind
from tests.support.in_onnxruntime import SIMULATED, VERSION, devices, open_session, parse

DEFAULT, HOST_ACCESSIBLE = OrtDeviceMemoryType.DEFAULT, OrtDeviceMemoryType.HOST_ACCESSIBLE
X = np.float32([[1, -2], [3, 4], [-5, 6]])
WANT = np.maximum(X, 0) + X


def model(rows):
    return parse(f"m (float[{rows}, 2] x) => (float[{rows}, 2] y) {{ r = Relu(x) y = Add(r, x) }}")


def in_use(kind, device=0):
    listed = ortcore.get_ep_devices(include_emulated=True)
    ours = [each for each in listed if each.ep_name == SIMULATED][device]
    return ours.allocator_stats()[kind.value].bytes_in_use


def empty(kind, device=0):
    if VERSION < (1, 32):
        if kind == HOST_ACCESSIBLE:
            pytest.skip("This onnxruntime cannot make an OrtValue from a memory_info.")
        vendor = devices(SIMULATED)[device].device.vendor_id
        return OrtValue.ortvalue_from_shape_and_type(X.shape, np.float32, "gpu", device, vendor)
    info = devices(SIMULATED)[device].memory_info(kind)
    return OrtValue.ortvalue_from_shape_and_type(X.shape, np.float32, memory_info=info)


def filled(kind, device=0):
    value = empty(kind, device)
    onnxruntime.copy_tensors([OrtValue.ortvalue_from_numpy(X)], [value])
    return value


def read(value):
    array = np.zeros_like(X)
    onnxruntime.copy_tensors([value], [OrtValue.ortvalue_from_numpy(array)])
    return array.tolist()


@pytest.mark.parametrize("device", [0, 1])
@pytest.mark.parametrize(
    ("kind", "ours"),
    [(DEFAULT, MemoryKind.DEFAULT), (HOST_ACCESSIBLE, MemoryKind.HOST_ACCESSIBLE)],
)
def test_a_value_comes_from_the_allocator_of_its_kind(simulated, kind, ours, device):
    before = in_use(ours, device)
    value = filled(kind, device)
    assert in_use(ours, device) > before
    assert read(value) == X.tolist()
    del value
    assert in_use(ours, device) == before


def test_a_copy_between_two_devices(simulated):
    target = empty(DEFAULT, 1)
    onnxruntime.copy_tensors([filled(DEFAULT, 0)], [target])
    assert read(target) == X.tolist()


@pytest.mark.parametrize("inputs", ["", ", float[2] w"], ids=["constant", "overridable"])
def test_initializers_are_in_read_only_memory(simulated, inputs):
    text = f"m (float[2] x{inputs}) => (float[2] y) <float[2] w = {{1, 2}}> {{ y = Add(x, w) }}"
    before = in_use(MemoryKind.READ_ONLY)
    session = open_session(parse(text), simulated)
    assert in_use(MemoryKind.READ_ONLY) > before
    del session
    assert in_use(MemoryKind.READ_ONLY) == before


def test_a_plain_run_copies_once_each_way(simulated):
    session = open_session(model("n"), simulated)
    with ortcore.count_transfers() as count:
        assert session.run(None, {"x": X})[0].tolist() == WANT.tolist()
    assert (count.copies, count.bytes) == (2, 2 * X.nbytes)


@pytest.mark.parametrize("rows", ["3", "n"])
@pytest.mark.parametrize("kind", [DEFAULT, HOST_ACCESSIBLE])
def test_bound_values_are_not_copied(simulated, kind, rows):
    session = open_session(model(rows), simulated)
    x, y, binding = filled(kind), empty(kind), session.io_binding()
    with ortcore.count_transfers() as count:
        binding.bind_ortvalue_input("x", x)
        binding.bind_ortvalue_output("y", y)
        session.run_with_iobinding(binding)
        if kind == HOST_ACCESSIBLE:
            assert y.numpy().tolist() == WANT.tolist()
    assert count.copies == 0
    assert read(y) == WANT.tolist()


@pytest.mark.parametrize("rows", ["3", "n"])
def test_a_result_that_stays_on_the_device_is_not_copied(simulated, rows):
    session = open_session(model(rows), simulated)
    binding, where = session.io_binding(), devices(simulated)[0].device
    binding.bind_cpu_input("x", X)
    device = onnxruntime.OrtDevice.make("gpu", 0, where.vendor_id)
    binding._iobinding.bind_output("y", device._get_c_device())
    with ortcore.count_transfers() as count:
        session.run_with_iobinding(binding)
    assert count.copies == 0
    assert binding.copy_outputs_to_cpu()[0].tolist() == WANT.tolist()


@pytest.mark.parametrize("rows", ["3", "n"])
def test_an_output_may_be_bound_over_an_input(simulated, rows):
    text = f"""m (float[{rows}, 2] x) => (float[{rows}, 2] r, float[{rows}, 2] y)
        {{ r = Relu(x) y = Add(r, x) }}"""
    session = open_session(parse(text), simulated)
    x, y, binding = filled(DEFAULT), empty(DEFAULT), session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("r", x)
    binding.bind_ortvalue_output("y", y)
    session.run_with_iobinding(binding)
    assert (read(x), read(y)) == (np.maximum(X, 0).tolist(), WANT.tolist())


@pytest.mark.parametrize("by_option", [False, True] if VERSION >= (1, 32) else [False])
def test_the_second_device_can_be_chosen(simulated, by_option):
    text = "m (float[2] x) => (float[2] y) <float[2] w = {1, 2}> { y = Add(x, w) }"
    before = in_use(MemoryKind.READ_ONLY, 1)
    if by_option:
        providers = [(simulated, {"device_id": "1"})]
        session = onnxruntime.InferenceSession(parse(text).SerializeToString(), providers=providers)
    else:
        session = open_session(parse(text), simulated, device=1)
    assert in_use(MemoryKind.READ_ONLY, 1) > before
    assert session.run(None, {"x": np.float32([1, 1])})[0].tolist() == [2, 3]


@pytest.mark.parametrize("capacity", ["4", "n"])
def test_a_state_that_is_bound_over_its_input_is_updated_in_place(provider, capacity):
    text = f"""m (float[1, {capacity}, 2] past, float[1, 1, 2] new, int64[1] at)
        => (float[1, {capacity}, 2] present) {{ present = TensorScatter(past, new, at) }}"""
    if "WebGpu" in provider:
        pytest.skip("It has no in-place kernel.")
    session = open_session(parse(text, opset=24), provider, alone=True)
    zeros = np.zeros((1, 4, 2), np.float32)
    state, binding = OrtValue.ortvalue_from_numpy(zeros.copy()), session.io_binding()
    if provider == SIMULATED:
        vendor = devices(SIMULATED)[0].device.vendor_id
        state = OrtValue.ortvalue_from_shape_and_type(zeros.shape, np.float32, "gpu", 0, vendor)
        onnxruntime.copy_tensors([OrtValue.ortvalue_from_numpy(zeros)], [state])
    binding.bind_ortvalue_input("past", state)
    binding.bind_ortvalue_output("present", state)
    for step in (1, 3):
        binding.bind_cpu_input("new", np.full((1, 1, 2), step, np.float32))
        binding.bind_cpu_input("at", np.array([step]))
        with ortcore.count_transfers() as count:
            session.run_with_iobinding(binding)
        assert count.bytes < zeros.nbytes or VERSION < (1, 30)
    assert binding.copy_outputs_to_cpu()[0][0, :, 0].tolist() == [0, 1, 0, 3]

    feed = {"past": zeros, "new": np.ones((1, 1, 2), np.float32), "at": np.array([0])}
    assert session.run(None, feed)[0].sum() == 2
    assert not zeros.any()
