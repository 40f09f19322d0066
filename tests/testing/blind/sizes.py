"""Sizes past a launch limit or a tile, and unusual but legal attributes."""

import dataclasses
import math

import numpy as np

from tests.testing.blind.parts import (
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
def softmax_takes_the_maximum_of_one_block(bug):
    """The shift is the maximum of the first 1024 elements, so a large later one overflows."""

    def softmax(call, x):
        rows = np.moveaxis(x, call.geometry, -1)
        powers = np.exp(rows - (rows[..., :1024] if bug else rows).max(-1, keepdims=True))
        return np.moveaxis(powers / powers.sum(-1, np.float64, keepdims=True), -1, call.geometry)

    return kernels(Softmax=softmax)


@softmax_takes_the_maximum_of_one_block.witness
def _(provider):
    left_padded = np.repeat(floats(-np.inf, 0), 1024)
    model = "(float[n] x) => (float[n] y) { y = Softmax(x) }"
    assert_close(run(session(provider, model), left_padded).sum(), 1)


@planted
def matmul_batch_is_a_grid_axis(bug):
    """The batch is the grid's third axis, which ends at 65535."""

    def matmul(call, a, b):
        y = np.ascontiguousarray(a @ b)
        if bug:
            y.reshape(math.prod(call.geometry.batch), -1)[65535:] = 0
        return y.reshape(call.output.shape)

    return kernels(MatMul=matmul)


@matmul_batch_is_a_grid_axis.witness
def _(provider):
    model = "(float[n,2,2] x) => (float[n,2,2] y) { y = MatMul(x, x) }"
    assert_close(run(session(provider, model), ones(70000, 2, 2)), 2)


@planted
def scan_carries_from_one_block_only(bug):
    """Each block of 1024 adds the total of the block before it, and not those of all before it."""

    def cumulative_sum(call, x):
        y = right(call, x.astype(np.float64))
        if bug:
            sums = np.moveaxis(y, call.geometry, 0)[:: -1 if call.attributes["reverse"] else 1]
            blocks = np.arange(2048, len(sums)) // 1024
            sums[2048:] -= sums[(blocks - 1) * 1024 - 1 + call.attributes["exclusive"]]
        return y

    return kernels(CumSum=cumulative_sum)


@scan_carries_from_one_block_only.witness
def _(provider):
    model = "(float[n] x) => (float[n] y) <int64 axis = {0}> { y = CumSum(x, axis) }"
    assert run(session(provider, model), ones(3000))[-1] == 3000


@planted
def depthwise_path_ignores_dilations(bug):
    """The general kernel dilates, but the one for a filter on each channel does not."""

    def conv(call, x, w, bias=None):
        if bug and 1 < call.attributes["group"] == x.shape[1] == len(w):
            call.geometry = dataclasses.replace(call.geometry, dilations=(1,) * (x.ndim - 2))
        return right(call, x, w, bias)

    return kernels(Conv=conv)


@depthwise_path_ignores_dilations.witness
def _(provider):
    model = """(float[1,2,3] x) => (float[1,2,1] y) <float[2,1,2] w = {1, 1, 1, 1}>
        { y = Conv<group = 2, dilations = [2]>(x, w) }"""
    assert_close(run(session(provider, model), floats([[1, 2, 4], [1, 2, 4]])), 5)


@planted
def concat_restarts_at_each_launch(bug):
    """A launch binds eight inputs, and the next launch starts again at offset 0."""

    def concat(call, *parts):
        y = np.zeros(call.output.shape, parts[0].dtype)
        target, offset = np.moveaxis(y, call.geometry, 0), 0
        for index, part in enumerate(parts):
            offset = 0 if bug and index % 8 == 0 else offset
            target[offset : offset + part.shape[call.geometry]] = np.moveaxis(
                part, call.geometry, 0
            )
            offset += part.shape[call.geometry]
        return y

    return kernels(Concat=concat)


@concat_restarts_at_each_launch.witness
def _(provider):
    model = "(float[1] x) => (float[9] y) { y = Concat<axis = 0>(x, x, x, x, x, x, x, x, x) }"
    assert_close(run(session(provider, model), ones(1)), 1)


@planted
def gather_elements_takes_strides_from_the_indices(bug):
    """That is right unless the indices are smaller than the data on a later axis."""

    def gather_elements(call, x, indices):
        if bug:
            shape = list(indices.shape)
            shape[call.geometry] = x.shape[call.geometry]
            x = x.ravel()[: math.prod(shape)].reshape(shape)
        return right(call, x, indices)

    return kernels(GatherElements=gather_elements)


@gather_elements_takes_strides_from_the_indices.witness
def _(provider):
    model = "(float[2,2] x) => (float[1,1] y) <int64[1,1] i = {1}> { y = GatherElements(x, i) }"
    assert_close(run(session(provider, model), floats([1, 2], [3, 4])), 3)


@planted
def arg_max_merges_blocks_first_to_last(bug):
    """Each block of 256 heeds `select_last_index`, but the earliest of tied blocks always wins."""

    def arg_max(call, x):
        if bug and call.attributes["select_last_index"]:
            rows = np.moveaxis(x, call.geometry, -1)
            end = (rows.argmax(-1, keepdims=True) // 256 + 1) * 256
            rows = np.where(np.arange(rows.shape[-1]) < end, rows, -np.inf)
            x = np.moveaxis(rows, -1, call.geometry)
        return right(call, x)

    return kernels(ArgMax=arg_max)


@arg_max_merges_blocks_first_to_last.witness
def _(provider):
    model = "(float[n] x) => (int64[1] y) { y = ArgMax<select_last_index = 1>(x) }"
    assert run(session(provider, model), ones(300)) == 299


@planted
def slice_has_offsets_for_four_axes(bug):
    """The descriptor has four axes. A host loop covers any before them, and it counts from 0."""

    def slice_(call, x):
        if bug:
            outer = [range(len(taken)) for taken in call.geometry[:-4]]
            call.geometry = (*outer, *call.geometry[-4:])
        return right(call, x)

    return kernels(Slice=slice_)


@slice_has_offsets_for_four_axes.witness
def _(provider):
    model = """(float[3,1,1,1,1] qkv) => (float[1,1,1,1,1] k) <int64[1] s = {1}, int64[1] e = {2}>
        { k = Slice(qkv, s, e) }"""
    assert_close(run(session(provider, model), floats(1, 2, 3).reshape(3, 1, 1, 1, 1)), 2)


@planted
def wrap_padding_goes_round_once(bug):
    """An index is moved by one length and then clamped, which is too little for a wider pad."""

    def pad(call, x, value=None):
        if not bug or call.attributes["mode"] != "wrap":
            return right(call, x, value)
        for axis, (before, after) in enumerate(call.geometry):
            kept = np.arange(max(-before, 0), x.shape[axis] + min(after, 0))
            index = np.arange(-max(before, 0), len(kept) + max(after, 0))
            index += len(kept) * (index < 0) - len(kept) * (index >= len(kept))
            x = x.take(kept.take(index, mode="clip"), axis)
        return x

    return kernels(Pad=pad)


@wrap_padding_goes_round_once.witness
def _(provider):
    model = """(float[2] x) => (float[5] y) <int64[2] p = {0, 3}>
        { y = Pad<mode = "wrap">(x, p) }"""
    assert_close(run(session(provider, model), floats(1, 2)), [1, 2, 1, 2, 1])
