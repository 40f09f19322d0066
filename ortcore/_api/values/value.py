"""`OrtValue`: a tensor, sparse tensor, sequence, map or optional, in any memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn, Self

import numpy as np

from ortcore._api.arguments import dimensions, flag, instance_of
from ortcore._api.devices.locating import default_registry, described_memory, named_device
from ortcore._api.devices.memory_info import OrtMemoryInfo
from ortcore._api.values import dlpack
from ortcore._api.values.external import raw_element_type
from ortcore._api.values.sparse import SparseTensor
from ortcore._api.values.sparse_indices import check_indices
from ortcore._api.values.transfers import (
    as_array,
    can_share,
    copied_array,
    device_copy,
    is_viewable,
    overwrite,
    plain_array,
    wait_to_read,
)
from ortcore._api.values.writing import assign_all, check_assignable
from ortcore._memory.copies import tensors_in
from ortcore._memory.device import DeviceState, Memory, owner_of
from ortcore._memory.pending_work import PendingWork
from ortcore.errors import InvalidArgument, InvalidType, NotShareable
from ortcore_providers import (
    Arena,
    Array,
    Data,
    ElementType,
    MapType,
    OptionalType,
    SequenceType,
    Sparse,
    SparseType,
    Tensor,
    TensorType,
    ValueType,
)
from ortcore_providers._for_core import byte_count, publish


class OrtValue:
    """A value that a session takes or returns. Make one with the class methods.

    Its memory lives for as long as it, or any array, capsule or binding made from it, does.
    """

    __slots__ = ("__weakref__", "_array", "_content", "_host", "_type")

    _content: Data
    _array: Array | None
    """Used in place of `_content` for an array that no tensor can view, such as a strided one.

    Reading or writing the value reads or writes this array.
    """
    _host: DeviceState
    _type: ValueType | None

    def __init__(self, *arguments: object) -> None:
        raise InvalidType("Make an OrtValue with a class method, such as ortvalue_from_numpy.")

    @classmethod
    def _wrap(cls, data: Data, host: DeviceState, type: ValueType | None = None) -> Self:
        value = object.__new__(cls)
        value._content, value._array, value._host, value._type = data, None, host, type
        return value

    @classmethod
    def _over(cls, array: Array, host: DeviceState) -> Self:
        """Return a value that shares `array`, whatever its layout."""
        if can_share(array):
            return cls._wrap(Tensor.from_numpy(array), host)
        if array.dtype.hasobject:
            Tensor.from_numpy(array)  # Refuses objects that are not strings.
        value = cls._wrap(None, host, TensorType(ElementType.of(array.dtype)))
        value._array = array.view(np.ndarray)
        return value

    @classmethod
    def _of(cls, given: object, what: str, host: DeviceState) -> OrtValue:
        return given if isinstance(given, OrtValue) else cls._over(plain_array(given, what), host)

    @classmethod
    def _empty(
        cls, shape: Sequence[int], element_type: Any, memory: Memory, arena: Arena | None = None
    ) -> Self:
        memory.device.check()
        memory.device.finish_deferred()
        tensor = (arena or memory.arena).empty(
            raw_element_type(element_type), dimensions(shape), True
        )
        return cls._wrap(tensor, default_registry().host)

    @property
    def _data(self) -> Data:
        """The content as it is now."""
        if self._array is not None:
            return Tensor.from_numpy(self._array)
        if isinstance(self._content, Sparse):
            check_indices(self._content)
        return self._content

    @property
    def _is_plain(self) -> bool:
        """Whether it is a tensor whose elements are in its buffer, unlike strings or `_array`."""
        content = self._content
        return isinstance(content, Tensor) and content.element_type is not ElementType.STRING

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        """Make a value from an array.

        On the CPU the two share memory, so each sees the other's writes. For any other device, the
        array is copied there.
        """
        registry, array = default_registry(), plain_array(numpy_obj, "numpy_obj")
        device = named_device(registry, device_type, device_id, vendor_id)
        if device is registry.host:
            return cls._over(array, device)
        if ElementType.of(array.dtype) is ElementType.STRING:
            raise InvalidArgument(f"Strings stay in host memory, and cannot go to {device}.")
        host = registry.host
        return cls._wrap(device_copy(Tensor.from_numpy(array), device.default, host), host)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> Self:
        """Share an array, reading its bits as another type of the same size.

        For a sub-byte type the shape is still the array's, and its first bytes hold the elements,
        packed. An array of the ml_dtypes type itself is taken as it is.
        """
        array = plain_array(data, "data")
        wanted = raw_element_type(onnx_element_type, "onnx_element_type")
        if array.dtype == wanted.dtype:
            return cls.ortvalue_from_numpy(array)
        if array.itemsize != wanted.dtype.itemsize or array.dtype.hasobject:
            raise InvalidArgument(
                f"An array of {array.dtype} cannot be read as {wanted}, whose items are "
                f"{wanted.dtype.itemsize} bytes in size."
            )
        if not array.dtype.isnative:
            raise InvalidArgument(
                f"The array is {array.dtype}, which is not the host's byte order."
            )
        if wanted.bits >= 8:
            return cls.ortvalue_from_numpy(array.view(wanted.dtype))
        if not array.flags.c_contiguous:
            raise InvalidArgument(f"An array of packed {wanted} must be contiguous.")
        packed = Tensor.from_numpy(array.view(np.uint8)).buffer
        return cls._wrap(Tensor(packed, wanted, array.shape), default_registry().host)

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> Self:
        """Allocate an uninitialised tensor. `memory_info` overrides the device arguments."""
        if memory_info is not None:
            return cls._empty(shape, element_type, described_memory(None, memory_info))
        device = named_device(default_registry(), device_type, device_id, vendor_id)
        return cls._empty(shape, element_type, device.default)

    @classmethod
    def ortvalue_from_sequence(
        cls, tensors: Sequence[Array | OrtValue], /, element_type: Any = None
    ) -> Self:
        """Make a sequence that shares contiguous tensors. Only an empty one needs its type."""
        if not isinstance(tensors, list | tuple):
            raise InvalidType(f"tensors is of type {type(tensors).__name__}, not a list.")
        host = default_registry().host
        values = [cls._of(item, f"tensors[{index}]", host) for index, item in enumerate(tensors)]
        for value in values:
            if value.element_type() != ElementType.STRING:
                value._in_place("An item of a sequence")
        types = {ElementType(value.element_type()) for value in values}
        types |= set() if element_type is None else {ElementType.of(element_type)}
        if len(types) != 1:
            found = " and ".join(sorted(map(str, types))) or "none; give element_type"
            raise InvalidArgument(f"A sequence has one element type, but this has {found}.")
        items: list[Data] = [value._tensor("An item of a sequence") for value in values]
        return cls._wrap(items, host, SequenceType(TensorType(types.pop())))

    @classmethod
    def ort_value_from_sparse_tensor(cls, sparse_tensor: SparseTensor) -> Self:
        """Make a value that shares a sparse tensor's memory."""
        instance_of(SparseTensor, sparse_tensor, "sparse_tensor")
        return cls._wrap(sparse_tensor._data, sparse_tensor._host)

    @classmethod
    def from_dlpack(cls, data: Any, /, is_bool_tensor: bool = False) -> Self:
        """Share the memory of an object with `__dlpack__`, or of a capsule, which is consumed.

        `is_bool_tensor` reads uint8 as bool, for producers older than DLPack's bool type.
        """
        registry, as_bool = default_registry(), flag(is_bool_tensor, "is_bool_tensor")
        tensor = dlpack.from_dlpack_object(data, registry, share=True, as_bool=as_bool)
        return cls._wrap(tensor, registry.host)

    def has_value(self) -> bool:
        """Return False for an empty optional, and for an output that no run has produced yet."""
        return self._content is not None or self._array is not None

    def is_tensor(self) -> bool:
        """Whether it holds a dense tensor."""
        return isinstance(self._content, Tensor) or self._array is not None

    def is_sparse_tensor(self) -> bool:
        """Whether it holds a sparse tensor."""
        return isinstance(self._content, Sparse)

    def is_tensor_sequence(self) -> bool:
        """Whether it holds a sequence of dense tensors."""
        kind = self._value_type() if isinstance(self._content, list) else None
        return isinstance(kind, SequenceType) and isinstance(kind.element, TensorType)

    def data_type(self) -> str:
        """Return the type in ONNX's notation, such as `tensor(float)`."""
        return str(self._value_type())

    def element_type(self) -> int:
        """Return the ONNX number of the elements' type."""
        kind = self._value_type()
        while not isinstance(kind, TensorType | SparseType):
            kind = kind.value if isinstance(kind, MapType) else kind.element
        return int(kind.element_type)

    def shape(self) -> list[int]:
        """Return a tensor's shape, or a sparse tensor's dense shape."""
        if isinstance(self._content, Sparse):
            return list(self._content.dense_shape)
        return list((self._tensor("shape()") if self._array is None else self._array).shape)

    def tensor_size_in_bytes(self) -> int:
        """Return a tensor's size. Sub-byte elements are packed, and strings count as UTF-8."""
        if self.is_tensor() and self.element_type() != ElementType.STRING:
            return byte_count(self.element_type(), self.shape())
        strings = self._tensor("tensor_size_in_bytes()").numpy()
        return sum(len(text.encode(errors="surrogatepass")) for text in strings.flat)

    def device_name(self) -> str:
        """Return the label of the device whose memory holds the value, such as "cpu" or "cuda"."""
        tensors = tensors_in(self._content)
        device = owner_of(tensors[0].buffer) if tensors else None
        return "cpu" if device is None else device.label

    def data_ptr(self) -> int:
        """Return the address of the first element on its device; 0 for an empty tensor."""
        tensor = self._in_place("data_ptr()")
        buffer = tensor.buffer
        if buffer.nbytes and not buffer.address:
            raise InvalidArgument(f"There are no pointers into {buffer.memory}.")
        wait_to_read(tensor)
        return buffer.address if buffer.nbytes else 0

    def as_sparse_tensor(self) -> SparseTensor:
        """Return the sparse tensor that it holds, without copying it."""
        if not isinstance(self._content, Sparse):
            raise InvalidArgument(f"as_sparse_tensor() needs a sparse tensor, not {self!r}.")
        return SparseTensor(self._content, self._host)

    def numpy(self) -> Any:
        """Return a view where the host can use the memory in place, and otherwise a copy.

        A view keeps the memory alive. A sequence gives a list, and a map a dict.
        """
        if self._array is not None and self._value_type() != TensorType(ElementType.STRING):
            return self._array.view()
        data = self._data
        if data is None or isinstance(data, Sparse):
            remedy = " Use as_sparse_tensor()." if data else ""
            raise InvalidArgument(f"numpy() cannot give an array for {self!r}.{remedy}")
        return to_python(data, self._host, copy=False)

    def update_inplace(self, data: Array | OrtValue) -> None:
        """Overwrite the tensor, at its address, with as many elements of the same type."""
        if type(data) is np.ndarray and overwrite(self._content, data):
            return
        source = self._of(data, "data", self._host)
        check_assignable(source, self, "update_inplace")
        assign_all([source], [self], PendingWork(self._host), "update_inplace")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """Convert a tensor for `np.asarray`, as a view if the host can use its memory."""
        copy = None if copy is None else flag(copy, "copy")
        try:
            dtype = None if dtype is None else np.dtype(dtype)
        except (TypeError, ValueError):
            raise InvalidType(f"dtype is {dtype!r:.60}, which is not a NumPy type.") from None
        if self._array is not None and self.element_type() != ElementType.STRING:
            return np.array(self._array.view(), dtype, copy=copy)
        tensor = self._tensor("Conversion to an array")
        if is_viewable(tensor):
            return np.array(as_array(tensor, self._host), dtype, copy=copy)
        if copy is False:
            raise InvalidArgument(f"{self!r} cannot become an array without a copy.")
        return np.asarray(copied_array(tensor, self._host), dtype)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Export a tensor through DLPack, or raise `NotShareable`."""
        copy = None if copy is None else flag(copy, "copy")
        if self._array is not None:
            # A sub-byte array can only be exported packed, so that copy need not be asked for.
            if not (copy or (copy is None and ElementType(self.element_type()).bits < 8)):
                self._in_place("DLPack", NotShareable)
            copy = True
        tensor = self._tensor("DLPack", NotShareable)
        return dlpack.to_capsule(tensor, self._host, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        """Return the DLPack device type and number of the tensor's memory."""
        if self._array is not None:
            return dlpack.CPU, 0
        return dlpack.dlpack_device(self._tensor("DLPack", NotShareable).buffer)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return dlpack.cuda_array_interface(self._content)

    def __reduce__(self) -> NoReturn:
        raise InvalidType("An OrtValue cannot be pickled or copied. Use its numpy() instead.")

    def __repr__(self) -> str:
        if not self.has_value():
            return "<OrtValue with no value>"
        shape = self.shape() if self.is_tensor() or self.is_sparse_tensor() else ""
        return f"<OrtValue {self.data_type()}{shape} on {self.device_name()}>"

    def _value_type(self) -> ValueType:
        if isinstance(self._content, Tensor):
            return TensorType(self._content.element_type)
        if isinstance(self._content, Sparse):
            return SparseType(self._content.values.element_type)
        if self._type is None:
            raise InvalidArgument("The OrtValue holds nothing that has a known type.")
        if isinstance(self._type, OptionalType) and self.has_value():
            return self._type.element
        return self._type

    def _tensor(self, user: str, error: type[InvalidArgument] = InvalidArgument) -> Tensor:
        if not isinstance(data := self._data, Tensor):
            raise error(f"{user} needs a tensor, not {self!r}.")
        return data

    def _in_place(self, user: str, error: type[InvalidArgument] = InvalidArgument) -> Tensor:
        if self.is_tensor() and not self._is_plain:
            raise error(
                f"{user} needs dense memory, but {self!r} holds strings, or an array that is not "
                "contiguous, aligned, in the host's byte order and of whole bytes. Copy the array, "
                "or allocate a value and call update_inplace."
            )
        return self._tensor(user, error)


def to_python(data: Data, host: DeviceState, *, copy: bool) -> Any:
    """Return arrays, lists and dicts. With `copy`, they share nothing with `data`."""
    if isinstance(data, Tensor):
        return copied_array(data, host) if copy else as_array(data, host)
    if isinstance(data, list):
        return [to_python(item, host, copy=copy) for item in data]
    if isinstance(data, Sparse):
        return SparseTensor(data, host)._copy_to(host) if copy else SparseTensor(data, host)
    return None if data is None else dict(data)


publish("ortcore", [OrtValue])
