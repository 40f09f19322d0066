"""float16 values stay in float32 between operators, on both providers that compute on the host."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ortcore
from ortcore import GraphOptimizationLevel
from ortcore._loading import load_model
from ortcore_providers import widen_halves
from tests.support.text_models import parse

X = np.float16([[300, 20, -100, 5]])
REFERENCE = "ReferenceExecutionProvider"


@pytest.fixture(params=["ORT_DISABLE_ALL", "ORT_ENABLE_ALL"])
def options(request):
    options = ortcore.SessionOptions()
    options.graph_optimization_level = getattr(GraphOptimizationLevel, request.param)
    return options


@pytest.fixture(params=["CPUExecutionProvider", REFERENCE])
def run(request, options):
    def run(text, **feed):
        return ortcore.InferenceSession(parse(text), options, [request.param]).run(None, feed)

    return run


def root_of_square(between):
    """|x|, by way of `a`, which overflows float16, and `b`, which `between` makes from it."""
    return f"""g (float16[1, 4] x) => (float16[] y)
        <int64[1] zero = {{0}}, int64[1] nine = {{9}}, int64 first = {{0}}, int64 two = {{2}}> {{
        a = Mul(x, x)  yes = Equal(x, x)  {between}  y = Sqrt(b) }}"""


def test_an_l2_normalisation_does_not_overflow(run):
    text = """g (float16[1, 4] x) => (float16[1, 4] y) {
        a = Mul(x, x)  b = ReduceSum(a)  c = Sqrt(b)  y = Div(x, c) }"""
    (y,) = run(text, x=X)
    assert y.dtype == np.float16
    assert_allclose(y, X / np.linalg.norm(X.astype(float)), 1e-3)


@pytest.mark.parametrize(
    "between",
    [
        "b = Identity(a)",
        "b = Cast<to=10>(a)",
        "b = CastLike(a, x)",
        "c = Cast<to=1>(a)  b = Cast<to=10>(c)",
        "c = Transpose(a)  s = Shape(a)  b = Reshape(c, s)",
        "c = Concat<axis=0>(a, x)  b, d = Split<num_outputs=2>(c)",
        "c = Slice(a, zero, nine)  b = Gather(c, zero)",
        "b = Where(yes, a, x)",
        "b = Dropout(a)",
        "c = SequenceConstruct(x)  d = SequenceInsert(c, a, first)  b = SequenceAt(d, first)",
        "c = Optional(a)  b = OptionalGetElement(c)",
    ],
)
def test_a_large_value_survives_being_moved(run, between):
    assert_array_equal(run(root_of_square(between), x=X)[0], abs(X), strict=True)


@pytest.mark.parametrize(
    "between",
    [
        """c = Gather<axis=1>(yes, zero)
        b = If(c) <then_branch = t () => (float16[] p) { p = Identity(a) },
                   else_branch = e () => (float16[] q) { q = Identity(x) }>""",
        """b = Loop(two, "", x) <body = l (int64 i, bool c, float16[] s) => (bool d, float16[] t) {
            d = Identity(c)  t = Max(s, a) }>""",
        """k, m = Loop(two, "", a) <body = l (int64 i, bool c, float16[] s)
            => (bool d, float16[] t, float16[] u) { d = Identity(c) t = Identity(s) u = Abs(s) }>
        b = Gather(m, first)""",
        """b = Scan(a) <num_scan_inputs = 1,
            body = s (float16[4] r) => (float16[4] o) { o = Identity(r) }>""",
        """c = SplitToSequence(a)
        d = SequenceMap(c) <body = m (float16[] r) => (float16[] o) { o = Abs(r) }>
        b = ConcatFromSequence<axis=0>(d)""",
    ],
    ids=["If", "Loop state", "Loop items", "Scan", "SequenceMap"],
)
def test_a_large_value_survives_control_flow(options, between):
    session = ortcore.InferenceSession(parse(root_of_square(between)), options)
    assert_array_equal(session.run(None, {"x": X})[0], abs(X), strict=True)


def test_a_large_value_survives_a_function(run):
    function = '<domain: "local", opset_import: ["": 21]> Same (p) => (q) { q = Abs(p) }'
    assert_array_equal(run(root_of_square("b = local.Same(a)") + function, x=X)[0], abs(X))


def test_an_output_is_rounded_but_its_other_readers_are_not(run):
    text = """g (float16[1, 4] x) => (float16[] a, float16[] y, seq(float16[]) s, bool[] i) {
        a = Mul(x, x)  y = Sqrt(a)  s = SequenceConstruct(a)  i = IsInf(a) }"""
    a, y, (item,), is_infinite = run(text, x=X)
    assert_array_equal(a, np.float16([[np.inf, 400, 10000, 25]]), strict=True)
    assert_array_equal(item, a, strict=True)
    assert_array_equal(is_infinite, np.isinf(a))
    assert_array_equal(y, abs(X))


@pytest.mark.parametrize("name", ["float", "double"])
def test_a_cast_rounds_and_overflows_only_where_no_arithmetic_follows(run, name):
    text = f"""g ({name}[n] x) => (float[n] back, float[n] computed) {{
        h = Cast<to=10>(x)  back = Cast<to=1>(h)  a = Abs(h)  computed = Cast<to=1>(a) }}"""
    x = np.tile(np.array([1.0001, 70000, 1e-12], {"float": "f4", "double": "f8"}[name]), 201)
    back, computed = run(text, x=x)
    assert_array_equal(back, [1, np.inf, 0] * 201)
    assert_array_equal(computed, np.float32([1, 70000, 1e-12] * 201))


@pytest.mark.parametrize("size", [1, 20000], ids=["computed at load", "computed when read"])
@pytest.mark.parametrize("value", [300, 2**-13])
def test_folding_neither_overflows_nor_vanishes(options, size, value):
    w = np.full(size, value, np.float16)
    proto = parse("g () => (float16[] y) { a = Mul(w, w)  b = Abs(a)  y = Sqrt(b) }", w=w)
    assert_array_equal(ortcore.InferenceSession(proto, options).run(None, {})[0], w, strict=True)


def test_folding_rounds_once(options):
    text = "g () => (float16[] y) { a = Add(big, one)  y = Sub(a, big) }"
    proto = parse(text, big=np.float16([4096]), one=np.float16([1]))
    assert ortcore.InferenceSession(proto, options).run(None, {})[0] == 1


def test_a_table_and_a_cache_are_not_widened_to_be_moved():
    text = """g (float16[n, 4] past, int64[1] i) => (float16[] present) {
        row = Gather(table, i)  new = Mul(row, row)  present = Concat<axis=0>(past, new) }"""
    graph = load_model(parse(text, table=np.ones((9, 4), np.float16))).graph
    widened = widen_halves(graph, lambda node: node.op_type == "Mul", pytest.fail)
    assert [(node.op_type, str(node.writes[0].element_type)) for node in widened.nodes] == [
        ("Gather", "float16"),
        ("ConvertFloats", "float32"),
        ("Mul", "float32"),
        ("ConvertFloats", "float16"),
        ("Concat", "float16"),
    ]


@pytest.mark.parametrize(
    ("name", "dtype", "tenth"),
    [("double", "f8", "0.1"), ("float", "f4", "0.1"), ("float16", "f2", "0.099975586")],
)
def test_floats_are_written_as_onnxruntime_writes_them(run, name, dtype, tenth):
    x = np.array([1, -0.0, 0.1, 2.0**-20, np.nan, np.inf, -np.inf], dtype)
    (y,) = run(f"g ({name}[n] x) => (string[n] y) {{ y = Cast<to=8>(x) }}", x=x)
    assert y.tolist() == ["1", "-0", tenth, "9.5367432e-07", "NaN", "INF", "-INF"]
