import numpy as np
import pytest

from ortcore_providers import DerivedConstant, ElementType, Node, NodeBuilder, TensorType, Value

HALF = ElementType.FLOAT16
X, Y = Value("x", TensorType(HALF)), Value("y", TensorType(HALF))


@pytest.fixture
def build():
    return NodeBuilder(Node("Custom", (X,), (Y, None), name="n"))


def test_numbers_and_lists_become_constants_of_the_right_type(build):
    build.become("Reshape", build.add("Where", build.add("Less", X, 0), 0.5, X), [2, -1])
    less, where, reshape = build.nodes
    assert [less.writes[0].element_type, where.writes[0].element_type] == [ElementType.BOOL, HALF]
    np.testing.assert_array_equal(where.inputs[1].constant.numpy(), np.float16(0.5), strict=True)
    np.testing.assert_array_equal(
        reshape.inputs[1].constant.numpy(), np.int64([2, -1]), strict=True
    )
    assert (reshape.name, reshape.outputs) == ("n", (Y,))


def test_a_node_has_its_domain_and_no_trailing_omitted_operands(build):
    result = build.add("com.acme.Op", X, None, X, None, into=ElementType.INT8, mode="a")
    (node,) = build.nodes
    assert (node.domain, node.inputs, node.attributes) == ("com.acme", (X, None, X), {"mode": "a"})
    assert result.element_type is ElementType.INT8


def test_a_cast_is_added_only_where_the_type_changes(build):
    assert build.cast(X, HALF) is X
    assert build.cast(X, ElementType.FLOAT) is build.nodes[0].outputs[0]


def test_a_missing_input_is_named(build):
    with pytest.raises(ValueError, match="omits input 1"):
        build.required(1)


def test_a_derived_constant_is_computed_only_when_it_is_read():
    source, calls = Value.from_numpy("w", np.arange(6.0).reshape(2, 3)), []
    value = DerivedConstant(HALF, (3, 2), lambda w: calls.append(w) or w.T, [source]).named("t")
    assert (value.shape, calls) == ((3, 2), [])
    want = np.float16([[0, 3], [1, 4], [2, 5]])
    np.testing.assert_array_equal(value.constant.numpy(), want, strict=True)
