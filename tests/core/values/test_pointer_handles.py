"""A provider whose kernels use `handle` and `offset` is given raw pointers."""

import numpy as np
import pytest

from ortcore import InferenceSession
from ortcore.errors import InvalidArgument
from tests.support.graphs import parse
from tests.support.handles import Importing, Refusing, UsesHandles
from tests.support.providers import manager_with

X = np.float32([-1, 2, -3, 4])


def bind(provider, manager, x_pointer, y_pointer):
    model = parse("(float[4] x) => (float[4] y) { y = Relu(x) }")
    session = InferenceSession(model, providers=[provider.name], manager=manager)
    binding = session.io_binding()
    binding.bind_input("x", "npu", 0, np.float32, [4], x_pointer)
    binding.bind_output("y", "npu", 0, np.float32, [4], y_pointer)
    return session, binding


def test_a_pointer_into_an_ortvalue_has_its_blocks_handle():
    provider = UsesHandles()
    manager = manager_with(provider)
    model = parse("(float[12] x) => (float[12] y) { y = Identity(x) }")
    maker = InferenceSession(model, providers=[provider.name], manager=manager)
    made = maker.io_binding()
    made.bind_cpu_input("x", np.concatenate([X, X, X]))
    made.bind_output("y", "npu")
    maker.run_with_iobinding(made)
    (both,) = made.get_outputs()
    session, binding = bind(provider, manager, both.data_ptr() + 16, both.data_ptr() + 32)

    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(both.numpy(), [*X, *X, 0, 2, 0, 4])


def test_a_foreign_pointer_has_the_handle_that_the_allocator_makes():
    provider, y = Importing(), np.zeros_like(X)
    session, binding = bind(provider, manager_with(provider), X.ctypes.data, y.ctypes.data)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(y, [0, 2, 0, 4])


def test_an_allocator_may_refuse_a_foreign_pointer():
    provider = Refusing()
    with pytest.raises(InvalidArgument, match="only its own memory"):
        bind(provider, manager_with(provider), X.ctypes.data, X.ctypes.data)


def test_a_provider_that_needs_the_missing_handle_is_explained():
    provider, y = UsesHandles(), np.zeros_like(X)
    session, binding = bind(provider, manager_with(provider), X.ctypes.data, y.ctypes.data)
    with pytest.raises(InvalidArgument, match=r"'x' is bound to a pointer.*handle_for"):
        session.run_with_iobinding(binding)
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], [0, 2, 0, 4])
