"""Models in stock onnxruntime, on our providers. Its own CPU gives the expected values."""

import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.support.in_onnxruntime import on_its_own_cpu, open_session, parse, run_profiled

LAYER = parse("""
    layer (float[n, 2] x) => (float[n, 2] y, float[n, 2] total)
    <float[2, 2] w = {1, 2, 3, 4}, float[2] b = {-5, 1}> {
        product = MatMul(x, w)
        total = Add(product, b)
        y = Relu(total)
    }""")


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_close(got, want):
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, strict=True)


def placement(model, provider, feed, settings=None, options=None):
    """Check the results, and return how many kernels were ours and which were onnxruntime's."""
    outputs, ours, others = run_profiled(model, provider, feed, settings, options)
    assert_close(outputs, on_its_own_cpu(model, feed))
    return ours, others


def test_shapes_may_change_from_run_to_run(provider):
    session = open_session(LAYER, provider, alone=True)
    for rows in (3, 1, 0, 70, 3):
        feed = {"x": noise(rows, 2)}
        assert_close(session.run(None, feed), on_its_own_cpu(LAYER, feed))


def test_an_old_opset_keeps_its_meaning(provider):
    model = parse("old (float[2, 3, 4] x) => (float[2, 3, 4] y) { y = Softmax<axis = 1>(x) }", 11)
    assert placement(model, provider, {"x": noise(2, 3, 4)}) == (1, [])


def test_a_path_through_an_operator_that_only_onnxruntime_has_splits_the_group(provider):
    model = parse("""
        diamond (float[2, 2] x) => (float[2, 2] y) {
            a = Relu(x)
            b = com.microsoft.SampleOp(a)
            y = Add(a, b)
        }""")
    first = {"x": np.float32([[1, 2], [3, 5]])}
    assert placement(model, provider, first) == (2, ["SampleOp"])

    # From the second run on, onnxruntime packs the values between nodes into one allocation.
    session = open_session(model, provider)
    for scale in (1, 2, 3):
        feed = {"x": first["x"] * scale}
        assert_close(session.run(None, feed), on_its_own_cpu(model, feed))


def test_options_reach_the_provider_and_the_log_says_why_it_declined(simulated, capfd):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings = {"operators": "MatMul,Relu"}
    assert placement(LAYER, simulated, {"x": noise(3, 2)}, settings, options) == (2, ["Add"])
    assert f"{simulated} declined Add node 'total': " in capfd.readouterr().err


@pytest.mark.parametrize("condition", [True, False])
def test_the_bodies_of_control_flow_run_on_the_provider(provider, condition):
    model = parse("""
        flow (bool c, int64 n, float[2] x) => (float[2] y, float[n, 2] all) <float[2] w = {2, 3}> {
            start = Relu(x)
            picked = If(c) <
                then_branch = a () => (float[2] sum) { sum = Add(start, w) },
                else_branch = b () => (float[2] product) { product = Mul(start, w) }>
            y, all = Loop(n, , picked) <body = step (int64 i, bool go, float[2] state)
                    => (bool go, float[2] next, float[2] item) {
                next = Add(state, x)
                item = Mul(next, w)
            }>
        }""")
    feed = {"c": np.array(condition), "n": np.array(3), "x": np.float32([1, -2])}
    assert placement(model, provider, feed) == (1 + 1 + 3, ["If", "Loop"])


def test_an_initializer_may_be_overridden(provider):
    model = parse(
        "m (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> {y = Add(x, w)}"
    )
    session = open_session(model, provider, alone=True)
    x = np.float32([10, 20])
    assert session.run(None, {"x": x})[0].tolist() == [11, 22]
    assert session.run(None, {"x": x, "w": x})[0].tolist() == [20, 40]


def test_an_input_that_is_declared_as_a_scalar_may_have_any_rank(cpu):
    model = parse("m (float x) => (int64[?] y) { y = Shape(x) }")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = open_session(model, cpu, options=options, alone=True)
    assert session.run(None, {"x": noise(2, 3)})[0].tolist() == [2, 3]


def test_a_sequence_may_stay_inside_a_group_but_not_leave_it(cpu):
    inside = parse("""
        m (float[2] x) => (float[4] y) {
            items = SequenceConstruct(x, x)
            y = ConcatFromSequence<axis = 0>(items)
        }""")
    assert placement(inside, cpu, {"x": noise(2)}) == (1, [])
    leaving = parse("m (float[2] x) => (seq(float[2]) y) { r = Relu(x) y = SequenceConstruct(r) }")
    outputs, ours, others = run_profiled(leaving, cpu, {"x": np.float32([-1, 2])})
    assert (outputs[0][0].tolist(), ours, others) == ([0, 2], 1, ["SequenceConstruct"])


def test_strings_pass_in_and_out(cpu):
    model = parse('m (string[n] x) => (string[n] y) <string s = {"!"}> { y = StringConcat(x, s) }')
    feed = {"x": np.array(["día", ""], object)}
    assert open_session(model, cpu, alone=True).run(None, feed)[0].tolist() == ["día!", "!"]


def test_a_shape_that_depends_on_the_data(cpu):
    model = parse("m (float[4] x) => (int64[1, ?] y) { y = NonZero(x) }")
    assert placement(model, cpu, {"x": np.float32([0, 1, 0, 2])}) == (1, [])


def test_an_output_whose_shape_is_computed_on_the_device(simulated):
    model = parse("""
        m (float[n] x, float[2] sizes) => (float[a, b] y) {
            r = Relu(x)
            shape = Cast<to = 7>(sizes)
            y = Reshape(r, shape)
        }""")
    assert placement(model, simulated, {"x": noise(6), "sizes": np.float32([3, 2])}) == (1, [])


def test_the_body_of_a_sequence_map_stays_with_onnxruntime(cpu):
    model = parse("""
        m (seq(float[n]) x) => (seq(float[n]) y) {
            y = SequenceMap(x) <body = b (float[n] item) => (float[n] r) { r = Relu(item) }>
        }""")
    assert open_session(model, cpu).run(None, {"x": [np.float32([-1, 2])]})[0][0].tolist() == [0, 2]


def test_threads_share_a_session(provider):
    session = open_session(LAYER, provider, alone=True)
    feeds = [{"x": noise(1 + seed % 5, 2, seed=seed)} for seed in range(40)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: session.run(None, feed), feeds))
    oracle = open_session(LAYER, None)
    for feed, outputs in zip(feeds, results, strict=True):
        assert_close(outputs, oracle.run(None, feed))


def test_run_async(provider):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    session, done = open_session(LAYER, provider, options=options, alone=True), queue.SimpleQueue()
    feed = {"x": noise(3, 2)}
    session.run_async(None, feed, lambda outputs, _, error: done.put((outputs, error)), None)
    outputs, error = done.get(timeout=60)
    assert not error
    assert_close(outputs, on_its_own_cpu(LAYER, feed))


@pytest.mark.bridge
def test_weights_over_two_gigabytes(cpu, tmp_path):
    rows, columns = 2**19 + 8, 1024
    with (tmp_path / "weights").open("wb") as file:  # A sparse file, with a last row of sevens.
        file.seek(4 * (rows - 1) * columns)
        file.write(np.full(columns, 7, np.float32).tobytes())
    model = parse("m (int64[2] i) => (float[2, 1024] y) { y = Gather(table, i) }")
    table = model.graph.initializer.add(name="table", dims=[rows, columns], data_type=1)
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="weights")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())

    session = open_session(tmp_path / "model.onnx", cpu, alone=True)

    assert session.run(None, {"i": np.array([0, rows - 1])})[0].tolist() == [[0] * 1024, [7] * 1024]
