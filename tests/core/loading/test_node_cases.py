"""ONNX's own node tests, as a source of valid models with known results."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from ortcore._loading import expand_function, load_model
from ortcore_providers import Graph, to_onnx
from tests.support.models import model, node, tensor, unary

pytestmark = pytest.mark.slow

# CastLike is replaced below. Range is a Loop of scalars, which the evaluator stacks as a column.
BEYOND_THE_EVALUATOR = {"CastLike", "Range"}


class CastLike(OpRun):
    """The evaluator's own does not take the attributes of the newest version."""

    def _run(self, x, like, **_):
        return (x.astype(like.dtype),)


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def arrays(values):
    return [numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in values]


def test_function_bodies_compute_what_their_operators_do(cases):
    twins = {case.name.partition("_expanded")[0] for case in cases if "expanded" in case.name}
    checked = set()
    for case in cases:
        if case.name not in twins or "bernoulli" in case.name:
            continue
        graph = load_model(case.model).graph
        (original,) = graph.nodes
        nodes = expand_function(original)
        assert nodes, case.name
        body = Graph(tuple(nodes), graph.inputs, graph.outputs)
        assert set(body.captures) == set(), case.name
        assert all(body.producer(value) for value in original.writes), case.name
        names = [value.name for each in body.walk() for value in each.writes]
        assert len(set(names)) == len(names), case.name
        # Once for each set of operands and attributes, since the evaluator is slow.
        form = original.op_type, len(original.inputs), len(original.outputs), *original.attributes
        if form in checked or original.op_type in BEYOND_THE_EVALUATOR:
            continue
        checked.add(form)
        inputs, wanted = map(arrays, case.data_sets[0])
        feed = {value.name: data for value, data in zip(graph.inputs, inputs, strict=True)}
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(to_onnx(body), new_ops=[CastLike]).run(None, feed)
        for got, want in zip(results, wanted, strict=True):
            pairs = zip(got, want, strict=True) if isinstance(want, list) else [(got, want)]
            for a, b in pairs:
                a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
                np.testing.assert_allclose(a, b, case.rtol, 1e-6 + case.atol, err_msg=case.name)
    assert len(checked) > 60


def test_an_operator_with_no_body_does_not_expand():
    assert expand_function(load_model(unary("Neg")).graph.nodes[0]) is None


def test_a_node_whose_body_onnx_refuses_to_build_does_not_expand():
    inputs = [tensor("x", [], onnx.TensorProto.UINT8), tensor("n", None, onnx.TensorProto.INT64)]
    nodes = [node("Unpack", ["x", "n"], ["y"], axis=3, bits=3)]
    proto = model(nodes, inputs, [onnx.helper.make_empty_tensor_value_info("y")], 29)
    assert expand_function(load_model(proto).graph.nodes[0]) is None
