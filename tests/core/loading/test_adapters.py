"""Each old form must give, once normalised, what onnxruntime gives for it as it stands."""

from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto as T
from onnx import defs, helper
from onnx.reference import ReferenceEvaluator

from ortcore._loading import load_model
from ortcore._loading.adapters.upgrader import ADAPTERS
from ortcore._loading.opsets.schemas import NEWEST, canonical
from ortcore.errors import InvalidGraph
from ortcore_providers import to_onnx
from tests.support.models import model, node, tensor

ORACLE_OPSET = 24
REDUCTIONS = [s.name for s in defs.get_all_schemas() if s.name.startswith("Reduce")]


def floats(*shape):
    return np.random.default_rng(len(shape) + sum(shape)).uniform(0.1, 2, shape).astype(np.float32)


def case(opset, op_type, *inputs, outputs=1, **attributes):
    return pytest.param(opset, op_type, inputs, outputs, attributes, id=f"{op_type}-{opset}")


def build(opset, op_type, inputs, outputs, attributes, form="shaped"):
    """A one-node model and its feed. In the form "constant", only the first input is fed."""
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    arrays = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    feed = dict(list(arrays.items())[: 1 if form == "constant" else None])
    infos = [
        tensor(
            name, None if form == "unshaped" else x.shape, helper.np_dtype_to_tensor_dtype(x.dtype)
        )
        for name, x in feed.items()
    ]
    results = [f"y{index}" for index in range(outputs)]
    domain, _, op_type = op_type.rpartition(".")
    proto = model(
        [node(op_type, names, results, domain=domain, **attributes)],
        infos,
        list(map(helper.make_empty_tensor_value_info, results)),
        13 if domain else opset,
        [(domain, opset)] if domain else [],
        **{name: x for name, x in arrays.items() if name not in feed},
    )
    return proto, feed


def on_onnxruntime(proto, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feed)


def run_normalised(proto, feed):
    graph = load_model(proto).graph
    for each in graph.walk():
        operator = canonical(each.domain, each.op_type)
        assert operator.defaults.keys() <= each.attributes.keys() <= operator.kinds.keys()
        assert not defs.get_schema(each.op_type, each.domain).deprecated
    exported = to_onnx(replace(graph, opsets={}))  # As it is, with no conversion back.
    if any(each.op_type in ("HammingWindow", "MeanVarianceNormalization") for each in graph.nodes):
        results = ReferenceEvaluator(exported).run(None, feed)  # Changed since ORACLE_OPSET.
    else:
        exported.ir_version = 10
        opset = 21 if graph.nodes[0].op_type == "RoiAlign" else ORACLE_OPSET  # It lacks version 22.
        next(entry for entry in exported.opset_import if not entry.domain).version = opset
        results = on_onnxruntime(exported, feed)
    for value, result in zip(graph.outputs, results, strict=True):
        for hint, size in zip(value.shape or (), result.shape, strict=value.shape is not None):
            assert hint == size or not isinstance(hint, int)
    return results


def assert_same(results, wanted):
    for got, want in zip(results, wanted, strict=True):
        if want.dtype.kind == "f":  # Other kernels may serve, and round differently.
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(got, want, strict=True)


X, IMAGE = floats(2, 3, 4), floats(1, 2, 5, 7)
EMPTY = np.zeros(0, np.float32)
STATISTICS = [floats(3) + offset for offset in range(4)]
SUMS = helper.make_graph(
    [node("Add", ["sum", "item"], ["next"]), node("Neg", ["next"], ["out"])],
    "body",
    [tensor("sum", [4]), tensor("item", [4])],
    [tensor("next", [4]), tensor("out", [4])],
)
COUNTING = helper.make_graph(
    [node("Identity", ["go"], ["again"]), node("Concat", ["i", "i"], ["pair"], axis=0)],
    "body",
    [tensor("i", [1], T.INT64), tensor("go", [1], T.BOOL)],
    [tensor("again", [1], T.BOOL), tensor("pair", [2], T.INT64)],
)
CASES = [
    *(case(opset, name, X, axes=[0, 2], keepdims=0) for name in REDUCTIONS for opset in (7, 12)),
    *(case(17, name, X) for name in REDUCTIONS),
    *(
        case(opset, name, X, **axis)
        for name in ("Softmax", "LogSoftmax", "Hardmax")
        for opset, axis in ((7, {}), (11, {"axis": 0}), (11, {"axis": -2}), (12, {"axis": 2}))
    ),
    case(11, "Softmax", floats(2, 0, 3)),
    case(11, "Softmax", floats(2, 5, 1, 1)),
    case(11, "Squeeze", floats(1, 3, 1), axes=[-1]),
    case(7, "Squeeze", floats(1, 3, 1)),
    case(11, "Unsqueeze", X, axes=[4, 0]),
    case(7, "Clip", X, min=0.5, max=1.5),
    case(7, "Clip", np.array([-np.inf, 1, np.inf], np.float32), min=0.0),
    case(7, "Pad", X, pads=[0, 1, 2, 1, 0, -1], value=3.5),
    case(10, "Pad", X, pads=[0, 1, 2, 0, 1, 1], mode="reflect"),
    case(9, "Slice", X, starts=[1, -3], ends=[9, -1], axes=[0, 2]),
    case(9, "Slice", X, starts=[1], ends=[2]),
    case(9, "TopK", X, k=2, axis=1, outputs=2),
    case(10, "TopK", X, [2], outputs=2),
    case(11, "Split", X, split=[1, 3], axis=-1, outputs=2),
    case(7, "Split", X, axis=1, outputs=3),
    case(13, "Split", X, outputs=2),
    case(7, "Dropout", X, ratio=0.3),
    case(10, "Dropout", X, ratio=0.3),
    case(9, "Scatter", X, np.array([[[2, 0]]]), floats(1, 1, 2), axis=2),
    case(9, "ConstantOfShape", [2, 3]),
    case(17, "DFT", floats(1, 4, 8, 1)),
    case(17, "DFT", floats(1, 4, 8, 2), 4, axis=2, inverse=1),
    case(17, "HammingWindow", 9),
    case(9, "MeanVarianceNormalization", floats(2, 3, 4, 5)),
    case(13, "ReduceLogSum", np.array([[3, 50], [900, 1]], np.int32), axes=[1]),
    case(7, "BatchNormalization", X, *STATISTICS),
    case(7, "BatchNormalization", X, *(floats(3, 4) + i for i in range(4)), spatial=0),
    case(9, "BatchNormalization", X, *STATISTICS, epsilon=0.1),
    case(9, "BatchNormalization", X, *STATISTICS, outputs=5),
    case(11, "LayerNormalization", X, floats(4), floats(4)),
    case(7, "Gemm", floats(2, 3), floats(4, 3), floats(4), transB=1),
    case(7, "AveragePool", IMAGE, kernel_shape=[2, 3], pads=[1, 1, 0, 1]),
    case(10, "MaxPool", IMAGE, kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4, ceil_mode=1),
    # For these, ONNX's inference gives shapes that are not onnxruntime's.
    case(11, "MaxPool", IMAGE, kernel_shape=[2, 2], dilations=[2, 2], auto_pad="SAME_UPPER"),
    case(19, "AveragePool", floats(1, 1, 1), kernel_shape=[3], strides=[2], ceil_mode=1),
    case(11, "ConvTranspose", X, floats(3, 1, 2), output_shape=[3], strides=[2]),
    case(
        11,
        "ConvTranspose",
        X,
        floats(3, 1, 2),
        auto_pad="SAME_UPPER",
        output_padding=[1],
        strides=[2],
    ),
    case(12, "Einsum", floats(1, 3), floats(3, 1), equation="ij,ij->ij"),
    case(13, "Slice", X, [1], [2**31 - 1], [0], [-1]),
    case(9, "OneHot", [0, 2, -1], 3, floats(2)),
    *(
        case(7, "Upsample", IMAGE, scales=[1.0, 1.0, 1.5, 2.0], mode=mode)
        for mode in ("nearest", "linear")
    ),
    case(9, "Upsample", IMAGE, np.float32([1, 1, 2.5, 3])),
    *(
        case(10, "Resize", IMAGE, np.float32([1, 1, *scales]), mode=mode)
        for mode in ("nearest", "linear")
        for scales in ((1.7, 2), (0.6, 0.75), (0.6, 1.7))
    ),
    case(11, "Resize", IMAGE, EMPTY, EMPTY, [1, 2, 3, 9], mode="cubic"),
    case(11, "Resize", IMAGE, EMPTY, np.float32([1, 1, 2, 0.5])),
    *(
        case(
            11,
            "Resize",
            IMAGE,
            EMPTY,
            np.float32([1, 1, 0.6, 1.7]),
            coordinate_transformation_mode="tf_half_pixel_for_nn",
            nearest_mode=rounding,
        )
        for rounding in ("floor", "round_prefer_floor")
    ),
    *(
        case(16, "GridSample", IMAGE, floats(1, 3, 3, 2) - 1, **mode)
        for mode in ({}, {"mode": "bicubic"}, {"mode": "nearest"})
    ),
    case(10, "RoiAlign", IMAGE, np.float32([[1, 0, 5, 3]]), [0], output_height=2, output_width=2),
    case(8, "Scan", None, floats(2, 4), X, body=SUMS, num_scan_inputs=1, outputs=2),
    *(
        case(
            8,
            "Scan",
            [3, 2],
            floats(2, 4),
            X,
            body=SUMS,
            num_scan_inputs=1,
            directions=[way],
            outputs=2,
        )
        for way in (0, 1)
    ),
    case(9, "Scan", floats(4), X[0], body=SUMS, num_scan_inputs=1, outputs=2),
    case(11, "Loop", 3, [True], body=COUNTING),
    case(1, "ai.onnx.ml.LabelEncoder", [1, 5, 0], classes_strings=["a", "b"], default_string="?"),
    case(1, "ai.onnx.ml.LabelEncoder", np.array(["b", "c"], object), classes_strings=["a", "b"]),
    case(2, "ai.onnx.ml.LabelEncoder", [1, 5], keys_int64s=[5], values_floats=[0.5]),
    case(1, "ai.onnx.ml.Scaler", floats(2, 2), offset=[1.0, 2.0], scale=[3.0, 4.0]),
]


@pytest.mark.parametrize(("opset", "op_type", "inputs", "outputs", "attributes"), CASES)
def test_an_old_form_keeps_its_meaning(opset, op_type, inputs, outputs, attributes):
    wanted = on_onnxruntime(*build(opset, op_type, inputs, outputs, attributes))
    # onnxruntime runs a Scan only if the ranks of its outputs are declared.
    for form in ["shaped", "constant"] + ["unshaped"] * (op_type != "Scan"):
        assert_same(
            run_normalised(*build(opset, op_type, inputs, outputs, attributes, form)), wanted
        )


def grouped(x, scale, bias):
    groups = x.reshape(len(x), len(scale), -1)
    normal = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    return (normal * scale[:, None] + bias[:, None]).reshape(x.shape)


@pytest.mark.parametrize(
    ("opset", "op_type", "inputs", "attributes", "formula"),
    [
        (
            18,
            "GroupNormalization",
            [floats(2, 6, 2), floats(3), -floats(3)],
            {"num_groups": 3},
            grouped,
        ),
        (6, "Add", [X, floats(3)], {"broadcast": 1, "axis": 1}, lambda a, b: a + b[:, None]),
        (6, "PRelu", [-X, floats(3)], {}, lambda x, slope: x * slope[:, None]),
        (6, "Dropout", [X], {"is_test": 1}, lambda x: x),
        (1, "Relu", [X], {"consumed_inputs": [0]}, lambda x: x),
        (1, "Reshape", [X], {"shape": [0, -1]}, lambda x: x.reshape(2, 12)),
        (1, "Concat", [X, X], {}, lambda a, b: np.concatenate([a, b], 1)),
    ],
)
def test_forms_that_onnxruntime_lacks_follow_their_formulas(
    opset, op_type, inputs, attributes, formula
):
    assert_same(run_normalised(*build(opset, op_type, inputs, 1, attributes)), [formula(*inputs)])


def test_the_mask_of_an_old_dropout_has_the_type_of_the_data():
    assert_same(run_normalised(*build(7, "Dropout", [X], 2, {})), [X, np.ones_like(X)])


def test_a_softmax_over_the_last_axis_stays_one_node():
    assert len(load_model(build(11, "Softmax", [X], 1, {"axis": 2})[0]).graph.nodes) == 1


def test_forms_with_no_equivalent_are_refused():
    with pytest.raises(InvalidGraph, match="opset 7 or later"):
        load_model(build(1, "Cast", [X], 1, {"to": "FLOAT"})[0])


def breaks(old, new):
    """Whether a node that is valid for `old` may be invalid for `new`, or mean something else."""
    single = defs.OpSchema.FormalParameterOption.Single
    for before, after in ((old.inputs, new.inputs), (old.outputs, new.outputs)):
        if len(after) < len(before) or any(p.option == single for p in after[len(before) :]):
            return True
        for a, b in zip(before, after, strict=False):
            if not a.types <= b.types or (a.option != single and b.option == single):
                return True
    kept = {name: a for name, a in old.attributes.items() if name != "consumed_inputs"}
    for name, a in kept.items():
        b = new.attributes.get(name)
        if b is None or b.type != a.type:
            return True
    required = {name for name, b in new.attributes.items() if b.required}
    return new.deprecated or not required <= {name for name, a in kept.items() if a.required}


def test_every_breaking_version_in_the_history_of_onnx_has_an_adapter():
    # Changed defaults need none: a node is given those of its own version before it is adapted.
    assert NEWEST[""] == onnx.defs.onnx_opset_version(), (
        "Read the new opset's changes, then add it."
    )
    history = defaultdict(list)
    for schema in sorted(defs.get_all_schemas_with_history(), key=lambda s: s.since_version):
        history[f"{schema.domain}.{schema.name}".lstrip(".")].append(schema)
    missing = {
        (name, new.since_version)
        for name, versions in history.items()
        for old, new in pairwise(versions)
        if breaks(old, new)
        and not any(before in (None, new.since_version) for before, _ in ADAPTERS.get(name, ()))
    }
    kept_as_they_are = {
        (f"ai.onnx.ml.TreeEnsemble{kind}", 5) for kind in ("Classifier", "Regressor")
    }
    assert missing == kept_as_they_are
