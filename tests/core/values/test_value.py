import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

from ortcore import InferenceSession, OrtDevice, OrtValue, OrtValueVector, count_transfers
from ortcore.errors import InvalidArgument, InvalidType
from ortcore_providers import ElementType
from tests.support.memories import (
    HOST_ACCESSIBLE,
    Unmapped,
    same,
    scribble,
    simulated_info,
    value_in,
)
from tests.support.models import model, node, ramp, tensor, unary
from tests.support.providers import SIMULATED, bytes_in_use, device_of

from_numpy, empty = OrtValue.ortvalue_from_numpy, OrtValue.ortvalue_from_shape_and_type

LAYOUTS = {
    "dense": lambda: ramp(2, 3),
    "transposed": lambda: ramp(3, 2).T,
    "reversed": lambda: ramp(2, 3)[:, ::-1],
    "big-endian": lambda: ramp(2, 3, dtype=">f4"),
    "misaligned": lambda: np.zeros(25, np.uint8)[1:].view(np.float32).reshape(2, 3),
    "int4": lambda: ramp(2, 3, dtype=ml_dtypes.int4),
}


@pytest.mark.parametrize("device", ["cpu", "simulated"])
@pytest.mark.parametrize("shape", [(), (0, 3), (5,)], ids=str)
def test_every_element_type_round_trips(device, shape):
    for element_type in set(ElementType) - {ElementType.STRING}:
        array = (ramp(*shape) % 2).astype(element_type.dtype).reshape(shape)
        value = from_numpy(array, device)
        assert (value.shape(), value.element_type()) == (list(shape), element_type)
        assert (value.device_name(), value.is_tensor()) == (device, True)
        back = value.numpy()
        assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, shape, array.tobytes())


def test_sizes_count_packed_bytes():
    assert empty([5], TensorProto.INT4).tensor_size_in_bytes() == 3
    assert empty([0], bool).data_ptr() == 0
    assert empty([2], ml_dtypes.bfloat16).data_type() == "tensor(bfloat16)"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_value_and_its_array_see_each_others_writes_in_any_layout(layout):
    array = LAYOUTS[layout]()
    value, native = from_numpy(array), array.dtype.newbyteorder("=")
    array[...] = ramp(2, 3) + 1
    on_device = empty([2, 3], array.dtype, "simulated")
    on_device.update_inplace(value)
    same(on_device.numpy(), (ramp(2, 3) + 1).astype(native))
    array[...] = 0
    value.update_inplace(on_device)
    assert array.astype(int).tolist() == [[2, 3, 4], [5, 6, 7]]
    assert np.shares_memory(value.numpy(), array)
    if layout != "dense":
        with pytest.raises(InvalidArgument, match="contiguous"):
            value.data_ptr()


def test_a_view_outlives_its_value_and_source():
    view = from_numpy(ramp(4, 8)).numpy()
    _junk = scribble(4, 8)
    same(view, ramp(4, 8))


def test_host_accessible_memory_gives_a_view_that_holds_the_buffer(manager):
    value = value_in(simulated_info(HOST_ACCESSIBLE), ramp(4))
    with count_transfers() as count:
        view = value.numpy()
        view += 1
        same(np.array(value, copy=False), ramp(4) + 1)
    assert (count.copies, view.ctypes.data) == (0, value.data_ptr())
    del value
    assert bytes_in_use(manager, SIMULATED)["host_accessible"] == 16
    del view
    assert bytes_in_use(manager, SIMULATED)["host_accessible"] == 0


def test_memory_without_a_lasting_mapping_gives_copies(manager):
    manager.register(Unmapped())
    unmapped = device_of(manager, Unmapped.name).memory_info(HOST_ACCESSIBLE)
    for value in (value_in(unmapped, ramp(4)), from_numpy(ramp(4), "simulated")):
        value.numpy()[:] = 0
        same(np.asarray(value), ramp(4))
        with pytest.raises(ValueError, match="without a copy"):
            np.array(value, copy=False)
    with pytest.raises(InvalidArgument, match="no pointers"):
        value_in(unmapped, ramp(4)).data_ptr()


@pytest.mark.parametrize("wrap", [from_numpy, OrtValue.from_dlpack, lambda x: from_numpy(x.T)])
def test_a_read_only_array_is_never_written(wrap):
    frozen = ramp(2, 3)
    frozen.flags.writeable = False
    value = wrap(frozen)
    assert not value.numpy().flags.writeable
    with pytest.raises(InvalidArgument, match="read-only"):
        value.update_inplace(-ramp(2, 3))
    same(frozen, ramp(2, 3))


def test_update_inplace_keeps_the_address_and_checks_type_and_size():
    value = from_numpy(ramp(2, 3), "simulated")
    address = value.data_ptr()
    value.update_inplace(ramp(12)[::2])
    for bad, message in [(ramp(6, dtype="i4"), "int32"), (ramp(7), "28 bytes"), ([1.0], "list")]:
        with pytest.raises(InvalidArgument, match=message):
            value.update_inplace(bad)
    same(value.numpy(), ramp(12)[::2].reshape(2, 3))
    assert value.data_ptr() == address


def test_bits_are_reinterpreted_in_logical_order():
    reinterpret = OrtValue.ortvalue_from_numpy_with_onnx_type
    want = ramp(2, 3, dtype=ml_dtypes.bfloat16)
    same(reinterpret(want.view(np.uint16).T, TensorProto.BFLOAT16).numpy(), want.T)
    packed = reinterpret(np.array([0x21, 0x0F, 0], np.uint8), TensorProto.INT4)
    assert packed.numpy().astype(int).tolist() == [1, 2, -1]
    with pytest.raises(InvalidArgument, match="2 bytes"):
        reinterpret(ramp(2), TensorProto.BFLOAT16)


@pytest.mark.parametrize(
    ("shape", "element_type", "message"),
    [
        ([-1], 1, "negative"),
        ([1 << 40, 1 << 40], 1, "overflows"),
        ([1.5], 1, "integers"),
        (3, 1, "integers"),
        ([1], str, "string"),
        ([1], 99, "99"),
    ],
)
def test_bad_shapes_and_types_are_refused(shape, element_type, message):
    with pytest.raises(InvalidArgument, match=message):
        empty(shape, element_type)


def test_only_plain_arrays_are_taken():
    for bad in ([1.0], np.ma.masked_array([1.0], [True])):
        with pytest.raises(InvalidType, match="NumPy array"):
            from_numpy(bad)
    with pytest.raises(InvalidArgument, match="str or bytes"):
        from_numpy(np.array([None]))


def test_strings_stay_on_the_host_and_are_never_cut_short():
    array = np.array(["a", "é"])
    value = from_numpy(array)
    assert (value.data_type(), value.tensor_size_in_bytes()) == ("tensor(string)", 3)
    value.update_inplace(np.array([b"b", b"c"]))
    same(value.numpy(), np.array(["b", "c"], object))
    assert array.tolist() == ["b", "c"]
    with pytest.raises(InvalidArgument, match="too long"):
        value.update_inplace(np.array(["long", "er"]))
    with pytest.raises(InvalidArgument, match="host memory"):
        from_numpy(array, "simulated")


def test_sequences_and_optionals_pass_through_a_session():
    floats = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
    kinds = {
        "s": helper.make_sequence_type_proto(floats),
        "o": helper.make_optional_type_proto(floats),
    }
    inputs = [helper.make_value_info(name, kind) for name, kind in kinds.items()]
    outputs = [helper.make_value_info(name * 2, kind) for name, kind in kinds.items()]
    session = InferenceSession(
        model([node("Identity", [n], [n * 2]) for n in kinds], inputs, outputs)
    )
    items = OrtValue.ortvalue_from_sequence([ramp(2), from_numpy(ramp(3), "simulated")])
    sequence, nothing = session.run_with_ort_values(None, {"s": items})
    assert (sequence.is_tensor_sequence(), sequence.data_type()) == (True, "seq(tensor(float))")
    assert [item.tolist() for item in sequence.numpy()] == [[1, 2], [1, 2, 3]]
    assert (nothing.has_value(), nothing.data_type()) == (False, "optional(tensor(float))")
    with pytest.raises(InvalidArgument, match="needs a tensor"):
        sequence.shape()
    with pytest.raises(InvalidArgument, match="float32 and int32"):
        OrtValue.ortvalue_from_sequence([ramp(1), ramp(1, dtype="i4")])


def test_a_session_says_where_its_inputs_and_outputs_belong(manager):
    proto = model([node("Neg", ["x"], ["y"])], [tensor("unused"), tensor("x")], [tensor("y")])
    session = InferenceSession(proto, providers=[(SIMULATED, {"device_id": 1})])
    there = simulated_info(device_id=1)
    assert session.get_input_epdevices() == [None, device_of(manager, SIMULATED, 1)]
    assert [info == there for info in session.get_input_memory_infos()] == [False, True]
    assert session.get_output_memory_infos() == [there]
    _value = session.create_ortvalue_from_shape_and_type([2], np.float32, "gpu", 1)
    assert bytes_in_use(manager, SIMULATED, 1)["default"] == 8


def test_values_come_back_on_the_host_or_on_the_devices_asked_for():
    session = InferenceSession(unary("Neg"), providers=[SIMULATED])
    feeds, fetches = OrtValueVector(), OrtValueVector()
    feeds.push_back(ramp(3))
    session.run_with_ortvaluevector(None, ["x"], feeds, ["y"], fetches, [OrtDevice.make("gpu", 0)])
    (back,) = session.run_with_ort_values(["y"], {"x": fetches[0]})
    assert (fetches[0].device_name(), back.device_name()) == ("simulated", "cpu")
    same(session.run(None, {"x": back})[0], -ramp(3))
