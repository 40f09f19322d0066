"""The simulated device's memories, copies and streams, below any session."""

import signal
import subprocess
import sys
import textwrap
import threading
import weakref

import numpy as np
import pytest

from ortcore_providers import (
    Arena,
    ArenaConfig,
    Buffer,
    Fail,
    InvalidArgument,
    MemoryKind,
    Tensor,
    _native,
)
from ortcore_providers._simulated import SimulatedProvider
from ortcore_providers._simulated import stream as stream_module

DATA = np.arange(1, 65, dtype=np.uint8)


@pytest.fixture
def devices():
    return SimulatedProvider().devices()


@pytest.fixture
def patient(monkeypatch):
    """Streams do nothing until somebody waits, however slow this machine is."""
    monkeypatch.setattr(stream_module, "_DEFERRAL_S", 30)


def arena(device, kind=MemoryKind.DEFAULT):
    return Arena(device.allocators[kind], ArenaConfig(), _native.Statistics())


def host(array):
    return Tensor.from_numpy(array).buffer


def writable(array):
    return Buffer.borrow(array.nbytes, host_address=array.ctypes.data, owner=array)


def filled(device, kind=MemoryKind.DEFAULT):
    buffer = arena(device, kind).allocate(DATA.nbytes)
    device.upload(host(DATA), buffer, None)
    return buffer


def read(device, buffer):
    result = np.zeros(buffer.nbytes, np.uint8)
    device.download(buffer, writable(result), None)
    return result


def python(script):
    prelude = """
        import ctypes, numpy as np
        from ortcore_providers import *
        from ortcore_providers._simulated import SimulatedProvider
        device = SimulatedProvider().devices()[0]
    """
    source = textwrap.dedent(prelude) + textwrap.dedent(script)
    return subprocess.run([sys.executable, "-c", source], capture_output=True, timeout=60)


@pytest.mark.parametrize("kind", MemoryKind)
def test_bytes_make_the_round_trip_at_an_offset(devices, kind):
    buffer = filled(devices[0], kind)
    np.testing.assert_array_equal(read(devices[0], buffer.slice(8, 16)), DATA[8:24])


def test_only_host_accessible_memory_is_shared_with_the_host(devices):
    shared = filled(devices[0], MemoryKind.HOST_ACCESSIBLE)
    shared.numpy()[0] = 99
    assert read(devices[0], shared)[0] == 99
    assert filled(devices[0]).host_address == 0
    assert filled(devices[0], MemoryKind.READ_ONLY).host_address == 0


def test_the_host_faults_on_a_device_pointer():
    result = python("""
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        allocator = device.allocators[MemoryKind.DEFAULT]
        ctypes.string_at(allocator.address(allocator.allocate(256)), 1)
    """)
    assert result.returncode == -signal.SIGSEGV or b"AddressSanitizer" in result.stderr


def test_a_raw_device_pointer_works_without_a_handle(devices):
    buffer = filled(devices[0])
    raw = Buffer.borrow(4, address=buffer.address + 4)
    np.testing.assert_array_equal(read(devices[0], raw), DATA[4:8])


def test_a_pointer_that_is_not_the_devices_is_refused(devices):
    for stranger in (host(DATA), filled(devices[1])):
        with pytest.raises(InvalidArgument, match="not memory of simulated device 0"):
            read(devices[0], stranger)


def test_sealed_memory_can_be_read_but_not_written(devices):
    weights = arena(devices[0], MemoryKind.READ_ONLY)
    buffer = weights.allocate(DATA.nbytes)
    devices[0].upload(host(DATA), buffer, None)
    assert weights.seal()
    with pytest.raises(Fail, match="sealed"):
        devices[0].upload(host(DATA * 0), buffer, None)
    np.testing.assert_array_equal(read(devices[0], buffer), DATA)


def test_freeing_twice_is_an_error(devices):
    allocator = devices[0].allocators[MemoryKind.DEFAULT]
    block = allocator.allocate(256)
    allocator.free(block)
    with pytest.raises(Fail, match="freed twice"):
        allocator.free(block)


def test_peers_copy_directly_unless_that_is_turned_off(devices):
    source, target = filled(devices[1]), arena(devices[0]).allocate(DATA.nbytes)
    assert devices[0].is_peer(devices[1])
    devices[0].copy(source, target, None)
    np.testing.assert_array_equal(read(devices[0], target), DATA)

    first, second = SimulatedProvider(peer_access=False).devices()
    assert not first.is_peer(second)
    with pytest.raises(InvalidArgument, match="not memory of"):
        first.copy(source, target, None)


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize("whole_device", [False, True])
def test_queued_work_is_not_done_before_the_wait(devices, whole_device):
    buffer, stream, result = filled(devices[0]), devices[0].create_stream(), np.zeros_like(DATA)
    devices[0].download(buffer, writable(result), stream)
    assert not result.any()
    (devices[0] if whole_device else stream).synchronize()
    np.testing.assert_array_equal(result, DATA)


def test_queued_work_is_done_in_the_end_though_nobody_waits(devices):
    done = threading.Event()
    devices[0].create_stream().submit(done.set)
    assert done.wait(30)


@pytest.mark.usefixtures("patient")
def test_queued_work_keeps_no_buffer_alive(devices):
    buffer, stream, source = filled(devices[0]), devices[0].create_stream(), DATA.copy()
    owner = threading.Event()
    alive = weakref.ref(owner)
    wrapped = Buffer.borrow(source.nbytes, host_address=source.ctypes.data, owner=owner)
    devices[0].upload(wrapped, buffer, stream)
    del owner, wrapped
    assert alive() is None
    stream.synchronize()


@pytest.mark.usefixtures("patient")
def test_memory_freed_under_queued_work_fails_at_the_wait_and_only_once(devices):
    device, stream = devices[0], devices[0].create_stream()
    allocator = device.allocators[MemoryKind.DEFAULT]
    block = allocator.allocate(256)
    device.upload(host(DATA), Buffer.borrow(DATA.nbytes, address=block.address), stream)
    allocator.free(block)
    with pytest.raises(InvalidArgument, match="have been freed"):
        stream.synchronize()

    buffer = filled(device)
    device.upload(host(DATA[:4]), buffer.slice(4, 4), stream)
    stream.synchronize()
    np.testing.assert_array_equal(read(device, buffer)[4:8], DATA[:4])


def test_the_interpreter_finishes_queued_work_and_exits_cleanly():
    result = python("""
        import atexit
        stream = device.create_stream()
        stream.submit(lambda: print("queued"))
        atexit.register(stream.synchronize)
        atexit.register(stream.submit, lambda: print("late"))
    """)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"queued\nlate\n", b"")


def test_listing_the_devices_builds_no_kernel_table():
    result = python("import sys; print('ortcore_providers._simulated.launch' in sys.modules)")
    assert result.stdout == b"False\n"
