"""What a capture must not meet, and what it must not leave behind."""

import gc
import os

import pytest

from ortcore_cuda._driver import Gpu, cu
from ortcore_cuda._libraries.cudnn import Cudnn, Plan, plans
from ortcore_cuda._libraries.cudnn_graphs import Convolution
from ortcore_cuda._memory import DeviceAllocator, SealableAllocator
from ortcore_cuda._stream import CudaGraph
from ortcore_providers import ElementType, Window
from tests.cuda.support import counting, graph, normal, session, standins_only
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


@pytest.fixture
def plan():
    """A list that holds the only reference to a cuDNN plan, and the plan's GPU."""
    gpu, image = Gpu(0), (1, 1, 2, 2)
    window = Window(*[(each, each) for each in (1, 1, 1, 0, 0)])
    library = Cudnn(gpu.lock, gpu.release)
    operations = Convolution(ElementType.FLOAT, image, (1,) * 4, image, window).describe(library)
    gc.collect()  # Other tests' plans must not be counted.
    with gpu:
        return [next(plans(library, operations, ["A"], (), 1 << 20))], gpu


@standins_only
def test_a_plan_is_destroyed_in_its_own_context(plan):
    with counting("cuDNN plans destroyed") as destroyed, Gpu(1):
        plan[0].clear()
    assert destroyed == [1]


@standins_only
def test_a_plan_that_is_dropped_during_a_capture_is_destroyed_after_it(plan):
    (holder, gpu), during = plan, []

    def command(stream):
        with counting("cuDNN plans destroyed") as destroyed:
            holder.clear()
        during.extend(destroyed)

    with counting("cuDNN plans destroyed") as in_all, gpu:
        CudaGraph(gpu, [command]).close()
    assert (during, in_all) == ([0], [1])


@standins_only
def test_a_forked_child_leaves_its_parents_plans_alone(plan, monkeypatch):
    with counting("cuDNN plans destroyed") as destroyed, monkeypatch.context() as patch:
        patch.setattr(os, "getpid", os.getppid)
        plan[0].clear()
    assert destroyed == [0]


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
