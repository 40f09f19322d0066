"""Operators that only the provider defines, and rewrites that only it knows."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest

from ortcore.errors import FallbackWarning
from ortcore_providers import (
    ElementType,
    KernelBackend,
    KernelTable,
    Node,
    TensorType,
    Value,
    rewrite,
)
from tests.support.in_onnxruntime import open_session, registered, run_profiled
from tests.testing.sample_providers import Toy, view

X = np.float32([[1.5, -2.5, 3.5], [4.5, 5.5, -6.5]])
KERNELS = KernelTable(dtypes=[np.float32, np.int32, np.int64])


@KERNELS.kernel("acme.Scale", rule=lambda node, x, *rest: ([x], None))
def scale(call, x, unused=None, offset=None):
    view(call.output)[...] = view(x) * call.attributes["by"] + (view(offset) if offset else 0)


@KERNELS.kernel("acme.Fold", rule=lambda node, x, sizes: ([x], None))
def always_rewritten(call, x, sizes):
    raise AssertionError


@KERNELS.kernel("Cast")
def cast(call, x):
    view(call.output)[...] = view(x)


def scale_type(inputs, attributes):
    if attributes["by"] == 0:
        raise ValueError("it cannot scale by zero")
    return [TensorType(ElementType(attributes.get("to", inputs[0].element_type)), inputs[0].shape)]


@rewrite("acme.Fold")
def fold(node, context):
    """Ends in a view whose shape is computed on the device."""
    x, sizes = node.inputs
    doubled, shape = Value("doubled", x.type), Value("shape", TensorType(ElementType.INT64, (2,)))
    computed = Value("computed", sizes.type)
    return [
        Node("Scale", (x,), (doubled,), {"by": 2}, "acme"),
        Node("Scale", (sizes,), (computed,), {"by": 1}, "acme"),
        Node("Cast", (computed,), (shape,), {"to": 7}),
        Node("Reshape", (doubled, shape), node.outputs, {"allowzero": 0}),
    ]


class Backend(KernelBackend):
    rewrites = (fold,)


@pytest.fixture
def acme():
    rules = {"acme.Scale": scale_type, "acme.Fold": lambda *_: [TensorType(ElementType.FLOAT)]}
    with registered(Toy.name, Toy(KERNELS, backend=Backend, type_rules=lambda: rules)) as name:
        yield name


def parse(graph):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "acme": 1]>\n{graph}')


def test_onnxruntime_learns_the_types_from_the_providers_rule(acme):
    model = parse("""
        m (float[n, 3] x) => (int32[n, 3] y, int64[2] shape) {
            scaled = acme.Scale<by = 2, to = 6>(x)
            y = Neg(scaled)
            shape = Shape(scaled)
        }""")
    (y, shape), ours, others = run_profiled(model, acme, {"x": X})
    assert (y.dtype, y.tolist(), shape.tolist()) == (np.int32, (-2 * X).tolist(), [2, 3])
    assert (ours, others) == (1, ["Neg"])


def test_an_omitted_input(acme):
    model = parse('m (float[2, 3] x) => (float[2, 3] y) { y = acme.Scale<by = 2>(x, "", x) }')
    assert open_session(model, acme).run(None, {"x": X})[0].tolist() == (3 * X).tolist()


def test_a_tensor_of_unknown_rank_is_not_taken_for_a_scalar(acme):
    model = parse("""
        m (float[] x) => (int64[?] shape) <float[] y> {
            y = acme.Scale<by = 2>(x)
            shape = Shape(y)
        }""")
    assert open_session(model, acme).run(None, {"x": X})[0].tolist() == [2, 3]


def test_a_rules_error_reaches_the_user(acme):
    model = parse("m (float[2] x) => (float[2] y) { s = acme.Scale<by = 0>(x) y = Neg(s) }")
    with pytest.warns(FallbackWarning, match="by zero"), pytest.raises(Exception, match="Scale"):
        open_session(model, acme)


def test_declining_an_operator_that_nothing_else_runs_warns_with_the_reason(acme):
    model = parse("m (double[2] x) => (double[2] y) { y = acme.Scale<by = 2>(x) }")
    with (
        pytest.warns(FallbackWarning, match="not float64"),
        pytest.raises(Exception, match="Scale"),
    ):
        open_session(model, acme)


def test_other_sessions_do_not_know_the_operators(acme):
    model = parse("m (float[2, 3] x) => (float[2, 3] y) { y = acme.Scale<by = 2>(x) }")
    open_session(model, acme)
    with pytest.raises(Exception, match="not a registered function/op"):
        onnxruntime.InferenceSession(model.SerializeToString())


def test_a_rewrite_may_end_in_a_view_whose_shape_is_known_late(acme):
    model = parse("m (float[n, 3] x, float[2] s) => (float[a, b] y) { y = acme.Fold(x, s) }")
    outputs = open_session(model, acme, alone=True).run(None, {"x": X, "s": np.float32([3, 2])})
    assert outputs[0].tolist() == (2 * X).reshape(3, 2).tolist()
