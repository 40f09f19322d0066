import gc
import weakref

import ml_dtypes
import numpy as np
import onnx
import pytest

from ortcore_providers import Buffer, ElementType, InvalidArgument, Tensor
from ortcore_providers._native import overlap
from tests.support.models import ramp

NUMERIC = [t for t in ElementType if t is not ElementType.STRING]


@pytest.mark.parametrize("element_type", NUMERIC, ids=str)
def test_the_bytes_of_every_type_are_those_that_onnx_stores(element_type):
    array = np.array([1, 1, 2, 1, 4, 0.5, 1]).astype(np.float32).astype(element_type.dtype)

    tensor = Tensor.from_numpy(array)

    assert tensor.element_type is element_type
    assert tensor.buffer.numpy().tobytes() == onnx.numpy_helper.from_array(array).raw_data
    np.testing.assert_array_equal(tensor.numpy(), array, strict=True)


def test_negative_sub_byte_elements_survive_packing():
    array = np.array([-8, 7, -1], ml_dtypes.int4)
    assert Tensor.from_numpy(array).numpy().tolist() == [-8, 7, -1]


def test_a_dense_array_is_shared_and_kept_alive():
    array = ramp(2, 3)
    alive, view = weakref.ref(array), Tensor.from_numpy(array).numpy()
    assert np.shares_memory(view, array)
    del array
    gc.collect()
    assert alive() is not None
    del view
    assert alive() is None


@pytest.mark.parametrize(
    "array",
    [
        ramp(3, 4).T,
        ramp(6)[::-2],
        ramp(2, 3).astype(">f4"),
        np.frombuffer(b"\0" + ramp(4).tobytes(), np.float32, offset=1),
        np.broadcast_to(ramp(3), (2, 3)),
    ],
    ids=["transposed", "reversed", "big-endian", "unaligned", "broadcast"],
)
def test_an_awkward_array_arrives_dense_with_its_values(array):
    tensor = Tensor.from_numpy(array)
    assert tensor.address % 4 == 0
    assert tensor.buffer.numpy().tobytes() == array.astype("<f4").tobytes()


def test_a_read_only_array_cannot_be_made_writable_through_a_tensor():
    array = ramp(3)
    array.flags.writeable = False
    view = Tensor.from_numpy(array).numpy()
    with pytest.raises(ValueError, match="WRITEABLE"):
        view.flags.writeable = True


@pytest.mark.parametrize("dtype", [object, "U", "S", np.dtypes.StringDType()], ids=str)
def test_strings_of_every_kind_become_str(dtype):
    words = [["é".encode(), b"bc"]] if dtype == "S" else [["é", "bc"]]
    assert Tensor.from_numpy(np.array(words, dtype)).numpy().tolist() == [["é", "bc"]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Tensor.from_numpy(np.array([1, "a"], object)), "holds 1, of type int"),
        (lambda: Tensor.from_numpy(np.zeros(1, "M8[s]")), "not a known element type"),
        (lambda: Tensor(Buffer.borrow(8), ElementType.FLOAT, [3]), "needs 12 bytes.* has 8"),
        (lambda: Tensor(Buffer.borrow(8), ElementType.FLOAT, [-1]), "negative"),
        (lambda: Tensor(Buffer.borrow(8), ElementType.FLOAT, [2**40, 0, 2**40]), "overflows"),
        (lambda: Tensor(Buffer.borrow(8), ElementType.FLOAT, [2**70]), "overflows"),
        (lambda: Tensor(Buffer.borrow(8), ElementType.STRING, [1]), "string tensor"),
        (lambda: Tensor(Buffer.borrow(8), 99, [1]), "99 is not a known element type"),
        (lambda: Tensor(Buffer.borrow(8), ElementType.FLOAT, [2]).numpy(), "cannot address"),
        (lambda: Tensor.from_numpy(ramp(6)).reshape([4]), r"\[6\] to \[4\]"),
        (lambda: Buffer.borrow(8).slice(4, 5), "5 bytes at offset 4"),
    ],
)
def test_a_tensor_that_cannot_exist_is_refused(make, message):
    with pytest.raises(InvalidArgument, match=message):
        make()


def test_buffers_overlap_only_where_they_share_a_byte():
    whole = Tensor.from_numpy(ramp(4)).buffer
    assert overlap(whole.slice(0, 9), whole.slice(8, 8))
    assert not overlap(whole.slice(0, 8), whole.slice(8, 8))
    assert not overlap(whole.slice(4, 0), whole)
