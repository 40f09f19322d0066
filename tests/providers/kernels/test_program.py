"""What a kernel table's programs do for their kernels."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from ortcore_providers import (
    Buffer,
    Cancelled,
    Fail,
    InvalidArgument,
    KernelBackend,
    KernelTable,
    Tensor,
)
from tests.support.models import ramp
from tests.support.partitions import Builder, Context, run


class Backend(KernelBackend):
    """Counts its launches, and the times that it plans a Neg."""

    def __init__(self):
        self.table = table = KernelTable([np.float32, np.int64])
        super().__init__(table)
        self.launches = self.plans = 0

        def same_shape(node, x):
            self.plans += 1
            return [x], None

        @table.kernel("Neg", rule=same_shape)
        def neg(call, x):
            call.backend.launches += 1
            np.negative(x.numpy(), out=call.output.numpy())

        @table.kernel("Mul")
        def mul(call, a, b):
            np.multiply(a.numpy(), b.numpy(), out=call.output.numpy())

    def program(self, graph, context=None):
        return self.compile(graph, context or Context())


@pytest.fixture
def b():
    return Builder()


@pytest.fixture
def backend():
    return Backend()


def test_buffers_are_dropped_after_their_last_use(b, backend):
    x = b.input()
    for _ in range(10):
        x = b.Identity(b.Neg(x))
    context = Context()
    (y,) = run(backend.program(b.graph(x)), ramp(3), context=context)
    np.testing.assert_array_equal(y, ramp(3))
    assert context.peak_live == 2


def test_an_output_that_is_a_view_is_computed_in_place(b, backend):
    graph, context = b.graph(b.Identity(b.Reshape(b.Neg(b.input()), [3, 2]))), Context()
    (y,) = run(backend.program(graph), ramp(6), context=context)
    np.testing.assert_array_equal(context.outputs[0].numpy(), -ramp(3, 2), strict=True)
    assert np.shares_memory(y, context.outputs[0].numpy())


def test_views_never_touch_memory(b, backend):
    opaque = Tensor(Buffer.borrow(24, handle="opaque"), 1, [6])
    (y,) = backend.program(b.graph(b.Reshape(b.input(), [2, -1]))).run([opaque], Context())
    assert (y.shape, y.buffer.handle) == ((2, 3), "opaque")


def test_a_node_with_empty_outputs_launches_nothing(b, backend):
    (y,) = run(backend.program(b.graph(b.Neg(b.input()))), ramp(0, 3))
    assert (y.shape, backend.launches) == ((0, 3), 0)


def test_each_shape_is_planned_once_in_a_bounded_cache(b, backend):
    program = backend.program(b.graph(b.Neg(b.input())))
    for size in [1, 2, 1, 2]:
        run(program, ramp(size))
    assert backend.plans == 2
    for size in [*range(3, 200), 1]:
        run(program, ramp(size))
    assert backend.plans == 200


def test_a_shape_given_at_run_time_is_a_host_input_and_part_of_the_key(b, backend):
    x, rows = b.input(), b.input(np.int64, (1,))
    program = backend.program(b.graph(b.Neg(b.Reshape(x, b.Concat(b.Mul(rows, [2]), [-1])))))
    assert program.host_inputs == (1,)
    fed, context = np.array([0]), Context()
    for half in [1, 2, 3, 1]:
        fed[0] = half
        assert run(program, ramp(12), fed, context=context)[0].shape == (2 * half, 6 // half)
    assert (backend.plans, context.downloads, context.uploads) == (3, [], [])


def test_a_shape_that_a_kernel_computes_is_downloaded_at_every_run(b, backend):
    x, sizes = b.input(), b.input(np.int64)
    program = backend.program(b.graph(b.Reshape(b.Neg(x), b.Neg(sizes))))
    context = Context()
    for shape in [(2, 3), (3, 2), (2, 3)]:
        (y,) = run(program, ramp(6), -np.array(shape), context=context)
        np.testing.assert_array_equal(y, -ramp(*shape), strict=True)
    assert (program.host_inputs, len(context.downloads)) == ((), 3)
    assert program.signature([Tensor.from_numpy(x) for x in (ramp(6), np.ones(2, int))]) is None


def test_only_the_end_of_shape_arithmetic_is_uploaded(b, backend):
    x = b.input()
    size = b.Cast(b.Mul(b.Shape(x), [2]), dtype=np.float32, to=1)
    context = Context()
    program = backend.program(b.graph(b.Mul(b.Mul(x, size), size)), context)
    np.testing.assert_array_equal(run(program, ramp(3), context=context)[0], ramp(3) * 36)
    assert ([u.tolist() for u in context.uploads], context.weights) == ([[6.0]], [])


def test_a_shape_is_a_host_output_that_later_runs_do_not_share(b, backend):
    y = b.Neg(b.input())
    program = backend.program(b.graph(y, b.Shape(y)))
    first, second = (run(program, ramp(2, 3))[1] for _ in range(2))
    assert (program.host_outputs, first.tolist()) == ((1,), [2, 3])
    assert not np.shares_memory(first, second)


def test_equal_signatures_mean_equal_shapes_and_host_operands(b, backend):
    program = backend.program(b.graph(b.Neg(b.Reshape(b.input(), b.input(np.int64)))))

    def signature(x, shape):
        return program.signature([Tensor.from_numpy(x), Tensor.from_numpy(np.array(shape))])

    assert signature(ramp(6), [2, 3]) == signature(-ramp(6), [2, 3])
    assert signature(ramp(6), [2, 3]) != signature(ramp(6), [3, 2])
    assert signature(ramp(6), [2, 3]) != signature(ramp(6, 1), [2, 3])


def test_bad_shapes_are_refused_before_any_launch_and_the_program_survives(b, backend):
    program = backend.program(b.graph(b.Mul(b.Neg(b.input()), b.input())))
    message = r"Mul node 'mul1' cannot take inputs of shape \[2\], \[3\]: sizes 2 and 3 do not"
    with pytest.raises(InvalidArgument, match=message):
        run(program, ramp(2), ramp(3))
    assert backend.launches == 0
    assert run(program, ramp(2), ramp(2))[0].tolist() == [-1, -4]


def test_a_packed_weight_is_prepared_once_and_not_placed_as_it_is(b, backend):
    def prepare(backend, node, context):
        backend.plans += 1
        return node.inputs[1].constant.numpy() * 2

    @backend.table.kernel("Add", prepare=prepare, packs=[1])
    def add(call, a, b):
        assert b is None
        np.add(a.numpy(), call.prepared / 2, out=call.output.numpy())

    context = Context()
    program = backend.program(b.graph(b.Mul(b.Add(b.input(), 1.0), 3.0)), context)
    assert [run(program, ramp(size))[0][-1] for size in (1, 2)] == [6, 9]
    assert (backend.plans, context.weights) == (1, ["mul1.1"])


def test_a_kernel_can_ask_for_operands_on_the_host_and_cache_by_them(b, backend):
    caches = []

    @backend.table.kernel("Clip", host=[1, 2])
    def clip(call, x, low=None, high=None):
        caches.append(call.cache)
        assert low is None
        np.minimum(x.numpy(), high.item(), out=call.output.numpy())

    program = backend.program(b.graph(b.Clip(b.input(), None, b.input())))
    for high in (1, 2, 1):
        assert run(program, ramp(3), np.float32(high))[0].tolist() == [1, high, high]
    assert caches[0] is caches[2] is not caches[1]


def test_a_kernels_exception_names_the_node(b, backend):
    backend.table.kernel("Relu")(lambda call, x: {}["oops"])
    with pytest.raises(Fail, match="Relu node 'relu0' failed: KeyError: 'oops'"):
        run(backend.program(b.graph(b.Relu(b.input()))), ramp(1))


def test_a_partition_with_a_node_that_it_cannot_run_is_given_back(b, backend):
    result = backend.program(b.graph(b.Tanh(b.input())))
    assert result == "Tanh node 'tanh0': no kernel for Tanh"


def test_cancellation_stops_between_kernels(b, backend):
    program = backend.program(b.graph(b.Neg(b.Neg(b.Neg(b.input())))))
    with pytest.raises(Cancelled):
        run(program, ramp(1), context=Context(cancel_after=2))
    assert backend.launches == 2


def test_the_profiler_gets_a_record_for_each_kernel(b, backend):
    graph, context, records = b.graph(b.Mul(b.Identity(b.Neg(b.input())), 2.0)), Context(), []
    context.profiler = SimpleNamespace(record_step=lambda *record: records.append(record))
    run(backend.program(graph), ramp(1), context=context)
    found = [(step.name, step.nodes, inputs) for step, _, _, inputs, _ in records]
    assert found == [("Neg", graph.nodes[:1], [(1,)]), ("Mul", graph.nodes[2:], [(1,), ()])]


def test_threads_share_a_program_while_its_cache_evicts(b, backend):
    x = b.input()
    program = backend.program(b.graph(b.Reshape(b.Neg(x), b.Concat([1], b.Shape(x)))))
    sizes = [size % 97 + 1 for size in range(0, 4000, 7)]
    with ThreadPoolExecutor(4) as pool:
        for size, (y,) in zip(sizes, pool.map(lambda n: run(program, ramp(n)), sizes), strict=True):
            np.testing.assert_array_equal(y, -ramp(1, size), strict=True)
