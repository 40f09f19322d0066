import math

import numpy as np
import onnx
import onnxruntime
import pytest

from ortcore_providers import ElementType, InvalidArgument, Node, TensorType, Value
from ortcore_providers._operators.host import can_evaluate, constant_shapes, evaluate
from tests.support.models import model, node, ramp, tensor

X = ramp(2, 3, 4)
SIGNED = [-7, -6, -1, 0, 1, 6, 7]
BIG = 2**63 - 1


def case(op_type, *inputs, outputs=1, **attributes):
    arrays = [None if x is None else np.asarray(x) for x in inputs]
    return pytest.param(op_type, arrays, outputs, attributes, id=op_type)


def view_of(op_type, arrays, outputs, attributes):
    defaults = {
        name: onnx.helper.get_attribute_value(attribute.default_value)
        for name, attribute in onnx.defs.get_schema(op_type).attributes.items()
        if attribute.default_value.type
    }
    inputs = [
        None if x is None else Value("x", TensorType(ElementType.of(x.dtype))) for x in arrays
    ]
    results = [Value("y", TensorType(ElementType.FLOAT)) for _ in range(outputs)]
    return Node(op_type, tuple(inputs), tuple(results), defaults | attributes, name="it")


@pytest.mark.parametrize(
    ("op_type", "arrays", "outputs", "attributes"),
    [
        case("Shape", X, start=-2),
        case("Shape", X, start=-9, end=1),
        case("Size", X),
        case("Gather", X, [[-1, 0], [1, 1]], axis=-2),
        case("Gather", np.array(["a", "bc"], object), 1),
        case("Slice", X, [1], [BIG], [-1], [2]),
        case("Slice", X, [-1, -9], [-BIG, -BIG], [2, 0], [-2, -1]),
        case("Slice", X, [0, 1], [1, -1]),
        case("Concat", X, X[:, :1], axis=-2),
        case("Reshape", X, [0, -1, 2]),
        case("Reshape", X[:0], [3, 0], allowzero=1),
        case("Squeeze", X[:1, :1]),
        case("Squeeze", X[:1, :1], [-2]),
        case("Unsqueeze", X, [-1, 0]),
        case("Flatten", X, axis=3),
        case("Flatten", X, axis=-1),
        case("Transpose", X),
        case("Transpose", X, perm=(1, 2, 0)),
        case("Expand", X[:, :1], [5, 1, 3, 1]),
        case("Tile", X, [2, 1, 3]),
        case("Split", X, [1, 0, 3], axis=2, outputs=3),
        case("Split", ramp(7), num_outputs=3, outputs=3),
        case("Trilu", X, -1, upper=0),
        case("ConstantOfShape", [2, 0, 3]),
        case("Range", 10, -4, -3),
        case("Range", 10, 4, 1),
        case("Range", 0.5, 2.1, 0.25),
        case("Cast", [-1.9, 0.0, 2.9], to=7),
        case("Cast", [-0.5, 0.0], to=9),
        case("Where", [True, False, True, False], X, X[0] * 2),
        case("Div", SIGNED, [[2], [-3]]),
        case("Div", [BIG], [3]),
        case("Div", [1.0, -1.0, 0.0], 0.0),
        case("Mod", SIGNED, [[2], [-3]]),
        case("Mod", SIGNED, [[2], [-3]], fmod=1),
        case("Pow", [-3, -1, 1, 2], [[-3], [-2], [0], [5]]),
        case("Pow", X, 2),
        case("Pow", [4, 10], 0.5),
        case("Clip", SIGNED, None, 1),
        case("Max", SIGNED, 0, [[3], [-3]]),
        case("Sum", X, X, X[0]),
        case("LessOrEqual", SIGNED, 1),
        case("Round", [0.5, 1.5, -2.5]),
        case("Sqrt", X),
        case("ReduceProd", np.int32([2, 3, 4]), keepdims=0),
        case("ReduceSum", X, [-1, 0]),
        case("ReduceSum", X, noop_with_empty_axes=1),
        case("ReduceMax", X[:, :0], [1]),
        case("ReduceMin", SIGNED),
    ],
)
def test_results_are_those_of_onnxruntime(op_type, arrays, outputs, attributes):
    names = ["" if x is None else f"x{i}" for i, x in enumerate(arrays)]
    feed = {name: x for name, x in zip(names, arrays, strict=True) if name}
    results = [f"y{i}" for i in range(outputs)]
    proto = model(
        [node(op_type, names, results, **attributes)],
        [tensor(name, None, int(ElementType.of(x.dtype))) for name, x in feed.items()],
        [onnx.ValueInfoProto(name=name) for name in results],
    )
    wanted = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feed)

    view = view_of(op_type, arrays, outputs, attributes)
    assert can_evaluate(view)
    for got, want in zip(evaluate(view, arrays), wanted, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize(
    ("op_type", "arrays", "outputs", "attributes"),
    [
        case("Gather", X, [2]),
        case("Gather", X[:, :0], [2]),
        case("Gather", X, [0], axis=3),
        case("Slice", X, [0], [1], [0], [0]),
        case("Slice", X, [0, 0], [1, 1], [0, -3]),
        case("Reshape", X, [5, -1]),
        case("Reshape", X, [2, -2]),
        case("Reshape", X, [1, 1, 24, 0]),
        case("Squeeze", X, [0]),
        case("Unsqueeze", X, [0, 0]),
        case("Expand", X, [3]),
        case("ConstantOfShape", [-1]),
        case("Split", X, [1, 2], outputs=2),
        case("Range", 0, 1, 0),
        case("Range", 0.0, np.inf, 1.0),
        case("Div", [1], [0]),
        case("Mod", [1], [0]),
        case("Add", X, X[..., :3]),
    ],
)
def test_bad_operands_are_refused_by_name(op_type, arrays, outputs, attributes):
    with pytest.raises(InvalidArgument, match=f"{op_type} node 'it' failed on inputs of shape"):
        evaluate(view_of(op_type, arrays, outputs, attributes), arrays)


def test_a_transcendental_is_the_nearest_float():
    x = ramp(50) / 7
    (y,) = evaluate(view_of("Sin", [x], 1, {}), [x])
    np.testing.assert_array_equal(y, np.float32([math.sin(v) for v in x.tolist()]), strict=True)


def test_a_huge_result_is_sized_without_being_made():
    arrays = [np.array(0), np.array(2**50), np.array(1)]
    inputs = tuple(Value.from_numpy("x", array) for array in arrays)
    assert constant_shapes(Node("Range", inputs, (None,))) == [(2**50,)]


def test_only_moves_take_types_that_numpy_lacks():
    arrays = [np.zeros(2, ElementType.FLOAT8E5M2.dtype)]
    assert can_evaluate(view_of("Transpose", arrays, 1, {}))
    assert not can_evaluate(view_of("Cast", arrays, 1, {"to": 1}))
