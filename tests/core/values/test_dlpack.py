import ctypes
import subprocess
import sys
import threading
import weakref

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from ortcore import InferenceSession, OrtValue, SessionManager, count_transfers
from ortcore.errors import InvalidArgument, InvalidType, Unavailable
from ortcore_providers import ElementType
from tests.support.memories import HOST_ACCESSIBLE, CudaLike, same, simulated_info, value_in
from tests.support.models import ramp, unary
from tests.support.providers import SIMULATED, bytes_in_use, device_of

from_numpy, from_dlpack = OrtValue.ortvalue_from_numpy, OrtValue.from_dlpack
STRIDED = [ramp(4, 3).T, ramp(4, 3)[:, ::2], ramp(4)[::-1], np.broadcast_to(ramp(3), (2, 3))]


class Old:
    """A producer from before DLPack had versions."""

    def __init__(self, source):
        self.source = source

    def __dlpack__(self, stream=None):
        return self.source.__dlpack__()


def capsule_function(name, result):
    prototype = ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)
    return prototype((name, ctypes.pythonapi))


pointer_of = capsule_function("PyCapsule_GetPointer", ctypes.c_void_p)
rename = capsule_function("PyCapsule_SetName", ctypes.c_int)


@pytest.mark.parametrize("dtype", [*"?bBhHiIqQefdFD"])
@pytest.mark.parametrize("through", [lambda x: x, Old], ids=["versioned", "old"])
def test_numpy_and_ortcore_share_memory_both_ways(dtype, through):
    array = ramp(2, 3, dtype=dtype)
    back = np.from_dlpack(through(from_dlpack(through(array))))
    np.testing.assert_array_equal(back, array)
    assert (back.ctypes.data, back.dtype) == (array.ctypes.data, array.dtype)


def test_every_numeric_type_survives_a_capsule():
    for element_type in set(ElementType) - {ElementType.STRING}:
        array = np.array([1, 1, 0.5], np.float32).astype(element_type.dtype)
        back = from_dlpack(from_numpy(array)).numpy()
        assert (back.dtype, back.tobytes()) == (array.dtype, array.tobytes())


def test_bool_stays_bool_through_a_run():
    session, mask = InferenceSession(unary("Not", TensorProto.BOOL)), np.array([True, False])
    old = from_dlpack(mask.view(np.uint8).__dlpack__(), is_bool_tensor=True)
    for value in (from_dlpack(mask), old):
        same(np.from_dlpack(session.run_with_ort_values(["y"], {"x": value})[0]), ~mask)
    with pytest.raises(InvalidArgument, match="float32"):
        from_dlpack(ramp(2), is_bool_tensor=True)


@pytest.mark.parametrize(
    "dense", [np.zeros((1, 8, 0, 4), "f4"), ramp(4, 3)[2:], ramp(4, 3)[::4], np.array(2.0)]
)
def test_empty_offset_one_row_and_scalar_views_cross(dense):
    same(np.from_dlpack(from_dlpack(dense)), dense)


@pytest.mark.parametrize("strided", [*STRIDED, np.ones(13, np.uint8)[1:].view(np.float32)])
def test_what_cannot_be_shared_is_refused_as_a_value_but_read_as_a_feed(strided):
    capsule = strided.__dlpack__(max_version=(1, 0))
    with pytest.raises(BufferError, match=r"contiguous|misaligned"):
        from_dlpack(capsule)
    same(InferenceSession(unary("Neg")).run(None, {"x": capsule})[0], -strided)


def test_a_capsule_is_consumed_once():
    capsule = ramp(2).__dlpack__()
    from_dlpack(capsule)
    for bad in (capsule, [1.0]):
        with pytest.raises(InvalidType, match="only once"):
            from_dlpack(bad)


def test_the_producer_is_released_with_the_last_user_and_no_sooner():
    array = ramp(4)
    alive, view = weakref.ref(array), np.from_dlpack(from_dlpack(array))
    del array
    assert alive() is not None
    del view
    assert alive() is None


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_an_unconsumed_capsule_frees_its_tensor(manager, version):
    capsule = value_in(simulated_info(HOST_ACCESSIBLE), ramp(4)).__dlpack__(max_version=version)
    assert bytes_in_use(manager, SIMULATED)["host_accessible"] == 16
    del capsule
    assert bytes_in_use(manager, SIMULATED)["host_accessible"] == 0


def test_the_deleter_runs_on_any_thread_without_the_gil(manager):
    capsule = value_in(simulated_info(HOST_ACCESSIBLE), ramp(4)).__dlpack__(max_version=(1, 0))
    managed, used = pointer_of(capsule, b"dltensor_versioned"), b"used_dltensor_versioned"
    rename(capsule, used)
    deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p).from_address(managed + 16)
    thread = threading.Thread(target=deleter, args=[managed])
    thread.start()
    thread.join()
    del capsule
    assert device_of(manager, SIMULATED).allocator_stats()["host_accessible"].bytes_reserved == 0


def test_read_only_is_said_or_the_export_is_refused():
    frozen = ramp(3)
    frozen.flags.writeable = False
    value = from_dlpack(frozen)
    assert not np.from_dlpack(value).flags.writeable
    if np.lib.NumpyVersion(np.__version__) >= "2.3.0":  # Older ones may make any import read-only.
        assert np.from_dlpack(value, copy=True).flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        value.__dlpack__()


def test_copies_are_made_only_on_request():
    on_device, strided = from_numpy(ramp(3), "simulated"), from_numpy(ramp(2, 3).T)
    for value in (on_device, strided, from_numpy(np.array(["a"]))):
        with pytest.raises(BufferError):
            np.from_dlpack(value)
    with pytest.raises(BufferError, match="only as a copy"):
        np.from_dlpack(on_device, device="cpu", copy=False)
    same(np.from_dlpack(on_device, device="cpu"), ramp(3))
    same(np.from_dlpack(strided, copy=True), ramp(2, 3).T)


def test_host_accessible_memory_exports_as_the_cpus():
    value = value_in(simulated_info(HOST_ACCESSIBLE), ramp(3))
    assert value.__dlpack_device__() == (1, 0)
    assert np.from_dlpack(value).ctypes.data == value.data_ptr()


def test_device_tensors_cross_without_a_copy_and_wait_for_the_other_side(manager):
    manager.register(gpu := CudaLike())
    value = from_numpy(ramp(3), "cudalike", 7)
    assert value.__dlpack_device__() == (2, 7)
    with count_transfers() as count:
        back = from_dlpack(value.__dlpack__(stream=0x7000))
    assert (count.copies, back.data_ptr(), back.device_name()) == (0, value.data_ptr(), "cudalike")
    assert gpu.log.count("synchronized") == 1
    del back
    from_numpy(ramp(3), "cudalike", 7)
    from_numpy(ramp(3), "cudalike", 7)
    assert gpu.log.count("synchronized") == 2
    copy = from_dlpack(value.__dlpack__(copy=True))
    assert (copy.data_ptr() != value.data_ptr(), copy.device_name()) == (True, "cudalike")
    same(copy.numpy(), ramp(3))
    with pytest.raises(InvalidArgument, match="stream is 0"):
        value.__dlpack__(stream=0)
    with pytest.raises(BufferError, match="cannot move"):
        value.__dlpack__(dl_device=(2, 0))
    with pytest.raises(Unavailable, match="no installed provider"):
        InferenceSession(unary("Neg"), manager=SessionManager()).run(None, {"x": Old(value)})


def test_only_cuda_memory_has_the_cuda_array_interface(manager):
    manager.register(CudaLike())
    value = from_numpy(ramp(2, 3), "cudalike", 7)
    described = {"shape": (2, 3), "typestr": "<f4", "data": (value.data_ptr(), False), "version": 3}
    assert value.__cuda_array_interface__ == {**described, "strides": None, "stream": None}
    pinned = value_in(device_of(manager, CudaLike.name).memory_info(HOST_ACCESSIBLE), ramp(2))
    assert (pinned.__dlpack_device__()[0], np.from_dlpack(pinned).ctypes.data) == (
        3,
        pinned.data_ptr(),
    )
    brain = from_numpy(ramp(2, dtype=ml_dtypes.bfloat16), "cudalike", 7)
    for other in (pinned, brain, from_numpy(ramp(2))):
        assert not hasattr(other, "__cuda_array_interface__")


def field_of(capsule, offset, kind):
    return kind.from_address(pointer_of(capsule, b"dltensor_versioned") + offset)


@pytest.mark.parametrize(
    ("asked", "copy", "said"),
    [(None, None, [1, 0]), (None, True, [1, 0]), ((1, 0), None, [1, 0]), ((3, 0), None, [3, 0])],
)
def test_pinned_memory_exports_as_the_cpus_unless_asked_for_by_type(manager, asked, copy, said):
    manager.register(gpu := CudaLike())
    pinned = value_in(device_of(manager, CudaLike.name).memory_info(HOST_ACCESSIBLE), ramp(2))
    assert pinned.__dlpack_device__() == (3, 0)
    capsule = pinned.__dlpack__(max_version=(1, 0), dl_device=asked, copy=copy)
    assert list(field_of(capsule, 40, ctypes.c_int32 * 2)) == said
    assert (field_of(capsule, 32, ctypes.c_uint64).value == pinned.data_ptr()) == (not copy)
    # The consumer may have queued a copy from it to the GPU.
    waits = gpu.log.count("synchronized")
    del capsule
    from_numpy(ramp(3), "cudalike", 7)
    assert gpu.log.count("synchronized") == waits + 1


def test_managed_memory_has_device_id_0_whatever_the_gpus_number(manager):
    manager.register(CudaLike())
    value = from_numpy(ramp(3), "cudalike", 7)
    capsule = value.__dlpack__(max_version=(1, 0))
    field_of(capsule, 40, ctypes.c_int32 * 2)[:] = 13, 0
    back = from_dlpack(capsule)
    assert (back.device_name(), back.data_ptr()) == ("cudalike", value.data_ptr())


@pytest.mark.parametrize(
    ("shape", "lanes", "said"), [((3, 4), 2, [3, 2]), ((2, 3), 1, [2, 3]), ((), 1, [])]
)
def test_float4_crosses_in_pairs_if_its_last_axis_is_even(shape, lanes, said):
    array = ramp(*shape, dtype=ml_dtypes.float4_e2m1fn)
    capsule = from_numpy(array).__dlpack__(max_version=(1, 0))
    assert field_of(capsule, 54, ctypes.c_uint16).value == lanes
    assert field_of(capsule, 56, ctypes.POINTER(ctypes.c_int64))[: len(shape)] == said
    back = from_dlpack(capsule).numpy()
    assert (back.shape, back.tobytes()) == (shape, array.tobytes())


@pytest.mark.parametrize(
    ("offset", "field", "setting", "message"),
    [
        (0, ctypes.c_uint32, 2, "version 2"),
        (32, ctypes.c_uint64, 0, "null pointer"),
        (48, ctypes.c_int32, -1, "no valid shape"),
        (54, ctypes.c_uint16, 2, "2 lanes"),
    ],
)
def test_a_malformed_capsule_is_refused(offset, field, setting, message):
    capsule = from_numpy(ramp(4)).__dlpack__(max_version=(1, 0))
    field_of(capsule, offset, field).value = setting
    with pytest.raises(InvalidArgument, match=message):
        from_dlpack(capsule)


def test_the_interpreter_exits_cleanly_with_views_and_capsules_alive():
    script = """
import numpy as np, ortcore as rt
devices = rt.get_ep_devices(include_emulated=True)
device = next(d for d in devices if d.ep_name == "SimulatedExecutionProvider")
info = device.memory_info(rt.OrtDeviceMemoryType.HOST_ACCESSIBLE)
value = rt.OrtValue.ortvalue_from_shape_and_type([4], np.float32, memory_info=info)
imported = rt.OrtValue.from_dlpack(np.ones(3))
cycle = [value.numpy(), np.from_dlpack(value), value.__dlpack__(), imported.__dlpack__()]
cycle += [cycle, device.create_sync_stream()]
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
