import ctypes
import pickle

import numpy as np
import pytest

import ortcore
from ortcore import (
    InferenceSession,
    OrtAllocatorType,
    OrtArenaCfg,
    OrtDevice,
    OrtMemoryInfo,
    OrtMemoryInfoDeviceType,
    OrtMemType,
    OrtValue,
    SessionManager,
)
from ortcore.errors import Fail, InvalidArgument, OutOfMemory, Unavailable
from ortcore_providers import DeviceIdentity, DeviceType, HostAllocator, MemoryKind
from tests.support.memories import (
    DEFAULT,
    HOST_ACCESSIBLE,
    Unmapped,
    same,
    simulated_info,
    value_in,
)
from tests.support.models import ramp, unary
from tests.support.providers import CPU, SIMULATED, TOY, Toy, bytes_in_use, device_of

ARENA = OrtAllocatorType.ORT_ARENA_ALLOCATOR
CPU_INFO = OrtMemoryInfo("Cpu", ARENA, 0, OrtMemType.DEFAULT)
empty = OrtValue.ortvalue_from_shape_and_type


def by_hand(info, allocator_type=ARENA):
    hardware = info.device_type, info.device_vendor_id, info.device_id
    return OrtMemoryInfo.create_v2("any", *hardware, info.device_mem_type, 0, allocator_type)


@pytest.mark.parametrize(
    "name", [name for name in ortcore.__all__ if name.endswith(("Type", "VendorId", "Format"))]
)
def test_enums_have_onnxruntimes_numbers(name):
    onnxruntime = pytest.importorskip("onnxruntime")
    theirs = {key: member.value for key, member in getattr(onnxruntime, name).__members__.items()}
    assert theirs.items() <= getattr(ortcore, name).__members__.items()


def test_memory_infos_are_equal_by_hardware_and_kind():
    default, shared = simulated_info(), simulated_info(HOST_ACCESSIBLE)
    sealed = by_hand(default, OrtAllocatorType.ORT_READ_ONLY_ALLOCATOR)
    assert len({default, shared, sealed, simulated_info(device_id=1), CPU_INFO}) == 5
    assert len({shared, by_hand(shared), pickle.loads(pickle.dumps(shared))}) == 1
    assert shared.mem_type == OrtMemType.CPU_OUTPUT
    assert "host-accessible memory of GPU 0" in repr(shared)


def test_memory_names_mean_what_they_do_in_onnxruntime():
    pinned = OrtMemoryInfo("CudaPinned", ARENA, 1, OrtMemType.CPU_OUTPUT)
    gpu = OrtMemoryInfoDeviceType.GPU
    assert pinned == OrtMemoryInfo.create_v2("x", gpu, 0x10DE, 1, HOST_ACCESSIBLE, 0, ARENA)
    assert OrtMemoryInfo("Cpu", ARENA, 3, OrtMemType.DEFAULT).device_id == 0
    with pytest.raises(InvalidArgument, match=r"'Tpu'.*create_v2"):
        OrtMemoryInfo("Tpu", ARENA, 0, OrtMemType.DEFAULT)
    with pytest.raises(InvalidArgument, match="OrtMemoryInfoDeviceType"):
        OrtMemoryInfo.create_v2("x", ortcore.OrtHardwareDeviceType.NPU, 0, 0, DEFAULT, 0, ARENA)


def test_ort_device_takes_known_names_and_installed_labels():
    cuda = OrtDevice.make("cuda", 2)
    assert (cuda.device_type(), cuda.device_vendor_id(), cuda.device_id()) == (1, 0x10DE, 2)
    assert OrtDevice.make("simulated", 1).device_vendor_id() == simulated_info().device_vendor_id
    with pytest.raises(Unavailable, match=r"'abacus'.*simulated:0"):
        OrtDevice.make("abacus", 0)


def test_an_ep_device_describes_its_hardware(manager):
    device = device_of(manager, SIMULATED, 1)
    assert (device.device.type, device.device.device_id) == (ortcore.OrtHardwareDeviceType.GPU, 1)
    assert device.ep_options == {"device_id": "1"}
    assert device.ep_metadata["label"] == "simulated"


def test_host_accessible_memory_exists_on_the_host_and_is_never_faked_elsewhere(manager):
    identity = DeviceIdentity(DeviceType.NPU, 9)
    manager.register(Toy())
    manager.register(
        Toy(name="N", identity=identity, allocators={MemoryKind.DEFAULT: HostAllocator()})
    )
    same(value_in(device_of(manager, TOY).memory_info(HOST_ACCESSIBLE), ramp(2)).numpy(), ramp(2))
    with pytest.raises(InvalidArgument, match="no host-accessible memory"):
        device_of(manager, "N").memory_info(HOST_ACCESSIBLE)


@pytest.mark.parametrize("element_type", [np.float32, 1])
def test_a_memory_info_finds_its_allocator_by_kind(manager, element_type):
    info = by_hand(simulated_info(HOST_ACCESSIBLE))
    value = empty([4], element_type, "abacus", 9, memory_info=info)
    assert bytes_in_use(manager, SIMULATED) == {"default": 0, "host_accessible": 16, "read_only": 0}
    assert value.device_name() == "simulated"
    with pytest.raises(InvalidArgument, match="initializers only"):
        empty([4], 1, memory_info=by_hand(info, OrtAllocatorType.ORT_READ_ONLY_ALLOCATOR))


def test_a_memory_info_from_another_manager_allocates_there(manager):
    other = SessionManager()
    _value = empty([4], 1, memory_info=simulated_info(manager=other))
    assert [bytes_in_use(m, SIMULATED)["default"] for m in (other, manager)] == [16, 0]


def test_device_names_never_lead_to_the_cpu_or_to_another_provider(manager):
    manager.register(toy := Toy(identity=DeviceIdentity(DeviceType.GPU, 5), label="toy"))
    empty([1], 1, "cpu")
    empty([1], 1, "simulated")
    assert toy.log == []
    assert empty([1], 1, "gpu", 0, 5).device_name() == "toy"
    with pytest.raises(InvalidArgument, match="no device 1"):
        empty([1], 1, "gpu", 1, 5)
    with pytest.raises(Unavailable, match="'cann'"):
        empty([1], 1, "cann")


@pytest.mark.parametrize("on_stream", [False, True])
def test_copy_tensors_goes_between_any_memories(manager, on_stream):
    stream = device_of(manager, SIMULATED).create_sync_stream() if on_stream else None
    infos = [
        CPU_INFO,
        simulated_info(),
        simulated_info(HOST_ACCESSIBLE),
        simulated_info(device_id=1),
    ]
    sources = [value_in(info, ramp(3) * n) for n, info in enumerate(infos) for _ in infos]
    targets = [empty([3], np.float32, memory_info=info) for _ in infos for info in infos]
    with ortcore.count_transfers() as count:
        ortcore.copy_tensors(sources, targets, stream)
    assert (count.copies, count.bytes) == (16, 16 * 12)
    for position, target in enumerate(targets):
        same(target.numpy(), ramp(3) * (position // 4))


def test_copy_tensors_checks_every_pair_before_it_copies_any():
    first = np.zeros(2, np.float32)
    sources = [OrtValue.ortvalue_from_numpy(ramp(size)) for size in (2, 18)]
    targets = [OrtValue.ortvalue_from_numpy(first), empty([4], 1, "simulated")]
    with pytest.raises(InvalidArgument, match=r"position 1.*72 bytes.*16 bytes"):
        ortcore.copy_tensors(sources, targets)
    with pytest.raises(InvalidArgument, match="2 sources and 1 targets"):
        ortcore.copy_tensors(sources, targets[:1])
    assert not first.any()


def test_only_a_device_that_queues_work_has_streams(manager):
    manager.register(Toy())
    assert isinstance(device_of(manager, SIMULATED).create_sync_stream().get_handle(), int)
    with pytest.raises(Fail, match="no streams"):
        device_of(manager, TOY).create_sync_stream()


def test_arena_settings_are_checked():
    assert OrtArenaCfg({"max_mem": 8}).initial_growth_chunk_size_bytes == -1
    for bad in [({"max_memory": 1},), (0, 7, -1, -1), (-1, 0, -1, -1), (1.5,)]:
        with pytest.raises(InvalidArgument):
            OrtArenaCfg(*bad)


@pytest.mark.parametrize(("strategy", "reserved"), [(0, 4096), (1, 2304)])
def test_a_registered_arena_grows_as_told_up_to_its_limit(manager, strategy, reserved):
    ortcore.create_and_register_allocator(simulated_info(), OrtArenaCfg(65536, strategy, 1024, -1))
    _value = empty([2304], np.uint8, "simulated")
    assert device_of(manager, SIMULATED).allocator_stats()["default"].bytes_reserved == reserved
    session = InferenceSession(unary("Neg"), providers=[SIMULATED])
    with pytest.raises(OutOfMemory, match="65536"):
        session.run(None, {"x": ramp(20000)})
    same(session.run(None, {"x": ramp(4)})[0], -ramp(4))


def test_a_callers_functions_stand_in_for_the_allocator_even_if_misaligned(manager):
    manager.register(Toy())
    info = device_of(manager, TOY).memory_info(DEFAULT)
    live, emptied = {}, []

    def alloc(nbytes):
        block = np.empty(nbytes + 128, np.uint8)
        address = block.ctypes.data + -block.ctypes.data % 64 + 16
        live[address] = block, nbytes
        return address

    ortcore.create_and_register_allocator(
        info, None, alloc=alloc, free=live.pop, empty_cache=lambda: emptied.append(True)
    )
    with InferenceSession(unary("Neg"), providers=[TOY]) as session:
        (y,) = session.run(None, {"x": ramp(5)})
    same(y, -ramp(5))
    assert y.ctypes.data % 64 == 0
    assert any(start <= y.ctypes.data < start + size for start, (_, size) in live.items())
    del y
    assert (live, bool(emptied)) == ({}, True)


def test_c_functions_are_given_by_address(manager):
    manager.register(Toy())
    libc, info = ctypes.CDLL(None), device_of(manager, TOY).memory_info(DEFAULT)
    alloc, free = (str(ctypes.cast(f, ctypes.c_void_p).value) for f in (libc.malloc, libc.free))
    options = {"gpu_external_alloc": alloc, "gpu_external_free": free, "gpu_mem_limit": "4096"}
    ortcore.create_and_register_allocator_v2(TOY, info, options, None)
    same(value_in(info, ramp(9)).numpy(), ramp(9))
    with pytest.raises(OutOfMemory, match="4096"):
        value_in(info, ramp(2000))
    ortcore.create_and_register_allocator(info, None, alloc=libc.malloc, free=libc.free)
    same(value_in(info, ramp(2000)).numpy(), ramp(2000))


def test_faulty_external_functions_are_named(manager):
    register = ortcore.create_and_register_allocator
    with pytest.raises(InvalidArgument, match="free was not given"):
        register(CPU_INFO, None, alloc=id)
    with pytest.raises(InvalidArgument, match="address of a C function"):
        register(CPU_INFO, None, alloc="1", free=id)
    with pytest.raises(InvalidArgument, match="'gpu_external_malloc'"):
        ortcore.create_and_register_allocator_v2(
            SIMULATED, simulated_info(), {"gpu_external_malloc": 1}
        )
    manager.register(Unmapped())
    with pytest.raises(InvalidArgument, match="no addresses"):
        register(device_of(manager, Unmapped.name).memory_info(DEFAULT), alloc=id, free=id)
    for returned, error, message in [(0, OutOfMemory, "null"), ("here", Fail, "not an address")]:
        register(CPU_INFO, None, alloc=lambda nbytes, returned=returned: returned, free=id)
        with pytest.raises(error, match=message):
            empty([1], 1)


def test_a_replaced_arena_keeps_no_idle_block_once_the_sessions_have_closed(manager):
    session, device = InferenceSession(unary("Neg")), device_of(manager, CPU)
    _small, large = (session.run(None, {"x": np.ones(n, np.float32)}) for n in (4, 1 << 20))
    ortcore.create_and_register_allocator(device.memory_info(DEFAULT))
    session.close()
    del large
    assert device.allocator_stats()["default"].bytes_reserved < 4 << 20
