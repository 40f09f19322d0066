"""Sparse tensors, as scripts see them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ortcore._api.arguments import dimensions, instance_of
from ortcore._api.devices.enums import OrtSparseFormat
from ortcore._api.devices.locating import default_registry
from ortcore._api.devices.ort_device import OrtDevice, described_device
from ortcore._api.values.sparse_indices import check_indices, index_tensor
from ortcore._api.values.transfers import as_array, device_copy, plain_array
from ortcore._memory.copies import map_tensors
from ortcore._memory.device import DeviceState, owner_of
from ortcore.errors import InvalidArgument
from ortcore_providers import Array, ElementType, Sparse, SparseType, Tensor
from ortcore_providers._for_core import byte_count, publish

_FORMATS = {
    "coo": OrtSparseFormat.ORT_SPARSE_COO,
    "csr": OrtSparseFormat.ORT_SPARSE_CSRC,
    "block": OrtSparseFormat.ORT_SPARSE_BLOCK_SPARSE,
}


class SparseTensor:
    """A COO, CSR or block-sparse tensor.

    On the CPU it shares contiguous values and indices with the arrays that it was made from, and
    keeps them alive. What it returns is read-only.
    """

    def __init__(self, data: Sparse, host: DeviceState) -> None:
        self._data = instance_of(Sparse, data, "data")
        self._host = host

    @classmethod
    def sparse_coo_from_numpy(
        cls, dense_shape: Sequence[int], values: Array, coo_indices: Array, ort_device: OrtDevice
    ) -> SparseTensor:
        """Make a tensor in coordinate format on a device.

        `coo_indices` are linear, of shape `[n]`, or coordinates, of shape `[n, rank]` or `[n *
        rank]`. As in ONNX, they must ascend, with no repeats.
        """
        return cls._make("coo", dense_shape, values, {"coo_indices": coo_indices}, ort_device)

    @classmethod
    def sparse_csr_from_numpy(
        cls,
        dense_shape: Sequence[int],
        values: Array,
        inner_indices: Array,
        outer_indices: Array,
        ort_device: OrtDevice,
    ) -> SparseTensor:
        """Make a matrix in compressed sparse row format on a device.

        `inner_indices` are the columns of the values, ascending within each row. `outer_indices`
        are the start of each row, followed by the number of values.
        """
        indices = {"inner_indices": inner_indices, "outer_indices": outer_indices}
        return cls._make("csr", dense_shape, values, indices, ort_device)

    @classmethod
    def blocksparse_from_numpy(
        cls, dense_shape: Sequence[int], values: Array, indices: Array, ort_device: OrtDevice
    ) -> SparseTensor:
        """Make a block-sparse matrix on a device.

        `values` has the shape `[blocks, height, width]`. `indices` has the shape `[2, blocks]`, and
        gives each block's row and column, counted in blocks.
        """
        return cls._make("block", dense_shape, values, {"indices": indices}, ort_device)

    @classmethod
    def _make(
        cls,
        layout: Literal["coo", "csr", "block"],
        dense_shape: Sequence[int],
        values: Array,
        indices: dict[str, Array],
        ort_device: OrtDevice,
    ) -> SparseTensor:
        registry = default_registry()
        device, shape = (
            described_device(registry, ort_device),
            dimensions(dense_shape, "dense_shape"),
        )
        byte_count(ElementType.UINT8, shape)
        index_type = np.int32 if layout == "block" else np.int64
        parts = tuple(index_tensor(part, index_type, name) for name, part in indices.items())
        content = Tensor.from_numpy(
            plain_array(instance_of(np.ndarray, values, "values"), "values")
        )
        count, rank = math.prod(content.shape), len(shape)
        if layout == "coo" and count and rank > 1 and parts[0].shape == (count * rank,):
            parts = (Tensor(parts[0].buffer, parts[0].element_type, (count, rank)),)
        sparse = cls(Sparse(layout, shape, content, parts), registry.host)
        check_indices(sparse._data)
        return sparse if device is registry.host else sparse._copy_to(device)

    def values(self) -> Array:
        """Return the stored values, on the host."""
        return self._read(self._data.values)

    def as_coo_view(self) -> SparseIndexView:
        """Return the indices of a COO tensor. Any other format is an error."""
        return SparseIndexView(*self._indices("coo"))

    def as_csrc_view(self) -> SparseCsrView:
        """Return the indices of a CSR tensor. Any other format is an error."""
        return SparseCsrView(*self._indices("csr"))

    def as_blocksparse_view(self) -> SparseIndexView:
        """Return the indices of a block-sparse tensor. Any other format is an error."""
        return SparseIndexView(*self._indices("block"))

    def to_device(self, ort_device: OrtDevice) -> SparseTensor:
        """Return a copy in the default memory of any device, the CPU included."""
        return self._copy_to(described_device(default_registry(), ort_device))

    def to_cuda(self, ort_device: OrtDevice) -> SparseTensor:
        """Like `to_device`, for a device other than the CPU."""
        if instance_of(OrtDevice, ort_device, "ort_device")._name == "cpu":
            raise InvalidArgument("to_cuda was given the CPU. To copy there, use to_device.")
        return self.to_device(ort_device)

    def format(self) -> OrtSparseFormat:
        """Return the storage format."""
        return _FORMATS[self._data.format]

    def dense_shape(self) -> list[int]:
        """Return the shape of the equivalent dense tensor."""
        return list(self._data.dense_shape)

    def data_type(self) -> str:
        """Return the type in ONNX's notation, such as `sparse_tensor(float)`."""
        return str(SparseType(self._data.values.element_type))

    def device_name(self) -> str:
        """Return the label of the device that holds it, such as "cpu" or "cuda"."""
        device = owner_of(self._data.values.buffer)
        return "cpu" if device is None else device.label

    def __deepcopy__(self, memo: object) -> SparseTensor:
        return self._copy_to(owner_of(self._data.values.buffer) or self._host)

    def __repr__(self) -> str:
        return (
            f"<SparseTensor {self._data.format} {self._data.values.element_type}"
            f"{self.dense_shape()} with {self._data.values.size} values on {self.device_name()}>"
        )

    def _checked(self) -> Sparse:
        check_indices(self._data)
        return self._data

    def _copy_to(self, device: DeviceState) -> SparseTensor:
        if self._data.values.element_type is ElementType.STRING and not device.is_host:
            raise InvalidArgument(f"Strings stay in host memory, and cannot go to {device}.")
        copy = map_tensors(
            self._checked(), lambda part: device_copy(part, device.default, self._host)
        )
        return SparseTensor(instance_of(Sparse, copy, "The copy"), self._host)

    def _indices(self, layout: str) -> list[Array]:
        if self._data.format != layout:
            raise InvalidArgument(
                f"The sparse tensor's format is {self.format().name}, not {_FORMATS[layout].name}."
            )
        return [self._read(part) for part in self._data.indices]

    def _read(self, tensor: Tensor) -> Array:
        array = as_array(tensor, self._host)
        array.flags.writeable = False
        return array


@dataclass(frozen=True, slots=True, eq=False)
class SparseIndexView:
    """The indices of a COO or block-sparse `SparseTensor`."""

    _indices: Array

    def indices(self) -> Array:
        """Return them as a read-only array."""
        return self._indices


@dataclass(frozen=True, slots=True, eq=False)
class SparseCsrView:
    """The indices of a CSR `SparseTensor`."""

    _inner: Array
    _outer: Array

    def inner(self) -> Array:
        """Return the column of each value."""
        return self._inner

    def outer(self) -> Array:
        """Return the start of each row, followed by the number of values."""
        return self._outer


publish("ortcore", [SparseCsrView, SparseIndexView, SparseTensor])
