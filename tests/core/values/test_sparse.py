import numpy as np
import pytest
from onnx import TensorProto, helper

from ortcore import InferenceSession, OrtDevice, OrtSparseFormat, OrtValue, SparseTensor
from ortcore.errors import InvalidArgument
from tests.support.memories import same, scribble
from tests.support.models import model, ramp
from tests.support.providers import SIMULATED, bytes_in_use

HOST = OrtDevice.make("cpu", 0)


def coo(indices, values=None):
    values = ramp(2) if values is None else values
    return SparseTensor.sparse_coo_from_numpy([2, 3], values, np.asarray(indices), HOST)


def csr(inner, outer):
    return SparseTensor.sparse_csr_from_numpy(
        [2, 3], ramp(2), np.array(inner), np.array(outer), HOST
    )


def blocks(indices, shape=(4, 6)):
    values = ramp(len(indices[0]), 2, 2)
    return SparseTensor.blocksparse_from_numpy(shape, values, np.array(indices), HOST)


def test_arrays_are_shared_kept_alive_and_come_back_read_only():
    values, indices = ramp(2), np.array([[0, 1], [1, 2]])
    sparse = coo(indices, values)
    assert np.shares_memory(sparse.values(), values)
    assert np.shares_memory(sparse.as_coo_view().indices(), indices)
    assert (sparse.values().flags.writeable, values.flags.writeable) == (False, True)
    del values
    _junk = scribble(2)
    same(sparse.values(), ramp(2))
    assert (sparse.dense_shape(), sparse.data_type()) == ([2, 3], "sparse_tensor(float)")


def test_each_format_has_its_own_view():
    rows = csr([1, 2], [0, 1, 2])
    assert rows.format() == OrtSparseFormat.ORT_SPARSE_CSRC
    assert (rows.as_csrc_view().inner().tolist(), rows.as_csrc_view().outer().tolist()) == (
        [1, 2],
        [0, 1, 2],
    )
    same(blocks([[1], [2]]).as_blocksparse_view().indices(), np.array([[1], [2]], np.int32))
    same(coo(np.array([0, 5], np.int32)).as_coo_view().indices(), np.array([0, 5]))
    same(coo([0, 5], np.array(["a", "bc"])).values(), np.array(["a", "bc"], object))
    same(coo([0, 1, 1, 2]).as_coo_view().indices(), np.array([[0, 1], [1, 2]]))
    assert coo([], ramp(0)).values().size == 0
    with pytest.raises(InvalidArgument, match="CSRC, not ORT_SPARSE_COO"):
        rows.as_coo_view()


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (coo, [[0, 6]], "index 6, at position 1"),
        (coo, [[-1, 2]], "index -1"),
        (coo, [[[0, 0], [0, 3]]], r"index \[0, 3\]"),
        (coo, [[0]], "shape"),
        (coo, [[0.5, 1]], "integers"),
        (coo, [[4, 4]], "index 4, at position 1, follows 4"),
        (coo, [[4, 1]], "index 1, at position 1, follows 4"),
        (coo, [[[0, 2], [0, 2]]], r"index \[0, 2\], at position 1, follows \[0, 2\]"),
        (coo, [[[1, 0], [0, 2]]], "must ascend"),
        (csr, [[1, 1], [0, 2, 2]], "follows 1.*within a row"),
        (csr, [[2, 0], [0, 0, 2]], "follows 2.*within a row"),
        (blocks, [[[1, 0, 1], [2, 0, 2]]], r"\[1, 2\], at position 2, is also at position 0"),
        (csr, [[0, 3], [0, 1, 2]], "inner index 3"),
        (csr, [[0, 1], [0, 3, 2]], "must rise"),
        (csr, [[0, 1], [0, 2]], "outer indices have shape"),
        (blocks, [[[2], [0]]], "out of range"),
        (blocks, [[[1 << 32], [0]]], "does not fit"),
        (blocks, [[[0], [0]], (5, 6)], "tile"),
    ],
)
def test_indices_are_checked(make, arguments, message):
    with pytest.raises(InvalidArgument, match=message):
        make(*arguments)


def test_columns_start_afresh_in_each_row_and_blocks_come_in_any_order():
    for inner in ([2, 0], [1, 1]):
        assert csr(inner, [0, 1, 2]).as_csrc_view().inner().tolist() == inner
    assert coo([[0, 2], [1, 0]]).as_coo_view().indices().tolist() == [[0, 2], [1, 0]]
    assert blocks([[1, 0], [0, 2]]).as_blocksparse_view().indices().tolist() == [[1, 0], [0, 2]]


def test_a_copy_on_a_device_reads_back(manager):
    there = coo([0, 5]).to_cuda(OrtDevice.make("simulated", 0))
    assert (there.device_name(), bytes_in_use(manager, SIMULATED)["default"]) == ("simulated", 24)
    same(there.to_device(HOST).values(), ramp(2))
    same(there.as_coo_view().indices(), np.array([0, 5]))


def test_it_passes_through_a_session_and_is_checked_again_at_every_run():
    declared = [helper.make_sparse_tensor_value_info("x", TensorProto.FLOAT, [2, 3])]
    session, indices = InferenceSession(model([], declared, declared)), np.array([0, 5])
    value, binding = OrtValue.ort_value_from_sparse_tensor(coo(indices)), session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_output("x", "simulated")
    session.run_with_iobinding(binding)
    bound = binding.get_outputs()[0].as_sparse_tensor()
    assert bound.device_name() == "simulated"
    for result in (bound, *binding.copy_outputs_to_cpu(), *session.run(["x", "x"], {"x": value})):
        same(result.as_coo_view().indices(), indices)
        assert not np.shares_memory(result.as_coo_view().indices(), indices)
    for index, cause in ((99, "99"), (0, "no repeats")):
        indices[1] = index
        with pytest.raises(InvalidArgument, match=cause):
            session.run_with_iobinding(binding)


@pytest.mark.parametrize(
    ("values", "indices", "message"),
    [
        (np.ma.array([1.0, 2.0], mask=[1, 0]), [0, 1], "MaskedArray"),
        (np.ones(2), [[0], [1, 1]], "differ in length"),
    ],
)
def test_masked_values_and_ragged_indices_are_refused(values, indices, message):
    with pytest.raises(InvalidArgument, match=message):
        SparseTensor.sparse_coo_from_numpy([2, 2], values, indices, OrtDevice.make("cpu", 0))
