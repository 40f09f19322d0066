"""Every operator's rule, against the real types and shapes of ONNX's node tests."""

import random
import subprocess
import sys
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from ortcore._loading import load_model
from ortcore._loading.control_flow import RULES as CONTROL_FLOW
from ortcore_cpu import _table
from ortcore_providers import ElementType, shape_rule
from ortcore_providers._operators.index import OPERATORS
from tests.support.contrib import assert_hint_holds
from tests.support.models import unary

REPLACED_AT_LOAD = {"Constant", "Scatter", "Upsample"}
# The values of these operators' inputs, which no rule reads, decide some of their sizes.
DEPEND_ON_DATA = {
    *("Compress", "ImageDecoder", "NonMaxSuppression", "NonZero", "StringNormalizer"),
    *("StringSplit", "Unique", "OptionalGetElement", "SequenceAt", "ConcatFromSequence"),
}
# Runtimes disagree on some of these operators' sizes, and then the loader gives none.
DISPUTED = {"AveragePool", "ConvTranspose", "LpPool", "MaxPool", "Range", "Resize", "Slice"}


def arrays(values):
    return [numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in values]


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def with_inputs(case, choose):
    """Return the case's model, with each input "constant", "unranked", "blurred" or unchanged."""
    chance = random.Random(case.name).random
    proto = onnx.ModelProto.FromString(case.model.SerializeToString())
    for info, data in zip(list(proto.graph.input), arrays(case.data_sets[0][0]), strict=False):
        match choose() if info.type.HasField("tensor_type") else None:
            case "constant":
                proto.graph.initializer.append(numpy_helper.from_array(np.asarray(data), info.name))
                proto.graph.input.remove(info)
            case "unranked":
                info.type.tensor_type.ClearField("shape")
            case "blurred":
                for dimension in info.type.tensor_type.shape.dim:
                    if chance() < 0.5:
                        dimension.dim_param = "n"
    return proto


def tensor_outputs(graph, case):
    pairs = zip(graph.outputs, arrays(case.data_sets[0][1]), strict=True)
    return [(value, np.asarray(want)) for value, want in pairs if value.element_type]


def test_every_operator_of_onnx_has_a_rule():
    names = {f"{s.domain}.{s.name}".lstrip(".") for s in onnx.defs.get_all_schemas()}
    assert names - set(OPERATORS) == REPLACED_AT_LOAD | set(CONTROL_FLOW)


def test_every_operator_that_the_cpu_runs_has_a_rule():
    names = {name for name in _table.all_entries() if not name.startswith("ortcore_cpu.")}
    assert any(name.startswith("com.microsoft.") for name in names)
    assert names - set(OPERATORS) <= set(CONTROL_FLOW)


def test_exact_inputs_give_the_real_types_and_shapes(cases):
    seen = set()
    for case in cases:
        if len(case.model.graph.node) > 1:
            continue
        graph = load_model(with_inputs(case, lambda: "constant")).graph
        operators = {node.operator for node in graph.nodes}
        may_be_open = operators & (DEPEND_ON_DATA | DISPUTED | set(CONTROL_FLOW))
        seen |= operators
        for value, want in tensor_outputs(graph, case):
            assert value.element_type is ElementType.of(want.dtype), case.name
            assert value.shape == want.shape or may_be_open, case.name
    assert len(seen) > 200


def test_kernel_tables_get_the_real_shapes(cases):
    seen = set()
    for case in cases:
        if len(case.model.graph.node) > 1:
            continue
        graph = load_model(with_inputs(case, lambda: "constant")).graph
        node = graph.nodes[0] if len(graph.nodes) == 1 else None
        operator = node and OPERATORS.get(node.operator)
        if not operator or operator.partial or not all(v.constant for v in node.reads):
            continue
        operands = [
            v and (v.constant.numpy() if i in {*operator.resolved, *operator.host} else v.shape)
            for i, v in enumerate(node.inputs)
        ]
        shapes = dict(
            zip(node.outputs, shape_rule(node.operator)(node, *operands)[0], strict=False)
        )
        for value, want in tensor_outputs(graph, case):
            assert shapes[value] == want.shape, case.name
        seen.add(node.operator)
    assert len(seen) > 150


@pytest.mark.parametrize("forms", ["blurred", "unranked", "blurred constant constant unranked"])
def test_what_is_claimed_holds_when_sizes_and_ranks_are_hidden(cases, forms):
    choices = random.Random(0)
    for case in cases:
        if len(case.model.graph.node) > 1 and " " not in forms:
            continue
        graph = load_model(with_inputs(case, lambda: choices.choice(forms.split()))).graph
        for value, want in tensor_outputs(graph, case):
            assert_hint_holds(value.shape, want.shape, case.name)


def test_a_model_imports_only_the_families_that_it_needs(tmp_path):
    onnx.save(unary("Neg"), tmp_path / "model.onnx")
    script = (
        "import sys, ortcore; ortcore.InferenceSession('model.onnx'); "
        "print(*(m.rpartition('.')[2] for m in sys.modules if '_operators.families.' in m))"
    )
    found = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert found.split() == ["elementwise"]
