import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from ortcore._loading import load_model
from ortcore.errors import InvalidGraph
from ortcore_providers import ElementType
from tests.support.models import model, node

NUMERIC = [entry for entry in ElementType if entry is not ElementType.STRING]


def loaded(stored):
    proto = model([], [], [helper.make_empty_tensor_value_info("w")])
    dense = isinstance(stored, TensorProto)
    (proto.graph.initializer if dense else proto.graph.sparse_initializer).append(stored)
    return load_model(proto).graph.outputs[0].constant.numpy()


def sparse(values, indices, shape):
    return helper.make_sparse_tensor(
        numpy_helper.from_array(np.array(values), "w"),
        numpy_helper.from_array(np.array(indices)),
        shape,
    )


@pytest.mark.parametrize("element_type", NUMERIC, ids=str)
@pytest.mark.parametrize("shape", [(), (0, 2), (7,), (3, 1501)], ids=str)
def test_every_type_reads_from_raw_and_typed_fields(element_type, shape):
    array = np.random.default_rng(0).integers(-2, 2, shape).astype(element_type.dtype)
    typed = helper.make_tensor("w", element_type, shape, array.ravel())
    for stored in (numpy_helper.from_array(array, "w"), typed):
        got, want = loaded(stored), numpy_helper.to_array(stored)
        assert (got.dtype, got.shape) == (want.dtype, shape)
        np.testing.assert_array_equal(got.astype(np.complex128), want.astype(np.complex128))


def test_strings_keep_every_character():
    strings = np.array([["", "héllo"], ["a\0", "x" * 2000]], object)
    stored = TensorProto(name="w", data_type=TensorProto.STRING, dims=[2, 2])
    stored.string_data.extend(entry.encode() for entry in strings.flat)
    assert loaded(stored).tolist() == strings.tolist()


def test_bools_are_zero_or_one():
    stored = TensorProto(name="w", data_type=TensorProto.BOOL, dims=[3], raw_data=b"\0\1\xfe")
    assert loaded(stored).view(np.uint8).tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("attributes", "want"),
    [
        ({"value_int": 3}, np.array(3)),
        ({"value_ints": [1, 2]}, np.array([1, 2])),
        ({"value_float": 0.5}, np.array(0.5, np.float32)),
        ({"value_floats": [0.5]}, np.array([0.5], np.float32)),
        ({"value_string": "a"}, np.array("a", object)),
        ({"value_strings": ["a", "b"]}, np.array(["a", "b"], object)),
        ({"sparse_value": sparse([5], [1], [3])}, np.array([0, 5, 0])),
    ],
)
def test_constant_nodes_become_values(attributes, want):
    nodes = [node("Constant", [], ["w"], **attributes)]
    graph = load_model(model(nodes, [], [helper.make_empty_tensor_value_info("w")])).graph
    assert graph.nodes == ()
    np.testing.assert_array_equal(graph.outputs[0].constant.numpy(), want, strict=True)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dims": [2**40], "raw_data": bytes(4)}, "4398046511104 bytes, but its data has 4"),
        ({"dims": [2**20], "raw_data": bytes(4096)}, "its data has 4096"),
        ({"dims": [1], "raw_data": bytes(8)}, "its data has 8"),
        ({"dims": [3], "float_data": [1]}, "its data has 4"),
        ({"dims": [3]}, "its data has 0"),
        ({"dims": [2**62, 4]}, "too large"),
        ({"dims": [0, 2**62, 2**62]}, "too large"),
        ({"dims": [-1, -1], "raw_data": bytes(4)}, "negative"),
        ({"dims": [1] * 65, "raw_data": bytes(4)}, "rank 65"),
        ({"dims": [1], "segment": {"begin": 0, "end": 4}}, "segments"),
        ({"data_type": 99}, "element type 99"),
        ({"data_type": 6, "dims": [512], "float_data": [0] * 512}, "int32.*float_data"),
        ({"data_type": 8, "dims": [2**40], "string_data": [b"a"]}, "its data has 1"),
        ({"data_type": 8, "string_data": [b"\xff"]}, "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tensor_must_match_its_data(fields, cause):
    with pytest.raises(InvalidGraph, match=f"'w'.*{cause}"):
        loaded(TensorProto(**{"name": "w", "data_type": 1, **fields}))


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]], ids=["linear", "coordinates"])
def test_sparse_initializers_are_made_dense(indices):
    assert loaded(sparse([7.0, 8.0], indices, [2, 3])).tolist() == [[0, 7, 0], [0, 0, 8]]
    assert loaded(sparse(["a", "b"], indices, [2, 3])).tolist() == [["", "a", ""], ["", "", "b"]]


@pytest.mark.parametrize(
    ("indices", "shape", "cause"),
    [
        ([1, 6], [2, 3], "index 6"),
        ([-1, 0], [2, 3], "index -1"),
        ([[0, 3], [1, 0]], [2, 3], "index 3"),
        ([1, 1], [2, 3], "more than once"),
        ([1], [2, 3], "expected"),
        ([0.0, 1.0], [2, 3], "integers"),
        ([0, 1], [2**20, 2**20], "limit"),
    ],
)
def test_sparse_initializers_are_checked(indices, shape, cause):
    with pytest.raises(InvalidGraph, match=cause):
        loaded(sparse([7.0, 8.0], indices, shape))
