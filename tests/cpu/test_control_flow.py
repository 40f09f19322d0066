import signal
import threading

import numpy as np
import pytest
from onnx import TensorProto, helper

import ortcore
from ortcore_providers import Cancelled, InvalidArgument
from tests.support.cpu import assert_close, cpu_session, run_nodes, sample
from tests.support.models import model, node, ramp, tensor

ITERATION, GO = tensor("iteration", [], TensorProto.INT64), tensor("go", [], TensorProto.BOOL)


def body(nodes, inputs, outputs):
    return helper.make_graph(nodes, "body", inputs, outputs)


@pytest.mark.parametrize("flag", [True, False])
def test_branches_read_outer_values_and_may_return_them(flag):
    outputs = [tensor("p"), tensor("q")]
    then = body([node("Identity", ["a"], ["p"]), node("Neg", ["a"], ["q"])], [], outputs)
    other = body([node("Mul", ["a", "a"], ["p"]), node("Identity", ["a"], ["q"])], [], outputs)
    nodes = [
        node("Add", ["x", "x"], ["a"]),
        node("If", ["flag"], ["y", "z"], then_branch=then, else_branch=other),
    ]
    x = ramp(50)
    got = run_nodes(nodes, {"x": x, "flag": flag}, ["y", "z"])
    np.testing.assert_array_equal(got, [2 * x, -2 * x] if flag else [4 * x * x, 2 * x])


@pytest.mark.parametrize("iterations", [0, 1, 8, 21])
def test_a_loop_swaps_its_state_and_stacks_its_items(iterations):
    step = body(
        [node("Add", ["a", "b"], ["sum"]), node("Mul", ["a", "scale"], ["item"])],
        [ITERATION, GO, tensor("a", [70]), tensor("b", [70])],
        [GO, tensor("b"), tensor("sum"), tensor("item", [70])],
    )
    nodes = [
        node("Abs", ["x"], ["scale"]),
        node("Loop", ["n", "", "x", "x"], ["a_last", "b_last", "items"], body=step),
    ]
    x = ramp(70)
    a, b, items = x, x, []
    for _ in range(iterations):
        a, b, items = b, a + b, [*items, a * x]
    inputs = [tensor("x", [70]), tensor("n", [], TensorProto.INT64)]
    session = cpu_session(model(nodes, inputs, map(tensor, ["a_last", "b_last", "items"])))
    got = session.run(None, {"x": x, "n": np.array(iterations)})
    for result, want in zip(got, [a, b, np.float32(items).reshape(iterations, 70)], strict=True):
        assert_close(result, want, ulps=0)


@pytest.mark.parametrize("provider", ["CPUExecutionProvider", "ReferenceExecutionProvider"])
@pytest.mark.parametrize(
    ("declared", "iterations", "want"),
    [([70], 0, (0, 70)), (["n", 70], 0, (0, 0, 70)), (None, 0, (0,)), ([3, 3], 2, (2, 70))],
)
def test_a_declared_item_shape_counts_only_if_no_iteration_runs(
    provider, declared, iterations, want, tmp_path
):
    step = body([node("Neg", ["x"], ["item"])], [ITERATION, GO], [GO, tensor("item", declared)])
    nodes = [node("Loop", ["n", ""], ["items"], body=step), node("Shape", ["items"], ["shape"])]
    inputs = [tensor("x"), tensor("n", [], TensorProto.INT64)]
    outputs = [tensor("items"), tensor("shape", None, TensorProto.INT64)]
    options = ortcore.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    for session in (
        ortcore.InferenceSession(model(nodes, inputs, outputs), options, providers=[provider]),
        ortcore.InferenceSession(tmp_path / "saved.onnx", providers=[provider]),
    ):
        items, shape = session.run(None, {"x": ramp(70), "n": np.array(iterations)})
        assert items.shape == tuple(shape) == want


def test_items_of_different_shapes_are_refused():
    step = body(
        [node("Concat", ["a", "a"], ["twice"], axis=0)],
        [ITERATION, GO, tensor("a")],
        [GO, tensor("twice"), tensor("a")],
    )
    nodes = [node("Loop", ["n", "", "x"], ["y", "items"], body=step, name="doubling")]
    with pytest.raises(
        InvalidArgument, match=r"'doubling'.*shape \[6\] in iteration 1, but had \[3\]"
    ):
        run_nodes(nodes, {"x": ramp(3), "n": 2}, ["items"])


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("backwards", [0, 1])
def test_scan_along_any_axis_in_either_direction(axis, backwards):
    step = body(
        [node("Add", ["total", "item"], ["sum"])],
        [tensor("total"), tensor("item")],
        [tensor("sum"), tensor("sum")],
    )
    ways = {f"scan_{side}_axes": [axis] for side in ("input", "output")}
    ways |= {f"scan_{side}_directions": [backwards] for side in ("input", "output")}
    nodes = [node("Scan", ["zero", "x"], ["y", "sums"], body=step, num_scan_inputs=1, **ways)]
    x = sample((3, 4, 5))
    y, sums = run_nodes(nodes, {"zero": np.float32(0), "x": x}, ["y", "sums"])
    assert_close(y, x.sum(axis))
    assert_close(
        sums, np.flip(np.flip(x, axis).cumsum(axis), axis) if backwards else x.cumsum(axis)
    )


@pytest.fixture
def counter():
    """Adds one to x, n times."""
    step = body([node("Add", ["a", "one"], ["b"])], [ITERATION, GO, tensor("a")], [GO, tensor("b")])
    inputs = [tensor("n", [], TensorProto.INT64), tensor("x")]
    nodes = [node("Loop", ["n", "", "x"], ["y"], body=step)]
    session = cpu_session(model(nodes, inputs, [tensor("y")], one=np.float32(1)))
    return lambda n, options=None: session.run(None, {"n": np.array(n), "x": ramp(99)}, options)[0]


def test_terminate_stops_an_endless_loop(counter):
    options = ortcore.RunOptions()
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(Cancelled):
        counter(2**62, options)
    assert_close(counter(3), ramp(99) + 3)


def test_a_signal_stops_an_endless_loop(counter):
    threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            counter(2**62)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_close(counter(3), ramp(99) + 3)
