import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from ortcore_openvino import import_openvino

import ortcore
from ortcore.testing import assert_no_copies, assert_runs_on
from ortcore_providers import InvalidArgument

NAME = "OpenVINOExecutionProvider"
RELU = "(float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }"
X = np.arange(-6, 6, dtype=np.float32).reshape(3, 4)


def session(text, weights=(), **options):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in weights)
    return ortcore.InferenceSession(model.SerializeToString(), providers=[(NAME, options)])


def reasons(made):
    return " ".join(node.declined.get(NAME, "") for node in made.explain().nodes)


@pytest.fixture
def compilations(monkeypatch):
    """The settings of each compilation."""
    core, seen = import_openvino().Core, []
    original = core.compile_model
    monkeypatch.setattr(core, "compile_model", lambda *a: seen.append(a[-1]) or original(*a))
    return seen


@pytest.mark.parametrize(
    ("statement", "heard"),
    [
        ("import openvino", True),
        (f"import ortcore; assert {NAME!r} in ortcore.get_available_providers()", False),
    ],
)
def test_only_a_plain_import_reaches_a_mock_of_the_telemetry(tmp_path, statement, heard):
    mock = tmp_path / "openvino_telemetry"
    mock.mkdir()
    (mock / "backend.py").write_text("backend_ga4 = None")
    (mock / "__init__.py").write_text(
        "class Telemetry:\n"
        "    def __init__(self, **settings): pass\n"
        "    def send_event(self, *event): print('event', event)\n"
    )
    script = f"""
import os, sys
sys.path.insert(0, {str(tmp_path)!r})
before = dict(os.environ)
{statement}
import openvino, openvino_telemetry
assert openvino_telemetry.__file__.startswith(sys.path[0]) and openvino.convert_model
assert not [name for name in os.environ.keys() - before.keys() if "TELEMETRY" in name]
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert ("event" in output) == heard


def test_discovery_does_not_import_openvino():
    script = "import sys, ortcore; ortcore.SessionManager(); sys.exit('openvino' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_options_belong_to_their_session(compilations, tmp_path):
    session(RELU, precision="FP16", num_of_threads="1", cache_dir=str(tmp_path))
    session(RELU)
    assert compilations == [
        {
            "INFERENCE_PRECISION_HINT": "f16",
            "INFERENCE_NUM_THREADS": 1,
            "CACHE_DIR": f"{tmp_path}/openvino",
        },
        {"INFERENCE_PRECISION_HINT": "f32"},
    ]
    assert len(list(tmp_path.glob("openvino/*.blob"))) == 1
    assert (tmp_path / "openvino").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "option", [{"device_type": "TPU"}, {"precision": "int3"}, {"num_of_threads": -1}]
)
def test_a_bad_option_is_named(option):
    with pytest.raises(InvalidArgument, match=next(iter(option))):
        session(RELU, **option)


def test_one_compilation_serves_every_shape_and_thread(compilations):
    relu = session(RELU)
    feeds = [np.resize(X + rows, (rows % 5, 4)) for rows in range(40)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: relu.run(None, {"x": x})[0], feeds))
    for x, y in zip(feeds, results, strict=True):
        np.testing.assert_array_equal(y, np.maximum(x, 0), strict=True)
    assert len(compilations) == 1


@pytest.mark.parametrize("rows", ["3", "n"])
def test_openvino_is_given_the_callers_own_memory(monkeypatch, rows):
    relu, y = session(RELU.replace("n,", f"{rows},")), np.zeros_like(X)
    binding = relu.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    request, seen = import_openvino().InferRequest, []
    infer = request.infer

    def spy(self, **settings):
        infer(self, **settings)
        seen.extend(t.data.ctypes.data for t in self.input_tensors + self.output_tensors)

    monkeypatch.setattr(request, "infer", spy)
    with assert_no_copies():
        relu.run_with_iobinding(binding)
    assert seen == [X.ctypes.data, y.ctypes.data]
    np.testing.assert_array_equal(y, np.maximum(X, 0))


def test_output_shapes_may_change_while_input_shapes_do_not():
    text = """(float[n] x, double[m] other) => (float[?] y) {
        start = Constant<value_ints = [0]>() end = Shape(other) y = Slice(x, start, end) }"""
    sliced, x = session(text), X.ravel()
    assert [node.provider for node in sliced.explain().nodes][-1] == NAME
    for count in (5, 9, 2, 2):
        (y,) = sliced.run(None, {"x": x, "other": np.zeros(count)})
        np.testing.assert_array_equal(y, x[:count], strict=True)


@pytest.mark.parametrize("method", ["query_model", "compile_model"])
def test_what_openvino_refuses_goes_to_the_next_provider(monkeypatch, method):
    core = import_openvino().Core
    original = getattr(core, method)

    def refuse_relu(self, model, *settings):
        if any(op.get_type_name() == "Relu" for op in model.get_ops()):
            raise RuntimeError("Exception from core.cpp:1:\nout of silicon")
        return original(self, model, *settings)

    monkeypatch.setattr(core, method, refuse_relu)
    made = session("(float[n, 4] x) => (float[n, 4] y) { t = Neg(x) y = Relu(t) }")
    assert ": out of silicon" in reasons(made)
    assert (made.explain().nodes[0].provider == NAME) == (method == "query_model")
    np.testing.assert_array_equal(made.run(None, {"x": X})[0], np.maximum(-X, 0))


def test_the_weights_that_openvino_holds_are_reported():
    weights = [("w", np.ones((4, 1000), np.float32))]
    made = session("(float[n, 4] x) => (float[n, 1000] y) { y = MatMul(x, w) }", weights)
    assert [weight.nbytes for weight in made.explain().weights] == [16000]


@pytest.mark.parametrize(("kind", "x"), [("int64", 2**40 + 1), ("double", 1 + 2**-40)])
def test_wide_arithmetic_is_declined(kind, x):
    made = session(f"({kind}[1] x) => ({kind}[1] y) {{ y = Add(x, x) }}")
    assert "'x' is" in reasons(made)
    assert made.run(None, {"x": np.array([x])})[0] == 2 * x


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("c = Constant<value = float[1, 1, 1] {2}>() y = Div(x, c)", "drop the axes"),
        ("c = Constant<value_float = 0.0456>() y = Mul(x, c)", "into a GELU"),
        (
            "a = Constant<value_ints = [1]>() m = ReduceMean<keepdims = 0>(x, a) y = Sub(x, m)",
            "as if keepdims were 1",
        ),
    ],
)
def test_what_openvino_would_fuse_wrongly_is_declined(body, reason):
    assert reason in reasons(session(f"(float[4, 4] x) => (y) {{ {body} }}"))


def test_a_wide_integer_is_cast_exactly():
    made = session("""(int64[n] x) => (float[1, n] y) {
        axes = Constant<value_ints = [0]>() t = Unsqueeze(x, axes) y = Cast<to = 1>(t) }""")
    assert_runs_on(made, NAME)
    x = np.array([1, -(2**40) - 1, 2**62])
    np.testing.assert_array_equal(made.run(None, {"x": x})[0], [x.astype(np.float32)])


@pytest.mark.parametrize("index", [3, -4, 2**32])
def test_an_index_out_of_range_is_an_error(index):
    made = session("(int64[1] i) => (float[1, 4] y) { y = Gather(w, i) }", [("w", X)])
    assert_runs_on(made, NAME)
    with pytest.raises(InvalidArgument, match="takes -3 to 2"):
        made.run(None, {"i": np.array([index])})
    np.testing.assert_array_equal(made.run(None, {"i": np.array([-3])})[0], X[:1])


def test_an_index_made_from_a_shape_is_checked_too():
    made = session("(float[n] x) => (float[1, 4] y) { i = Shape(x) y = Gather(w, i) }", [("w", X)])
    assert_runs_on(made, NAME)
    np.testing.assert_array_equal(made.run(None, {"x": X[0, :2]})[0], X[2:])
    with pytest.raises(InvalidArgument, match="takes -3 to 2"):
        made.run(None, {"x": X[0]})


def test_a_square_weight_may_be_read_both_ways():
    w = np.arange(16, dtype=np.float32).reshape(4, 4)
    text = """(float[n, 4] x) => (float[n, 4] a, float[n, 4] b) {
        a = MatMul(x, w) b = Gemm<transB = 1>(x, w) }"""
    made = session(text, [("w", w)])
    assert_runs_on(made, NAME)
    np.testing.assert_array_equal(made.run(None, {"x": X}), [X @ w, X @ w.T])


@pytest.mark.parametrize("copy", ["Concat<axis = 0>(x)", "Cast<to = 1>(x)", "Mul(x, one)"])
@pytest.mark.parametrize("rows", ["3", "n"])
def test_an_output_may_merely_repeat_an_input(copy, rows):
    kind = f"float[{rows}, 4]"
    text = f"({kind} x) => ({kind} y, {kind} z) {{ y = {copy} z = Neg(x) }}"
    made = session(text, [("one", np.float32(1))])
    for x in (X, X + 1):
        np.testing.assert_array_equal(made.run(None, {"x": x}), [x, -x])


@pytest.mark.parametrize(
    ("result", "good", "bad", "message"),
    [
        ("y = Mul(n, big)", 3 * 2**23, 256, "wrap around"),
        ("y = Mul(n, n)", 9, 50000, "wrap around"),
        ("t = Mul(n, big) y = Add(t, t)", 6 * 2**23, 200, "wrap around"),
        ("y = Div(big, n)", 2**23 // 3, 0, "by zero"),
    ],
)
def test_arithmetic_on_sizes_is_right_or_an_error(result, good, bad, message):
    text = f"(float[k] x) => (int64[1] y) {{ n = Shape(x) {result} }}"
    made = session(text, [("big", np.array([2**23]))])
    assert_runs_on(made, NAME)
    with pytest.raises(InvalidArgument, match=message):
        made.run(None, {"x": np.zeros(bad, np.float32)})
    assert made.run(None, {"x": np.zeros(3, np.float32)})[0] == good


@pytest.mark.parametrize(
    ("body", "want"),
    [
        ("t, y = Split<axis = 2, num_outputs = 2>(x)", [[[2], [-np.inf]]]),
        ("y = GlobalMaxPool(x)", [[[np.nan], [-np.inf]]]),
        ("t = Cast<to = 9>(x) y = Cast<to = 1>(t)", [[[1, 0, 1], [1, 1, 1]]]),
    ],
)
def test_what_openvino_misreads_is_computed_elsewhere(body, want):
    made = session(f"(float[1, 2, n] x) => (float[1, 2, ?] y) {{ {body} }}")
    x = np.array([[[np.nan, 0, 2], [-np.inf] * 3]], np.float32)
    np.testing.assert_array_equal(made.run(None, {"x": x})[0], want)


@pytest.mark.parametrize(
    "call",
    [
        "Relu(x)",
        "Clip(x, low, high)",
        "HardSigmoid(x)",
        "MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)",
        "Softmax(x)",
        "Softmax<axis = 1>(x)",
        "LogSoftmax(x)",
    ],
)
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_nan_comes_out_wherever_the_cpu_provider_has_it(call, special):
    text = f"(float[n, 16, 8, 40] x) => (float[n, ?, ?, ?] y) {{ y = {call} }}"
    made = session(text, [("low", np.array(0, np.float32)), ("high", np.array(6, np.float32))])
    assert_runs_on(made, NAME)
    x = np.random.default_rng(0).standard_normal((2, 16, 8, 40), np.float32)
    x[0, 3, 3, 3] = x[0, 5, 5, 39] = special
    (got,) = made.run(None, {"x": x})
    made.set_providers(["CPUExecutionProvider"])
    np.testing.assert_allclose(got, made.run(None, {"x": x})[0], rtol=1e-5, atol=1e-6)


def test_openvino_runs_relu_alone_if_nan_need_not_be_kept():
    x = np.array([[np.nan, -1, 0, 1]], np.float32)
    assert session(RELU, keep_nan=False).run(None, {"x": x})[0].tolist() == [[0, 0, 0, 1]]


@pytest.mark.parametrize("route", ["cache", "compiled model"])
def test_a_saved_program_runs_without_compiling_and_keeps_its_checks(tmp_path, compilations, route):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        g (int64[n] i) => (float[n, 4] y) { rows = Gather(table, i)  y = Relu(rows) }
    """)
    model.graph.initializer.append(onnx.numpy_helper.from_array(X, "table"))
    options = ortcore.SessionOptions()
    options.add_provider(NAME)
    options.add_session_config_entry("session.cache_dir", str(tmp_path))
    options.add_session_config_entry("session.trust_compiled_models", "1")
    if route == "cache":
        ortcore.InferenceSession(model, options)
    else:
        model = ortcore.ModelCompiler(options, model).compile_to_bytes()
    made = ortcore.InferenceSession(model, options)
    assert len(compilations) == 1
    assert_runs_on(made, NAME)
    np.testing.assert_array_equal(made.run(None, {"i": [2, 1]})[0], np.maximum(X[[2, 1]], 0))
    with pytest.raises(InvalidArgument, match="takes -3 to 2"):
        made.run(None, {"i": [3]})


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("keys", [1, 7, 16, 37, 128])
def test_attention_keeps_nan_without_a_repair(keys, fixed):
    size = keys if fixed else "s"
    made = session(f"""
        (float[1, 4, {size}, 32] q, float[1, 4, 32, {size}] k, float[1, 4, {size}, 32] v,
         float[1, 4, {size}, {size}] mask) => (float[1, 4, {size}, 32] y) {{
            products = MatMul(q, k)  scores = Add(products, mask)
            weights = Softmax(scores)  y = MatMul(weights, v)
        }}
    """)
    q, v = np.random.default_rng(0).standard_normal((2, 1, 4, keys, 32), np.float32)
    mask, diagonal = np.zeros((1, 4, keys, keys), np.float32), np.arange(keys)
    mask[0, 1, diagonal, diagonal], mask[0, 2, diagonal, diagonal], mask[0, 3] = (
        np.nan,
        np.inf,
        -np.inf,
    )
    (y,) = made.run(None, {"q": q, "k": q.swapaxes(2, 3).copy(), "v": v, "mask": mask})
    assert_runs_on(made, NAME)
    assert np.isfinite(y[0, 0]).all()
    assert np.isnan(y[0, 1:]).all()
