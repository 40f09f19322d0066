"""What a program promises about memory, threads and modes, whatever its operators."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from onnx import TensorProto, helper

import ortcore
from ortcore_cpu import _native
from ortcore_cpu._numpy_step import NumpyStep
from ortcore_providers import (
    Arena,
    ArenaConfig,
    ElementType,
    HostAllocator,
    InvalidArgument,
    OutOfMemory,
    SequenceType,
    Tensor,
    TensorType,
)
from ortcore_providers._native import Statistics, overlap
from tests.support.cpu import assert_close, cpu_session, run_nodes, sample
from tests.support.models import model, node, ramp, tensor

FLOAT = TensorType(ElementType.FLOAT)


class Runner:
    """A plan over numbered slots, with slot 0 as its input and an arena of its own."""

    def __init__(self, steps, outputs, destinations, limit=None):
        self.plan = _native.Plan(2, False)
        listed = [(i, f"step {i}", *step, {}, {}) for i, step in enumerate(steps)]
        self.plan.add_list(listed, [0], outputs)
        self.plan.finish(destinations, {}, lambda profiler, *timing: profiler.append(timing))
        self.statistics = Statistics()
        self.arena = Arena(HostAllocator(), ArenaConfig(limit=limit), self.statistics)

    def __call__(self, x, bound=(), profiler=None):
        context = SimpleNamespace(
            arena=self.arena, cancellation=None, profiler=profiler, bound_outputs=bound
        )
        return self.plan.run([Tensor.from_numpy(x)], context)


def negations(count, **settings):
    """`count` Neg steps and then a Flatten."""
    steps = [("Neg", [i], [i + 1]) for i in range(count)] + [("Flatten", [count], [count + 1])]
    return Runner(steps, [count + 1], [-1] * count + [0, 0], **settings)


def test_a_chain_works_in_place_and_returns_its_workspace():
    run, x = negations(20), sample((10, 100, 100))
    (y,) = run(x)
    in_use, _, peak, allocations, _ = run.statistics.snapshot()
    assert_close(y.numpy(), x.reshape(10, -1))
    assert (in_use, peak, allocations) == (x.nbytes, 2 * x.nbytes, 2)


def test_varying_shapes_cause_no_growth():
    run = negations(4)
    sizes = np.random.default_rng(0).integers(0, 300_000, 60)
    run(np.zeros((1, sizes.max()), np.float32))
    run(np.zeros((1, 1000), np.float32))
    _, reserved, _, _, raw_allocations = run.statistics.snapshot()
    for size in sizes:
        run(np.zeros((1, size), np.float32))
    assert run.statistics.snapshot()[::4] == (0, raw_allocations)
    assert run.statistics.snapshot()[1] == reserved


def test_a_bound_output_is_written_through_a_view():
    run, x = negations(1), ramp(2, 3, 400)
    fitting, other = (run.arena.empty(1, shape) for shape in [(2, 1200), (1200, 2)])
    allocations = run.statistics.snapshot()[3]
    assert run(x, [fitting])[0].address == fitting.address
    assert run.statistics.snapshot()[3] == allocations
    assert_close(fitting.numpy(), -x.reshape(2, -1))
    (y,) = run(x, [other])
    assert (y.shape, overlap(y.buffer, other.buffer)) == ((2, 1200), False)


def test_running_out_of_memory_leaks_nothing():
    run = negations(3, limit=4 << 20)
    with pytest.raises(OutOfMemory, match=r"step 2 \(inputs: float32\[1, 700000\]\)"):
        run(np.zeros((1, 700_000), np.float32))
    assert run.statistics.snapshot()[0] == 0
    assert_close(run(ramp(1, 3))[0].numpy(), -ramp(1, 3))


def test_the_profiler_is_told_of_each_step_in_order():
    timings = []
    negations(2)(ramp(1, 3), profiler=timings)
    assert [step for step, *_ in timings] == [0, 1, 2]
    moments = [moment for timing in timings for moment in timing[1:3]]
    assert moments == sorted(moments)


@pytest.mark.parametrize("size", [3, 300, 30_000])
def test_a_sequence_made_from_workspace_outlives_it(size):
    pair = NumpyStep(lambda x: [x, x[:1]], "pair", [SequenceType(FLOAT)])
    steps = [("Neg", [0], [1]), (pair, [1], [2]), ("Identity", [2], [3])]
    run = Runner(steps, [3], [-1, -1, 0, 0])
    ((whole, first),) = run(ramp(size))
    run(ramp(size) + 1)
    assert_close(whole.numpy(), -ramp(size))
    assert first.numpy().tolist() == [-1]


def test_a_numpy_kernel_cannot_write_to_its_operands():
    scribble = NumpyStep(lambda x: x.fill(0), "scribble", [FLOAT])
    with pytest.raises(InvalidArgument, match=r"scribble \(inputs: float32\[3\]\).*read-only"):
        Runner([(scribble, [0], [1])], [1], [-1, 0])(ramp(3))


def test_bytes_that_a_view_or_the_caller_holds_are_never_overwritten():
    nodes = [
        node("Neg", ["x"], ["a"]),
        node("Flatten", ["a"], ["view"], axis=0),
        node("Abs", ["a"], ["b"]),
        node("Mul", ["view", "b"], ["y"]),
        node("Flatten", ["y"], ["z"], axis=2),
    ]
    x = ramp(500)
    y, z = run_nodes(nodes, {"x": x}, ["y", "z"], optimize=False)
    assert_close(x, ramp(500))
    assert_close(y, -(x * x)[None])
    assert_close(z, y.T)
    assert not np.shares_memory(y, z)


def test_threads_share_a_session():
    nodes = [node("Neg", ["x"], ["a"]), node("Mul", ["a", "x"], ["b"]), node("Abs", ["b"], ["y"])]
    session = cpu_session(model(nodes, [tensor("x")], [tensor("y")]))

    def check(seed):
        x = sample(seed * 211, seed=seed)
        assert_close(session.run(None, {"x": x})[0], x * x, ulps=0)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(check, range(200)))


@pytest.mark.parametrize("flush", ["0", "1"])
def test_subnormals_are_flushed_on_request_and_only_during_the_run(flush):
    x = np.full(1_000_000, 1e-40, np.float32)
    nodes = [node("Add", ["x", "x"], ["y"])]
    (y,) = run_nodes(nodes, {"x": x}, ["y"], set_denormal_as_zero=flush)
    assert (x + x).view(np.int32).all()
    assert np.count_nonzero(y.view(np.int32)) == (0 if flush == "1" else y.size)


def test_identity_passes_a_sequence():
    x, y = (helper.make_tensor_sequence_value_info(n, TensorProto.FLOAT, None) for n in "xy")
    session = cpu_session(model([node("Identity", ["x"], ["y"])], [x], [y]), optimize=False)
    (got,) = session.run(None, {"x": [ramp(2), ramp(1)]})
    assert [item.tolist() for item in got] == [[1, 2], [1]]


def test_the_arena_option_is_accepted():
    options = [{"arena_extend_strategy": "kSameAsRequested"}]
    proto = model([node("Neg", ["x"], ["y"])], [tensor("x")], [tensor("y")])
    session = ortcore.InferenceSession(proto, None, ["CPUExecutionProvider"], options)
    assert session.run(None, {"x": ramp(2)})[0].tolist() == [-1, -2]


def test_each_common_operator_has_all_of_its_entries_in_the_family_that_is_listed():
    script = """
import collections, sys
from ortcore_cpu import _table

registers, families = _table.operator, collections.defaultdict(set)

def operator(*names, **acceptance):
    frame = sys._getframe()
    while frame.f_code.co_name != "<module>":
        frame = frame.f_back
    for name in names:
        families[name].add(frame.f_globals["__name__"].rpartition(".")[2])
    return registers(*names, **acceptance)

_table.operator = operator
_table.all_entries()
for family, names in _table.COMMON.items():
    for name in names.split():
        assert families[name] == {family}, name
"""
    subprocess.run([sys.executable, "-c", script], check=True)
