"""What a capture must not meet, and what it must not leave behind."""

import gc

from ortcore_cuda._driver import Gpu, cu
from ortcore_cuda._libraries.cudnn import Cudnn, Plan
from ortcore_cuda._memory import DeviceAllocator, SealableAllocator
from ortcore_cuda._stream import CudaGraph
from tests.cuda.support import graph, normal, session
from tests.support.interrupts import interrupt_everywhere
from tests.support.models import node


def test_cudnn_never_plans_on_the_stream_of_a_finished_capture(monkeypatch):
    streams, planned_on = [None], []
    call, plan = Cudnn.call, Plan.__init__

    def note_stream(self, name, *arguments):
        if name == "cudnnSetStream":
            streams.append(arguments[1])
        call(self, name, *arguments)

    def note_plan(self, *arguments):
        plan(self, *arguments)
        planned_on.append(streams[-1])

    monkeypatch.setattr(Cudnn, "call", note_stream)
    monkeypatch.setattr(Plan, "__init__", note_plan)
    feeds = [{"x": normal(1, 8, size, size)} for size in (5, 6)]
    convolution = graph([node("Conv", ["x", "w"], ["y"])], feeds[0], w=normal(8, 8, 3, 3))
    cuda = session(convolution, enable_cuda_graph=1)
    for feed in feeds:
        cuda.run(None, feed)
    assert any(streams)
    assert set(planned_on) == {None}


def test_access_is_not_set_while_another_thread_may_capture(monkeypatch):
    gpu, held, set_access = Gpu(0), [], cu.cuMemSetAccess

    def note_lock(*arguments):
        held.append(gpu.lock._is_owned())
        return set_access(*arguments)

    monkeypatch.setattr(cu, "cuMemSetAccess", note_lock)
    allocator = SealableAllocator(gpu)
    slab = allocator.allocate(256)
    allocator.seal(slab)
    allocator.free(slab)
    assert held == [True, True]


def test_memory_that_is_dropped_during_a_capture_is_freed_after_it(monkeypatch):
    gpu, events, free = Gpu(0), [], cu.cuMemFree
    allocator = DeviceAllocator(gpu)
    block = allocator.allocate(256)

    def command(stream):
        allocator.free(block)  # As a finaliser would.
        events.append(f"captured, collector on: {gc.isenabled()}")

    monkeypatch.setattr(cu, "cuMemFree", lambda handle: events.append("freed") or free(handle))
    with gpu:
        CudaGraph(gpu, [command]).close()
    assert events == ["captured, collector on: True", "freed"]


def test_ctrl_c_leaves_no_context_pushed(monkeypatch):
    gpu, pushed = Gpu(0), []
    gpu.synchronize()
    monkeypatch.setattr(cu, "cuCtxPushCurrent", lambda context: pushed.append(context) or (0,))
    monkeypatch.setattr(cu, "cuCtxPopCurrent", lambda: (0, pushed.pop()))

    def use():
        with gpu, gpu:
            assert len(pushed) == 2

    def check():
        assert not pushed

    assert interrupt_everywhere(use, check) > 3
