"""A device that computes in float16 is not given numbers that it cannot hold."""

import numpy as np
import pytest

from ortcore import InferenceSession, SessionOptions
from ortcore.errors import InvalidArgument, NotImplemented
from tests.support.graphs import normal, parse, run_onnxruntime
from tests.support.half_device import HALF, Half, Summing
from tests.support.providers import CPU, manager_with, simulated

LOWEST = float(np.finfo(np.float32).min)
MASKED = parse(
    """(float[2, 3] x, float[2, 3] hidden) => (float[2, 3] y) {
    mask = Mul(hidden, lowest) r = Relu(x) scores = Add(r, mask)
    p = Softmax(scores) y = Mul(p, x) }""",
    lowest=LOWEST,
)
FEED = {"x": normal(2, 3), "hidden": np.float32([[0, 0, 1], [1, 1, 1]])}


def load(model, allow=False):
    options = SessionOptions()
    options.add_session_config_entry("session.allow_float16_overflow", str(int(allow)))
    return InferenceSession(model, options, [HALF], manager=manager_with(Half()))


def on_cpu(session):
    return [node.op_type for node in session.explain().nodes if node.provider == CPU]


def test_a_mask_stays_on_the_cpu_as_far_as_its_softmax():
    session = load(MASKED)

    np.testing.assert_allclose(session.run(None, FEED), run_onnxruntime(MASKED, FEED), atol=2e-3)
    assert on_cpu(session) == ["Mul", "Add", "Softmax"]
    (add,) = [node for node in session.explain().nodes if node.op_type == "Add"]
    assert "-3.40282e+38, from the constant 'lowest'" in add.declined[HALF]


def test_a_user_may_allow_the_overflow():
    session = load(MASKED, allow=True)
    assert on_cpu(session) == []
    assert np.isnan(session.run(None, FEED)[0]).any()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Mul(x, large)", ["Mul"]),
        ("y = LeakyRelu<alpha = 1e6>(x)", ["LeakyRelu"]),
        ("y = Mul(x, largest_half)", []),
        ("y = Add(x, infinity)", []),
        ("y = Clip(x, , large)", []),
        ("y = Clip(x, large)", ["Clip"]),
        ("a = Mul(x, large) b = Sigmoid(a) y = Relu(b)", ["Mul", "Sigmoid"]),
    ],
)
def test_which_constants_keep_a_node_off_the_device(body, expected):
    constants = {"large": 1e6, "largest_half": 65504.0, "infinity": -np.inf}
    model = parse(f"(float[2] x) => (float[2] y) {{ {body} }}", **constants)
    session, feed = load(model), {"x": np.float32([0.5, -0.25])}

    assert on_cpu(session) == expected
    np.testing.assert_allclose(session.run(None, feed), run_onnxruntime(model, feed), rtol=1e-3)


@pytest.mark.parametrize(
    "call", ["ReduceMean(x, last)", "LayerNormalization(x, w)", "Mean(x, x, x)"]
)
def test_a_lowering_that_would_overflow_by_itself_is_not_used(call):
    def start(*entries):
        options = SessionOptions()
        for entry in entries:
            options.add_session_config_entry(f"session.{entry}", "1")
        return InferenceSession(model, options, [HALF], manager=manager_with(Summing()))

    text = f"(float[1, 2, 4] x) => (float[1, 2, n] y) {{ y = {call} }}"
    model = parse(text, w=np.ones(4, np.float32), last=np.int64([2]))
    feed = {"x": np.float32([[[3e4, 2e4, 1e4, 2e4], [1, 2, 3, 4]]])}
    session, want = start(), run_onnxruntime(model, feed)

    np.testing.assert_allclose(session.run(None, feed), want, atol=1e-3, rtol=1e-3)
    assert "may overflow" in session.explain().nodes[0].declined[HALF]
    assert not np.allclose(start("allow_float16_overflow").run(None, feed), want, rtol=0.1)
    with pytest.raises(NotImplemented, match="may overflow"):
        start("disable_cpu_ep_fallback")


def test_a_large_number_is_followed_around_a_loop():
    model = parse(
        """(float[2] x, int64 n) => (float[2] y) {
        last = Loop(n, , x) <body = step (int64 i, bool go, float[2] v) => (bool go, float[2] w) {
            u = Relu(v) w = Add(u, large) }>
        y = Mul(last, x) }""",
        large=1e6,
    )
    (y,) = load(model).run(None, {"x": np.float32([1, 2]), "n": np.array(2)})
    np.testing.assert_array_equal(y, [2000001, 4000004])


def test_a_large_weight_that_may_be_overridden_counts_too():
    text = "(float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }"
    session = load(parse(text, w=np.float32([1, 1e6])))
    np.testing.assert_array_equal(session.run(None, {"x": np.float32([1, 2])})[0], [1, 2e6])


def test_a_large_number_from_another_accelerator_is_refused():
    model = parse("(float[2] x) => (float[2] y) { a = Mul(x, x) y = Relu(a) }")
    providers = [simulated("Mul"), HALF]
    session = InferenceSession(model, providers=providers, manager=manager_with(Half()))
    with pytest.raises(InvalidArgument, match=r"'a' holds 1e\+06"):
        session.run(None, {"x": np.float32([1, 1000])})


def test_a_large_input_is_refused_and_the_session_stays_usable():
    session = load(parse("(float[2] x) => (float[2] y) { y = Relu(x) }"))
    with pytest.raises(InvalidArgument, match=r"'x' holds -3.40282e\+38, but Half.*65504"):
        session.run(None, {"x": np.float32([np.nan, LOWEST])})
    (y,) = session.run(None, {"x": np.float32([np.inf, 65504])})
    np.testing.assert_array_equal(y, [np.inf, 65504])
