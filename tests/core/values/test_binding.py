import gc
import threading
import weakref
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

from ortcore import InferenceSession, OrtExternalAllocation, OrtValue, RunOptions, count_transfers
from ortcore.errors import Fail, InvalidArgument, Unavailable
from ortcore_providers._simulated.stream import SimulatedStream
from tests.support.memories import HOST_ACCESSIBLE, CudaLike, same, simulated_info, value_in
from tests.support.models import model, node, ramp, tensor, unary, weighted
from tests.support.providers import (
    SIMULATED,
    TOY,
    Toy,
    ToyProgram,
    bytes_in_use,
    device_of,
    simulated,
)

from_numpy = OrtValue.ortvalue_from_numpy
RUNS = range(4)


@pytest.fixture(params=["cpu", "simulated"])
def device(request):
    return request.param


def load(proto, device="cpu"):
    return InferenceSession(proto, providers=[SIMULATED] if device == "simulated" else None)


def bind(session, x, *place, **keywords):
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", *place, **keywords)
    return binding


def run(session, binding):
    assert session.run_with_iobinding(binding) is None
    return binding.copy_outputs_to_cpu()[0]


def test_host_accessible_io_makes_no_copy_where_a_plain_run_makes_two():
    session, info = load(weighted("Add", ramp(4)), "simulated"), simulated_info(HOST_ACCESSIBLE)
    x, y, binding = value_in(info, ramp(4)), value_in(info, ramp(4)), session.io_binding()
    with count_transfers() as plain:
        session.run(None, {"x": ramp(4)})
    with count_transfers() as bound:
        binding.bind_ortvalue_input("x", x)
        binding.bind_ortvalue_output("y", y)
        session.run_with_iobinding(binding)
        same(y.numpy(), 2 * ramp(4))
        binding.bind_output("y", memory_info=info)
        x.numpy()[:] = 0
        session.run_with_iobinding(binding)
        same(binding.get_outputs()[0].numpy(), ramp(4))
    assert (plain.copies, bound.copies) == (2, 0)


def test_a_warm_bound_run_makes_no_raw_allocation(manager, device):
    nodes = [node("Add", ["x", "x"], ["t"]), node("MatMul", ["t", "x"], ["y"])]
    session = load(model(nodes, [tensor("x")], [tensor("y")]), device)
    binding = bind(session, np.eye(64, dtype=np.float32), device)

    def raw_allocations():
        devices = manager.get_ep_devices(include_emulated=True)
        return sum(stats.raw_allocations for d in devices for stats in d.allocator_stats().values())

    session.run_with_iobinding(binding)
    warm = raw_allocations()
    for _ in range(100):
        session.run_with_iobinding(binding)
    assert raw_allocations() == warm > 0


@pytest.mark.parametrize("op", ["Neg", "Identity"])
def test_results_that_the_caller_holds_never_change(device, op):
    session, x = load(unary(op), device), ramp(2, 3)
    binding, held = bind(session, x, device), []
    for _ in RUNS:
        session.run_with_iobinding(binding)
        held.append((binding.get_outputs()[0], -x if op == "Neg" else x.copy()))
        x += 10
    for value, want in held:
        assert value.device_name() == device
        same(value.numpy(), want)


@pytest.mark.parametrize("op", ["Identity", "Flatten"])
def test_a_result_is_never_a_view_of_an_allocated_input(device, op):
    session = load(unary(op), device)
    x, binding = value_in(session.get_input_memory_infos()[0], ramp(2, 3)), session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_output("y", device)
    session.run_with_iobinding(binding)
    x.update_inplace(-ramp(2, 3))
    same(binding.get_outputs()[0].numpy(), ramp(2, 3))


def test_an_output_bound_to_a_device_follows_the_inputs_shape(device):
    session = load(unary("Neg"), device)
    binding = bind(session, ramp(1, 3), device)
    for batch in (1, 4, 0, 2):
        binding.bind_cpu_input("x", ramp(batch, 3))
        for _ in RUNS:
            same(run(session, binding), -ramp(batch, 3))


@pytest.mark.parametrize("view", [np.asarray, np.transpose, np.flip, lambda x: x.astype(">f4")])
def test_arrays_of_any_layout_are_read_and_written_at_every_run(device, view):
    session, x, y = load(unary("Neg"), device), view(ramp(2, 3)), view(ramp(2, 3))
    binding = bind(session, x)
    binding.bind_ortvalue_output("y", from_numpy(y))
    for _ in RUNS:
        x += 100
        same(run(session, binding), -x.astype(np.float32))
        np.testing.assert_array_equal(y, -x)


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4, object]
)
def test_unusual_element_types_bind(dtype):
    x = np.array(["1", "2", "3"], object) if dtype is object else ramp(3, dtype=dtype)
    session, y = load(unary("Identity", from_numpy(x).element_type())), x.copy()
    binding = bind(session, x)
    binding.bind_ortvalue_output("y", from_numpy(y))
    for _ in RUNS:
        x[:] = np.roll(x, 1)
        same(run(session, binding), x)
        same(y, x)
    same(session.run(None, {"x": x})[0], x)


def test_one_buffer_can_be_input_and_output(device):
    session, want = load(unary("Transpose", perm=[1, 0]), device), ramp(3, 3)
    state, binding = from_numpy(want.copy(), device), session.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    for _ in RUNS:
        want = want.T
        same(run(session, binding), want)


def test_a_buffer_that_is_too_small_is_refused_and_not_overrun(device):
    session, memory = load(unary("Neg"), device), np.zeros((4, 3), np.float32)
    binding = bind(session, ramp(4, 3), "cpu", 0, np.float32, [1, 3], memory.ctypes.data)
    with pytest.raises(InvalidArgument, match=r"\[4, 3\].*\[1, 3\]"):
        session.run_with_iobinding(binding)
    assert not memory.any()
    with pytest.raises(Fail, match="no value yet"):
        binding.copy_outputs_to_cpu()


def test_mistakes_are_refused_at_the_bind_and_change_nothing():
    session, frozen = load(unary("Neg", shape=[2, 3])), ramp(2, 3)
    frozen.flags.writeable = False
    binding = bind(session, ramp(2, 3))
    for method, arguments, message in [
        (binding.bind_cpu_input, ("z", ramp(2, 3)), "no input 'z'"),
        (binding.bind_cpu_input, ("x", ramp(2, 3, dtype="f8")), "float64"),
        (binding.bind_cpu_input, ("x", ramp(3, 3)), "shape"),
        (binding.bind_cpu_input, ("x", [1.0]), "list"),
        (binding.bind_ortvalue_input, ("x", ramp(2, 3)), "OrtValue"),
        (binding.bind_input, ("x", "cpu", 0, np.float32, [2, 3], 0), "null"),
        (binding.bind_output, ("z",), "no output 'z'"),
        (binding.bind_output, ("y", "cpu", 0, None, None, 64), "element_type"),
        (binding.bind_ortvalue_output, ("y", from_numpy(ramp(2, 3, dtype="i4"))), "int32"),
        (binding.bind_ortvalue_output, ("y", from_numpy(ramp(6))), "shape"),
        (binding.bind_ortvalue_output, ("y", from_numpy(frozen)), "read-only"),
        (binding.bind_ortvalue_output, ("y", binding.get_outputs()[0]), "no value"),
        (load(unary("Neg")).run_with_iobinding, (binding,), "another session"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            method(*arguments)
    with pytest.raises(Unavailable, match="'cann'"):
        binding.bind_output("y", "cann")
    same(run(session, binding), -ramp(2, 3))


def test_outputs_keep_the_order_of_their_first_binding_until_cleared():
    nodes = [node("Neg", ["x"], ["y"]), node("Add", ["x", "x"], ["z"])]
    session = load(model(nodes, [tensor("x")], [tensor("z"), tensor("y")]))
    binding, y = bind(session, ramp(2)), from_numpy(ramp(2))
    binding.bind_output("z")
    assert [value.has_value() for value in binding.get_outputs_as_ortvaluevector()] == [False] * 2
    for _ in range(2):
        for _ in RUNS:
            session.run_with_iobinding(binding)
            assert [out.tolist() for out in binding.copy_outputs_to_cpu()] == [[-1, -2], [2, 4]]
        binding.bind_ortvalue_output("y", y)
    assert not np.shares_memory(run(session, binding), y.numpy())
    binding.clear_binding_inputs()
    with pytest.raises(InvalidArgument, match="Missing input: 'x'"):
        session.run_with_iobinding(binding)
    binding.clear_binding_outputs()
    with pytest.raises(InvalidArgument, match="No output is bound"):
        session.run_with_iobinding(binding)


def test_sequences_bind_as_values():
    s, y = (helper.make_tensor_sequence_value_info(n, TensorProto.FLOAT, None) for n in "sy")
    session = load(model([node("SequenceInsert", ["s", "x"], ["y"])], [s, tensor("x")], [y]))
    state, binding = OrtValue.ortvalue_from_sequence([], np.float32), bind(session, x := ramp(1))
    binding.bind_ortvalue_input("s", state)
    binding.bind_ortvalue_output("y", state)
    for _ in RUNS:
        session.run_with_iobinding(binding)
        x += 1
    assert [item.tolist() for item in state.numpy()] == [[1], [2], [3], [4]]


@pytest.mark.parametrize("touch", ["synchronize_outputs", "numpy", "update_inplace"])
def test_a_run_that_does_not_wait_is_waited_for_by_whatever_touches_it(touch):
    session = InferenceSession(unary("Neg"), providers=[simulated(latency_ms=30)])
    x, y = (value_in(simulated_info(HOST_ACCESSIBLE), ramp(3)) for _ in "xy")
    binding, options, view = session.io_binding(), RunOptions(), y.numpy()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    with mock.patch.object(SimulatedStream, "synchronize") as wait:
        session.run_with_iobinding(binding, options)
    wait.assert_not_called()
    if touch == "update_inplace":
        x.update_inplace(ramp(3) * 0)
    else:
        getattr(y if touch == "numpy" else binding, touch)()
    same(view, -ramp(3))


def test_strided_outputs_may_interleave_but_not_overlap():
    nodes = [node("Neg", ["x"], ["y"]), node("Abs", ["x"], ["z"])]
    session, out = load(model(nodes, [tensor("x")], [tensor("y"), tensor("z")])), ramp(4)
    binding = bind(session, ramp(2))
    binding.bind_ortvalue_output("y", from_numpy(out[::2]))
    for overlapping in (out[::2], out[1:3]):
        binding.bind_ortvalue_output("z", from_numpy(overlapping))
        with pytest.raises(InvalidArgument, match=r"'y' and 'z'.*overlaps"):
            session.run_with_iobinding(binding)
    binding.bind_ortvalue_output("z", from_numpy(out[1::2]))
    session.run_with_iobinding(binding)
    assert out.tolist() == [-1, 1, -2, 2]


@pytest.mark.parametrize("strides", [(0, 4), (4, 4)])
def test_an_array_whose_elements_share_memory_is_not_written(strides):
    value = from_numpy(np.lib.stride_tricks.as_strided(ramp(4), (2, 2), strides))
    with pytest.raises(InvalidArgument, match="share memory"):
        load(unary("Neg")).io_binding().bind_ortvalue_output("y", value)
    with pytest.raises(InvalidArgument, match="share memory"):
        value.update_inplace(ramp(2, 2))


def not_waiting():
    options = RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    return options


def test_a_run_that_does_not_wait_has_read_another_device_before_that_is_written():
    session = load(unary("Neg"), "simulated")
    x, binding = value_in(simulated_info(device_id=1), ramp(3)), bind(session, ramp(3), "simulated")
    binding.bind_ortvalue_input("x", x)
    session.run_with_iobinding(binding, not_waiting())
    x.update_inplace(ramp(3) * 0)
    same(binding.copy_outputs_to_cpu()[0], -ramp(3))


@pytest.mark.parametrize("ask", ["synchronize_outputs", "get_outputs", "copy_outputs_to_cpu"])
def test_a_binding_hears_of_its_failed_run_even_if_another_caller_met_the_error(ask):
    inputs = [tensor("x"), tensor("i", None, TensorProto.INT64)]
    session = load(model([node("Gather", ["x", "i"], ["y"])], inputs, [tensor("y")]), "simulated")
    other, binding = load(unary("Neg"), "simulated"), bind(session, ramp(3), "simulated")
    binding.bind_cpu_input("i", index := np.array([9]))
    session.run_with_iobinding(binding, not_waiting())
    with pytest.raises(InvalidArgument, match=r"An earlier run.*index 9"):
        other.run(None, {"x": ramp(3)})
    with pytest.raises(InvalidArgument, match="index 9"):
        getattr(binding, ask)()
    assert not binding.get_outputs()[0].has_value()
    index[0] = 1
    assert run(session, binding).tolist() == [2]


def test_synchronize_inputs_waits_for_the_devices_that_hold_them(manager):
    manager.register(gpu := CudaLike())
    binding = load(unary("Neg")).io_binding()
    binding.bind_ortvalue_input("x", from_numpy(ramp(2), "cudalike", 7))
    binding.synchronize_inputs()
    assert gpu.log.count("synchronized") == 1


def test_a_second_thread_gets_an_error(manager):
    entered, leave = threading.Event(), threading.Event()

    class Slow(ToyProgram):
        def run(self, inputs, context):
            entered.set()
            assert leave.wait(30)
            return super().run(inputs, context)

    manager.register(Toy(program=Slow))
    session = InferenceSession(unary("Neg"), providers=[TOY])
    binding = bind(session, ramp(2))
    thread = threading.Thread(target=session.run_with_iobinding, args=[binding])
    thread.start()
    assert entered.wait(30)
    try:
        for call in (lambda: run(session, binding), lambda: binding.bind_cpu_input("x", ramp(9))):
            with pytest.raises(Fail, match="another thread"):
                call()
    finally:
        leave.set()
        thread.join()
    same(binding.copy_outputs_to_cpu()[0], -ramp(2))


def test_a_warm_binding_follows_its_session_and_holds_none_of_its_weights(manager):
    manager.register(Toy())
    session = InferenceSession(weighted("Add", ramp(64)), providers=[TOY])
    binding = bind(session, ramp(64), memory_info=session.get_output_memory_infos()[0])
    binding.bind_ortvalue_output("y", from_numpy(ramp(64)))
    for _ in RUNS:
        same(run(session, binding), 2 * ramp(64))
    session.set_providers([SIMULATED])
    assert not any(bytes_in_use(manager, TOY).values())
    same(run(session, binding), 2 * ramp(64))
    session.close()
    with pytest.raises(Fail, match="closed"):
        session.run_with_iobinding(binding)


@pytest.mark.parametrize("memory_type", [0, 5])
def test_external_device_memory_is_used_in_place_and_its_owner_kept_alive(memory_type):
    session, info = load(unary("Neg"), "simulated"), simulated_info(memory_type)
    x, y, binding = value_in(info, ramp(4)), value_in(info, ramp(4)), session.io_binding()
    binding.bind_external_input("x", OrtExternalAllocation(info, [4], 1, x.data_ptr(), 16, x))
    binding.bind_external_output("y", OrtExternalAllocation(info, [4], "f4", y.data_ptr(), 16, y))
    owner = weakref.ref(y)
    del x, y
    with count_transfers() as count:
        session.run_with_iobinding(binding)
    (result,) = binding.get_outputs()
    del binding
    same(owner().numpy(), -ramp(4))
    assert (count.copies, result.data_ptr()) == (0, owner().data_ptr())
    del result
    assert owner() is None


@pytest.mark.parametrize("options", [None, not_waiting()], ids=["waiting", "not waiting"])
def test_an_owner_that_holds_its_binding_is_collected_once_the_run_is_over(options):
    class Server:
        def __init__(self):
            self.state, self.binding = value_in(info, ramp(4)), session.io_binding()
            allocation = OrtExternalAllocation(info, [4], 1, self.state.data_ptr(), 16, self)
            self.binding.bind_external_input("x", allocation)
            self.binding.bind_external_output("y", allocation)
            session.run_with_iobinding(self.binding, options)

    session, info = load(unary("Neg"), "simulated"), simulated_info()
    server = weakref.ref(Server())
    gc.collect()
    assert (server() is None) == (options is None)
    session.close()
    gc.collect()
    assert server() is None


def test_gpu_means_the_sessions_own_and_raw_pointers_reach_it(manager):
    manager.register(CudaLike())
    session, x = load(unary("Neg"), "simulated"), from_numpy(ramp(4), "simulated")
    binding = bind(session, ramp(1), "gpu")
    binding.bind_input("x", "gpu", 0, np.float32, [4], x.data_ptr())
    same(run(session, binding), -ramp(4))
    assert device_of(manager, SIMULATED).allocator_stats()["default"].bytes_in_use == 32


@pytest.mark.parametrize(
    ("shape", "element_type", "pointer", "nbytes", "message"),
    [
        ([2, 3], np.float32, 64, 6, "6 bytes.*24 bytes"),
        ([2], TensorProto.STRING, 64, 64, "string"),
        ([2], 99, 64, 64, "99"),
        ([2], np.float32, 0, 64, "null"),
        ([2], np.float32, 66, 64, "multiple of 4"),
        ([2], np.float32, -64, 64, "-64"),
        ([2], np.float32, (1 << 64) - 4, 64, "overflow"),
        ([-2], np.float32, 64, 64, "negative"),
        ([1 << 62, 4], np.float32, 64, 64, "overflows"),
    ],
)
def test_an_external_allocation_is_checked(shape, element_type, pointer, nbytes, message):
    with pytest.raises(InvalidArgument, match=message):
        OrtExternalAllocation(simulated_info(), shape, element_type, pointer, nbytes)
