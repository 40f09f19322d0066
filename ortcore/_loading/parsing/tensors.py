"""Turns stored tensors into constants. Sizes are checked at once; data is read when wanted."""

from __future__ import annotations

import math

import numpy as np

from ortcore._loading import limits
from ortcore._loading.files.external import ExternalData
from ortcore._loading.files.sources import Memory, Source
from ortcore._loading.parsing.messages import AttributeProto, SparseTensorProto, TensorProto
from ortcore._loading.parsing.protos import element_type_from
from ortcore._loading.parsing.scan import SMALL_BYTES, Skeleton
from ortcore.errors import InvalidGraph
from ortcore_providers import Array, Constant, ElementType, Tensor

_WIDE_FIELDS = {
    ElementType.FLOAT: "float_data",
    ElementType.COMPLEX64: "float_data",
    ElementType.DOUBLE: "double_data",
    ElementType.COMPLEX128: "double_data",
    ElementType.INT64: "int64_data",
    ElementType.UINT32: "uint64_data",
    ElementType.UINT64: "uint64_data",
}


class Tensors:
    """Reads the tensors of one model, or with no arguments those that hold their own data."""

    def __init__(
        self, skeleton: Skeleton | None = None, external: ExternalData | None = None
    ) -> None:
        self._skeleton = skeleton
        self.external = external
        self._densified_bytes = 0
        self.densified: list[Constant] = []
        self._by_place: dict[object, Constant] = {}

    def dense(self, proto: TensorProto, name: str) -> Constant:
        what = f"Tensor {name!r}"
        element_type = element_type_from(proto.data_type, what)
        shape = _checked_shape(proto.dims, what)
        if element_type is ElementType.STRING:
            return _strings(proto, shape, what)
        nbytes = (math.prod(shape) * element_type.bits + 7) // 8
        source, offset = self._locate(proto, element_type, shape, nbytes, what)
        if nbytes > SMALL_BYTES and proto.data_location == proto.EXTERNAL and self.external:
            # Tied weights are one constant, however many tensors point at them.
            place = source, offset, element_type, shape
            if place not in self._by_place:
                self.external.count_use(what, source, nbytes)
                self._by_place[place] = _stored(source, offset, nbytes, element_type, shape)
            return self._by_place[place]
        return _stored(source, offset, nbytes, element_type, shape)

    def cut_list(self, stand_in: AttributeProto) -> AttributeProto | None:
        """Return the list attribute that the scan cut out, if `stand_in` holds its place."""
        return self._skeleton.cut_list(stand_in) if self._skeleton else None

    def sparse(self, proto: SparseTensorProto, name: str) -> Constant:
        """Return the dense form of a sparse tensor."""
        what = f"Sparse tensor {name!r}"
        shape = _checked_shape(proto.dims, what)
        values = self.dense(proto.values, name)
        element_type, size = values.element_type, math.prod(shape)
        self._densified_bytes += size * element_type.dtype.itemsize
        if self._densified_bytes > limits.MAX_DENSIFIED_BYTES:
            raise InvalidGraph(
                f"{what} of shape {list(shape)} takes the dense size of the model's sparse "
                f"tensors past the limit of {limits.MAX_DENSIFIED_BYTES:,} bytes."
            )
        positions = np.zeros(0, np.int64)
        if values.size:
            positions = _positions(self.dense(proto.indices, name), values.shape, shape, what)
        entries = values.numpy().ravel()

        def read() -> Tensor:
            dense = np.zeros(size, element_type.dtype)
            if element_type is ElementType.STRING:
                dense[:] = ""
            dense[positions] = entries
            return Tensor.from_numpy(dense.reshape(shape))

        self.densified.append(Constant(element_type, shape, read))
        return self.densified[-1]

    def _locate(
        self,
        proto: TensorProto,
        element_type: ElementType,
        shape: tuple[int, ...],
        nbytes: int,
        what: str,
    ) -> tuple[Source, int]:
        source: Source
        if proto.data_location == TensorProto.EXTERNAL and self.external:
            entries = {entry.key: entry.value for entry in proto.external_data}
            return self.external.locate(what, entries, nbytes)
        if proto.has("segment"):
            offset, end = proto.segment.begin, proto.segment.end
            if self._skeleton is None or (offset, end) not in self._skeleton.cuts:
                raise InvalidGraph(f"{what} is stored in segments, which are not supported.")
            field = self._skeleton.cuts[offset, end]
            if field not in ("raw_data", _WIDE_FIELDS.get(element_type, "int32_data")):
                raise InvalidGraph(f"{what} is {element_type}, but its data is in {field}.")
            source, stored = self._skeleton.source, end - offset
        else:
            source = Memory(proto.raw_data or _typed_data(proto, element_type), what)
            offset, stored = 0, source.size
        if stored != nbytes:
            raise InvalidGraph(
                f"{what} is corrupt: its declared shape {list(shape)} of {element_type} has a "
                f"size of {nbytes} bytes, but its data has {stored}."
            )
        return source, offset


def _stored(
    source: Source, offset: int, nbytes: int, element_type: ElementType, shape: tuple[int, ...]
) -> Constant:
    def read() -> Tensor:
        data = source.buffer(offset, nbytes, element_type.dtype.itemsize)
        if element_type is ElementType.BOOL:  # Native code may assume that a bool is 0 or 1.
            data = Tensor.from_numpy(data.numpy() != 0).buffer
        return Tensor(data, element_type, shape)

    if nbytes <= SMALL_BYTES:  # Sizes, axes and scalars, which every pass looks at.
        tensor = read()
        return Constant(element_type, shape, lambda: tensor)
    return Constant(element_type, shape, read)


def _checked_shape(dimensions: Array, what: str) -> tuple[int, ...]:
    shape = tuple(dimensions.tolist())
    if len(shape) > limits.MAX_RANK:
        raise InvalidGraph(f"{what} has rank {len(shape)}; the limit is {limits.MAX_RANK}.")
    if shape and (min(shape) < 0 or math.prod(filter(None, shape)) >= 2**59):
        raise InvalidGraph(f"{what} declares the shape {list(shape)}: negative, or too large.")
    return shape


def _typed_data(proto: TensorProto, element_type: ElementType) -> bytes:
    """Return the raw form of data that is stored as a list of numbers."""
    entries: Array = getattr(proto, _WIDE_FIELDS.get(element_type, "int32_data"))
    if element_type is ElementType.BOOL:
        return bytes((entries != 0).tobytes())
    if element_type.bits == 6:  # One to an entry, whereas 2- and 4-bit elements come packed.
        bits = np.unpackbits(entries.astype(np.uint8)[:, None], 1, 6, "little")
        return np.packbits(bits, bitorder="little").tobytes()
    if element_type.dtype.itemsize < entries.itemsize:
        return entries.astype(f"u{element_type.dtype.itemsize}").tobytes()
    return entries.tobytes()


def _strings(proto: TensorProto, shape: tuple[int, ...], what: str) -> Constant:
    if len(proto.string_data) != math.prod(shape):
        raise InvalidGraph(
            f"{what} is corrupt: its declared shape {list(shape)} has a size of "
            f"{math.prod(shape)} strings, but its data has {len(proto.string_data)}."
        )
    try:
        strings = [entry.decode() for entry in proto.string_data]
    except UnicodeDecodeError as error:
        raise InvalidGraph(f"{what} holds {error.object[:40]!r}, which is not UTF-8.") from None
    return Constant.from_numpy(np.array(strings, object).reshape(shape))


def _positions(
    stored: Constant, values_shape: tuple[int, ...], shape: tuple[int, ...], what: str
) -> Array:
    """Return the place of each of a sparse tensor's values in its flattened dense form."""
    count = values_shape[0] if len(values_shape) == 1 else -1
    if stored.element_type.dtype.kind != "i" or stored.shape not in ((count,), (count, len(shape))):
        raise InvalidGraph(
            f"{what} has values of shape {list(values_shape)} and {stored.element_type} indices of "
            f"shape {list(stored.shape)}; expected [n] values, and [n] or [n, rank] integers."
        )
    indices = stored.numpy().astype(np.int64)
    bounds = np.array(shape if indices.ndim == 2 else math.prod(shape), np.int64)
    if (outside := (indices < 0) | (indices >= bounds)).any():
        raise InvalidGraph(
            f"{what} has the index {indices[outside][0]}, out of range for shape {list(shape)}."
        )
    if indices.ndim == 2:
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        indices = indices @ np.array(strides, np.int64)
    if np.unique(indices).size != count:
        raise InvalidGraph(f"{what} gives the same index more than once.")
    return indices
