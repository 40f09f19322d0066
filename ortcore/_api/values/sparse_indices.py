"""Checks a sparse tensor's indices against its values and its dense shape."""

from __future__ import annotations

import math

import numpy as np

from ortcore.errors import InvalidArgument
from ortcore_providers import Array, Sparse, Tensor


def index_tensor(given: Array, index_type: type[np.signedinteger], what: str) -> Tensor:
    try:
        array = np.asarray(given)
    except ValueError:
        raise InvalidArgument(f"{what} are nested lists that differ in length.") from None
    if array.size and array.dtype.kind not in "iu":
        raise InvalidArgument(f"{what} are {array.dtype}, where integers are expected.")
    converted = array.astype(index_type, copy=False)
    if converted is not array and not np.array_equal(converted, array):
        raise InvalidArgument(f"A sparse index is out of range: it does not fit {converted.dtype}.")
    return Tensor.from_numpy(converted)


def check_indices(sparse: Sparse) -> None:
    """Check indices that are in a caller's arrays, which may have changed at any time."""
    if any(part.buffer.memory is not None for part in sparse.indices):
        return
    indices = [part.numpy() for part in sparse.indices]
    shape, values = sparse.dense_shape, sparse.values.shape
    if sparse.format != "coo" and len(shape) != 2:
        raise InvalidArgument(f"A {sparse.format} tensor is a matrix, not of shape {list(shape)}.")
    if sparse.format == "block":
        if sparse.values.size or indices[0].size:
            _check_blocks(shape, values, *indices)
    elif len(values) != 1:
        raise InvalidArgument(f"Sparse values have shape {list(values)}, where [n] is expected.")
    elif sparse.format == "csr":
        _check_rows(shape, values[0], *indices)
    else:
        _check_shape("COO indices", indices[0], values, (*values, len(shape)))
        _check_range("COO index", indices[0], shape if indices[0].ndim == 2 else math.prod(shape))
        if (position := _first_not_rising(_linear(indices[0], shape))) is not None:
            raise _disordered("COO index", indices[0], position, "")


def _check_rows(shape: tuple[int, ...], count: int, inner: Array, outer: Array) -> None:
    _check_shape("CSR inner indices", inner, (count,))
    _check_range("CSR inner index", inner, shape[1])
    if count or outer.size:
        _check_shape("CSR outer indices", outer, (shape[0] + 1,))
        if outer[0] != 0 or outer[-1] != count or (outer[1:] < outer[:-1]).any():
            raise InvalidArgument(
                f"CSR outer indices are out of range or order: they must rise from 0 to {count}, "
                f"the number of values, but are {np.array2string(outer, threshold=12)}."
            )
        rows = np.repeat(np.arange(shape[0]), np.diff(outer))
        if (position := _first_not_rising(rows * shape[1] + inner)) is not None:
            raise _disordered("CSR inner index", inner, position, " within a row")


def _check_blocks(shape: tuple[int, ...], values: tuple[int, ...], indices: Array) -> None:
    if len(values) != 3 or 0 in values[1:] or shape[0] % values[1] or shape[1] % values[2]:
        raise InvalidArgument(
            f"Block-sparse values have shape {list(values)}, where [blocks, height, width] is "
            f"expected, with blocks that tile {list(shape)}."
        )
    _check_shape("Block indices", indices, (2, values[0]))
    grid = shape[0] // values[1], shape[1] // values[2]
    _check_range("block index", indices.T, grid)
    order = np.argsort(places := _linear(indices.T, grid), kind="stable")
    if (rank := _first_not_rising(places[order])) is not None:
        raise InvalidArgument(
            f"The block index {indices.T[order[rank]].tolist()}, at position {order[rank]}, is "
            f"also at position {order[rank - 1]}. Each block may be given only once."
        )


def _linear(indices: Array, shape: tuple[int, ...]) -> Array:
    """Return the place of each index, which must be in range, in the flattened tensor."""
    if indices.ndim == 1 or not len(indices):
        return indices.ravel()
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return indices @ np.array(strides, np.int64)


def _first_not_rising(places: Array) -> int | None:
    falls = np.flatnonzero(places[1:] <= places[:-1])
    return int(falls[0]) + 1 if falls.size else None


def _disordered(what: str, indices: Array, position: int, scope: str) -> InvalidArgument:
    return InvalidArgument(
        f"The {what} {indices[position].tolist()}, at position {position}, follows "
        f"{indices[position - 1].tolist()}, but indices must ascend{scope}, with no repeats. Sort "
        "them and add up repeats, as SciPy's sum_duplicates() and PyTorch's coalesce() do."
    )


def _check_shape(what: str, indices: Array, *allowed: tuple[int, ...]) -> None:
    if indices.shape not in allowed:
        expected = " or ".join(str(list(shape)) for shape in allowed)
        raise InvalidArgument(f"{what} have shape {list(indices.shape)}, but must be {expected}.")


def _check_range(what: str, indices: Array, limit: int | tuple[int, ...]) -> None:
    if len(outside := np.argwhere((indices < 0) | (indices >= np.array(limit)))):
        position = outside[0][0]
        raise InvalidArgument(
            f"The {what} {indices[position].tolist()}, at position {position}, is out of range: "
            f"it must be at least 0 and below {np.array(limit).tolist()}."
        )
