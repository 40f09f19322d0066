"""The stand-ins notice the faults that they are there to notice."""

import numpy as np

from ortcore_cuda._driver import Gpu, cu
from ortcore_cuda._kernels import launch
from tests.cuda import standin
from tests.cuda.support import compute, normal, session, standins_only
from tests.support.models import relative_error, unary

pytestmark = standins_only


def sum_with(monkeypatch, old, new):
    text = launch._text
    assert old in text("common")
    monkeypatch.setattr(launch, "_text", lambda module: text(module).replace(old, new))
    x = normal(3, 700)
    return compute("ReduceSum", x, np.array([1]), keepdims=0), x.sum(1)


def test_a_missing_barrier_gives_a_wrong_result(monkeypatch):
    assert relative_error(*sum_with(monkeypatch, "__syncthreads();", "")) > 0.01


def test_a_barrier_that_some_threads_skip_is_reported(monkeypatch):
    sum_with(monkeypatch, "__syncthreads();", "if (threadIdx.x < 64) __syncthreads();")
    assert "diverged" in standin.take_violations()


def test_a_missing_wait_gives_a_wrong_result(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cu, "cuStreamWaitEvent", lambda *_: (cu.CUresult.CUDA_SUCCESS,))
        cuda, x = session(unary("Neg"), do_copy_in_default_stream=0), normal(9, seed=41)
        assert not np.array_equal(cuda.run(None, {"x": x})[0], -x)
    with Gpu(0):
        cu.cuCtxSynchronize()


def test_a_call_without_a_context_is_reported():
    assert cu.cuMemAlloc(256)[0]
    assert "current_device" in standin.take_violations()
