"""Integers that are narrowed to 32 bits, and NaN that is dropped."""

import numpy as np

from ortcore_providers import ElementType, Value
from tests.testing.blind.parts import (
    CardProvider,
    Compiler,
    assert_close,
    floats,
    kernels,
    ones,
    planted,
    right,
    run,
    session,
)


@planted
def equal_compares_low_words(bug):
    """An int64 is a pair of words on the device, and only the first is compared."""

    def equal(call, a, b):
        if bug and a.dtype == np.int64:
            a, b = a.astype(np.int32), b.astype(np.int32)
        return a == b

    return kernels(dtypes=("f4", "i4", "i8", "?"), Equal=equal)


@equal_compares_low_words.witness
def _(provider):
    model = "(int64[1] a, int64[1] b) => (bool[1] y) { y = Equal(a, b) }"
    assert not run(session(provider, model), np.array([7 << 32]), np.array([0]))


@planted
def cast_to_float_goes_through_int32(bug):
    """The device converts only 32-bit integers to floats."""

    def cast(call, x):
        narrows = bug and x.dtype == np.int64 and call.output.element_type is ElementType.FLOAT
        return x.astype(np.int32) if narrows else x

    return kernels(dtypes=("f4", "i4", "i8", "?"), Cast=cast)


@cast_to_float_goes_through_int32.witness
def _(provider):
    model = "(int64[1] x) => (float[1] y) { y = Cast<to = 1>(x) }"
    assert_close(run(session(provider, model), np.array([1_700_000_000_000])), 1.7e12)


@planted
def pad_value_is_a_float_parameter(bug):
    """The launch has one float32 field for the value, whatever the tensor's type."""

    def pad(call, x, value=None):
        if bug and value is not None:
            value = value.astype(np.float32).astype(x.dtype)
        return right(call, x, value)

    return kernels(dtypes=("f4", "i4", "i8"), Pad=pad)


@pad_value_is_a_float_parameter.witness
def _(provider):
    model = """(int64[1] x) => (int64[2] y) <int64[2] p = {0, 1}, int64 v = {2147483647}>
        { y = Pad(x, p, v) }"""
    assert run(session(provider, model), np.array([1])).tolist() == [1, 2147483647]


@planted
def compiler_wraps_int64_constants(bug):
    """The compiler has no int64, and a Slice's "to the end", the largest int64, becomes -1."""

    class Narrowing(Compiler):
        operators = (*Compiler.operators, "Slice")

        def place(self, value, context):
            if value.element_type is ElementType.INT64:
                array = value.constant.numpy()
                array = array if bug else array.clip(-(2**31), 2**31 - 1)
                value = Value.from_numpy(value.name, np.asarray(array, order="C").astype(np.int32))
            return context.weight(value)

    return CardProvider(Narrowing)


@compiler_wraps_int64_constants.witness
def _(provider):
    model = """(float[n] x) => (float[m] y) <int64[1] s = {1}, int64[1] e = {9223372036854775807}>
        { y = Slice(x, s, e) }"""
    assert run(session(provider, model), floats(1, 2, 3)).tolist() == [2, 3]


@planted
def matmul_skips_zeros(bug):
    """As in the reference BLAS, a zero in A skips a row of B, and any NaN in that row."""

    def matmul(call, a, b):
        if not bug or np.isfinite(b).all():
            return a @ b
        a, b = np.atleast_2d(a)[..., None], (b[:, None] if b.ndim == 1 else b)[..., None, :, :]
        return np.where(a == 0, 0, a * b).sum(-2).reshape(call.output.shape)

    return kernels(MatMul=matmul)


@matmul_skips_zeros.witness
def _(provider):
    model = "(float[1,2] a, float[2,1] b) => (float[1,1] y) { y = MatMul(a, b) }"
    assert np.isnan(run(session(provider, model), floats([0, 1]), floats([np.nan], [1])))


@planted
def scatter_max_drops_nan(bug):
    """The atomic maximum stores an update only if it compares greater."""

    def scatter(call, x, indices, updates):
        if bug and call.attributes["reduction"] == "max":
            updates = np.where(np.isnan(updates), -np.inf, updates)
        return right(call, x, indices, updates)

    return kernels(ScatterElements=scatter)


@scatter_max_drops_nan.witness
def _(provider):
    model = """(float[1] x, float[1] u) => (float[1] y) <int64[1] i = {0}>
        { y = ScatterElements<reduction = "max">(x, i, u) }"""
    assert np.isnan(run(session(provider, model), ones(1), floats(np.nan)))
