"""Races in one operator, and memory leaked from the device's own allocator."""

import contextlib
import gc
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ortcore_providers import InvalidArgument, KernelBackend, MemoryKind
from tests.testing.blind.parts import (
    Driver,
    assert_close,
    floats,
    kernels,
    ones,
    planted,
    right,
    run,
    session,
)


def driver_call():
    """Release the GIL for a moment, as a call to a driver does."""
    time.sleep(1e-5)


def _in_two_threads(work):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda index: [work(index) for _ in range(100)], (0, 1)))


def _raw(call):
    return call.backend.device.allocators[MemoryKind.DEFAULT]


def _live_blocks(provider):
    gc.collect()
    return len(provider.device.allocators[MemoryKind.DEFAULT].live)


@planted
def slope_is_set_on_a_shared_kernel_object(bug):
    """As with clSetKernelArg, another session can set `alpha` between the call and the launch."""
    kernel_object = {}

    def elu(call, x):
        arguments = kernel_object if bug else {}
        arguments["alpha"] = call.attributes["alpha"]
        driver_call()
        return np.where(x < 0, arguments["alpha"] * np.expm1(x), x)

    return kernels(Elu=elu)


@slope_is_set_on_a_shared_kernel_object.witness
def _(provider):
    model = "(float[1] x) => (float[1] y) {{ y = Elu<alpha = {}.0>(x) }}"
    sessions = [session(provider, model.format(alpha)) for alpha in (1, 2)]
    _in_two_threads(lambda index: assert_close(run(sessions[index], floats(-99)), -1 - index))


@planted
def long_reductions_share_their_partial_sums(bug):
    """A sum of over 1024 elements takes two launches, with the session's one buffer between."""

    def reduce_sum(call, x):
        sums = right(call, x)
        if x.size > 1024 * call.output.numpy().size:
            shared = vars(call.backend).setdefault("scratch", {}) if bug else {}
            shared[sums.shape] = sums
            driver_call()
            return shared[sums.shape]
        return sums

    return kernels(ReduceSum=reduce_sum)


@long_reductions_share_their_partial_sums.witness
def _(provider):
    opened = session(provider, "(float[n] x) => (float[1] y) { y = ReduceSum(x) }")
    _in_two_threads(lambda index: assert_close(run(opened, index * ones(2000)), index * 2000))


@planted
def scatter_add_is_not_atomic(bug):
    """Blocks of 256 updates run at once. Each combines its own, but they overwrite each other."""

    def scatter(call, x, indices, updates):
        y = right(call, x, indices, updates)
        if bug and call.attributes["reduction"] == "add" and updates.size > 256:
            blocks = np.arange(updates.size).reshape(updates.shape) // 256
            index = list(np.indices(indices.shape, sparse=True))
            index[call.geometry], last = indices, np.zeros(x.shape, int)
            np.maximum.at(last, tuple(index), blocks)
            y = right(call, x, indices, np.where(last[tuple(index)] == blocks, updates, 0))
        return y

    return kernels(ScatterElements=scatter)


@scatter_add_is_not_atomic.witness
def _(provider):
    model = """(float[1] x, int64[n] i, float[n] u) => (float[1] y)
        { y = ScatterElements<reduction = "add">(x, i, u) }"""
    assert run(session(provider, model), floats(0), np.zeros(600, np.int64), ones(600)) == 600


@planted
def bad_index_leaks_the_error_flag(bug):
    """Gather allocates a flag for the device to set, and raises before it has freed it."""

    def gather(call, x, indices):
        with contextlib.ExitStack() as cleanup:
            flag = _raw(call).allocate(64)
            if not bug:
                cleanup.callback(_raw(call).free, flag)
            y = right(call, x, indices)
            if bug:
                _raw(call).free(flag)
            return y

    return kernels(Gather=gather)


@bad_index_leaks_the_error_flag.witness
def _(provider):
    opened = session(provider, "(float[2] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }")
    run(opened, ones(2), np.array([0]))
    before = _live_blocks(provider)
    for _ in range(20):
        with contextlib.suppress(InvalidArgument):
            run(opened, ones(2), np.array([2]))
    assert _live_blocks(provider) < before + 10


@planted
def outgrown_workspace_is_not_freed(bug):
    """A session frees its workspace when it closes, but not the smaller ones that it replaced."""

    class Backend(KernelBackend):
        concurrent = False
        workspace, capacity = None, 0

        def close(self):
            if self.workspace is not None:
                self.device.allocators[MemoryKind.DEFAULT].free(self.workspace)

    def softmax(call, x):
        backend, nbytes = call.backend, -(-x.nbytes // 4096) * 4096
        if nbytes > backend.capacity:
            old, backend.workspace = backend.workspace, _raw(call).allocate(nbytes)
            backend.capacity = nbytes
            if old is not None and not bug:
                _raw(call).free(old)
        return right(call, x)

    return kernels(backend=Backend, Softmax=softmax)


@outgrown_workspace_is_not_freed.witness
def _(provider):
    opened = session(provider, "(float[n] x) => (float[n] y) { y = Softmax(x) }")
    for tokens in range(1, 21):
        run(opened, ones(tokens * 1024))
    del opened
    assert _live_blocks(provider) < 10


@planted
def dedicated_blocks_are_never_freed(bug):
    """Blocks of over 16 MiB have an allocation of their own, which `free` forgets."""

    class Allocator(Driver):
        def allocate(self, nbytes):
            handle = super().allocate(nbytes)
            vars(self).setdefault("dedicated", {})[id(handle)] = nbytes > 16 << 20
            return handle

        def free(self, handle):
            if not (self.dedicated.pop(id(handle)) and bug):
                super().free(handle)

    return kernels(allocator=Allocator)


@dedicated_blocks_are_never_freed.witness
def _(provider):
    allocator = provider.device.allocators[MemoryKind.DEFAULT]
    allocator.free(allocator.allocate(32 << 20))
    assert _live_blocks(provider) == 0


@planted
def mask_is_published_before_it_is_filled(bug):
    """Trilu builds a mask at the first run of a shape, and another run can find it still blank."""

    def trilu(call, x):
        mask = call.cache.get("mask")
        if mask is None:
            mask = np.zeros(x.shape[-2:], bool)
            if bug:
                call.cache["mask"] = mask
            driver_call()
            mask[...] = right(call, np.ones_like(mask))
            call.cache["mask"] = mask
        return np.where(mask, x, 0)

    return kernels(Trilu=trilu)


@mask_is_published_before_it_is_filled.witness
def _(provider):
    opened = session(provider, "(float[n,n] x) => (float[n,n] y) { y = Trilu(x) }")
    with ThreadPoolExecutor(4) as pool:
        inputs = [ones(size, size) for size in range(1, 100) for _ in range(4)]
        for y in pool.map(lambda x: run(opened, x), inputs):
            assert_close(y, np.triu(np.ones_like(y)))


@planted
def evicted_plans_keep_their_device_tables(bug):
    """A session keeps 16 plans for Transpose, and frees the tables only of those left at close."""

    class Backend(KernelBackend):
        concurrent = False

        def __init__(self, table):
            super().__init__(table)
            self.plans = {}

        def close(self):
            while self.plans:
                self.device.allocators[MemoryKind.DEFAULT].free(self.plans.popitem()[1])

    def transpose(call, x):
        plans, key = call.backend.plans, (x.shape, call.geometry)
        if key not in plans:
            plans[key] = _raw(call).allocate(4096)
        if len(plans) > 16:
            oldest = plans.pop(next(iter(plans)))
            if not bug:
                _raw(call).free(oldest)
        return right(call, x)

    return kernels(backend=Backend, Transpose=transpose)


@evicted_plans_keep_their_device_tables.witness
def _(provider):
    opened = session(provider, "(float[n,2] x) => (float[2,n] y) { y = Transpose(x) }")
    for tokens in range(1, 41):
        run(opened, ones(tokens, 2))
    del opened
    assert _live_blocks(provider) < 10
