import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ortcore import backend, errors
from tests.support.models import model, node, ramp, tensor, unary
from tests.support.providers import SIMULATED

DIFFERENCE = model([node("Sub", ["a", "b"], ["y"])], [tensor("a"), tensor("b")], [tensor("y")])


def test_inputs_are_a_list_a_dict_or_one_array():
    a, b = ramp(2, 3), ramp(3)
    prepared = backend.prepare(DIFFERENCE, intra_op_num_threads=1)
    assert_array_equal(prepared.run([a, b])[0], a - b, strict=True)
    assert_array_equal(prepared.run({"b": b, "a": a})["y"], a - b, strict=True)
    assert_array_equal(backend.run(unary("Neg"), a)[0], -a, strict=True)
    assert prepared.session.get_session_options().intra_op_num_threads == 1


def test_a_node_runs_alone_at_its_newest_or_a_given_opset():
    x = ramp(2, 3)
    (y,) = backend.run_node(node("Clip", ["x", "", "top"], ["y"]), [x, np.float32(4)])
    assert_array_equal(y, x.clip(max=4), strict=True)
    (y,) = backend.run_node(node("Clip", ["x"], ["y"], max=2.0), [x], opset_version=10)
    assert_array_equal(y, x.clip(max=2), strict=True)


def test_a_device_names_a_provider():
    assert [backend.supports_device(name) for name in ("CPU", "TPU")] == [True, False]
    options = backend.prepare(DIFFERENCE, "Simulated:1").session.get_provider_options()
    assert options[SIMULATED]["device_id"] == "1"


def test_compatibility_is_whether_the_model_loads():
    assert backend.is_compatible(DIFFERENCE)
    assert not backend.is_compatible(unary("Nonesuch"))
    assert not backend.is_compatible(DIFFERENCE, "TPU")


def test_slips_are_refused():
    prepared = backend.prepare(unary("Neg"))
    with pytest.raises(errors.InvalidArgument, match="Got 2 inputs"):
        prepared.run([ramp(1), ramp(1)])
    with pytest.raises(errors.InvalidArgument, match="no attribute 'terminat'"):
        prepared.run(ramp(1), terminat=True)
    with pytest.raises(errors.Cancelled):
        prepared.run(ramp(1), terminate=True)
