"""One device of an array library: its types, and the conversions to and from its arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ortcore_providers._errors import Fail
from ortcore_providers._graph.element_types import Array, ElementType
from ortcore_providers._imports import call_importing, import_atomically
from ortcore_providers._kernels.arrays.blocks import Block
from ortcore_providers._native import Tensor, export_dlpack

HALVES = (ElementType.FLOAT16, ElementType.BFLOAT16)
FLOATS = (ElementType.FLOAT, ElementType.DOUBLE, *HALVES)
SIGNED = tuple(map(ElementType.of, ("i1", "i2", "i4", "i8")))
UNSIGNED = tuple(map(ElementType.of, ("u1", "u2", "u4", "u8")))
INTEGERS = (*SIGNED, *UNSIGNED)
NUMBERS = (*FLOATS, *INTEGERS)
EVERYTHING = (*NUMBERS, ElementType.BOOL)


class ArrayLibrary:
    """One device of an array library, and how values get to and from it.

    The defaults use only the array API standard, so they copy through NumPy. A subclass whose
    device has memory of its own overrides `load` and `store`, and can then share that memory.
    """

    def __init__(self, module: Any, device: Any = None) -> None:
        """`module` is the library, such as `torch`. `device` is by default its default one."""
        sample = module.asarray(False, device=device)
        compat = import_atomically("array_api_compat")
        self.xp: Any = call_importing(lambda: compat.array_namespace(sample))
        """The library's namespace, as array-api-compat completes it."""
        self.device: Any = compat.device(sample)
        """The library's own object for the device."""
        self.dtypes: Mapping[ElementType, Any] = self._find_dtypes()
        """The library's type for each element type that the device can compute in."""

    def from_numpy(self, array: Array) -> Any:
        """Return a copy of a NumPy array on the device, with the same type."""
        element_type = ElementType.of(array.dtype)
        dtype = self.dtypes[element_type]
        # NumPy has no bfloat16 of its own, so libraries do not agree on how it is passed.
        passed = np.float32 if element_type is ElementType.BFLOAT16 else None
        result = self.xp.asarray(np.array(array, passed, order="C"), device=self.device)
        result = result if passed is None else self.xp.astype(result, dtype)
        if result.dtype != dtype:
            raise Fail(f"The library turned {element_type} into {result.dtype}.")
        return result

    def to_numpy(self, array: Any) -> Array:
        """Return an array's value on the host. It must not be written to."""
        narrow = ElementType.BFLOAT16
        if narrow in self.dtypes and array.dtype == self.dtypes[narrow]:
            return self.to_numpy(self.xp.astype(array, self.xp.float32)).astype(narrow.dtype)
        return np.from_dlpack(self.xp.asarray(array), device="cpu")

    def load(self, tensor: Tensor) -> Any:
        """Return an input or a weight as an array, which may share the tensor's memory."""
        buffer = tensor.buffer
        if isinstance(buffer.handle, Block):
            return buffer.handle.load(self, buffer.offset, tensor.element_type, tensor.shape)
        return self.from_numpy(tensor.numpy())

    def store(self, array: Any, tensor: Tensor) -> None:
        """Make `array` the content of an output, which has its type and shape and is not empty."""
        buffer = tensor.buffer
        if isinstance(buffer.handle, Block):
            buffer.handle.store(self, buffer.offset, array, buffer.nbytes)
        else:
            np.copyto(tensor.numpy(), self.to_numpy(array))

    @staticmethod
    def capsule(tensor: Tensor, device_type: int, device_id: int = 0) -> object:
        """Return a DLPack capsule of a tensor that has an address, for `load` to share it."""
        address = tensor.address or tensor.buffer.host_address
        device = device_type, device_id
        return export_dlpack(tensor, address, device, versioned=True, copied=False)

    def _find_dtypes(self) -> dict[ElementType, Any]:
        xp = self.xp
        named = dict(xp.__array_namespace_info__().dtypes(device=self.device))
        named |= {str(half): getattr(xp, str(half)) for half in HALVES if hasattr(xp, str(half))}
        dtypes = {each: named[str(each)] for each in EVERYTHING if str(each) in named}
        # PyTorch lists the wider unsigned types, but has hardly any arithmetic for them.
        for element_type in dtypes.keys() & UNSIGNED[1:]:
            try:
                x = xp.ones(1, dtype=dtypes[element_type], device=self.device)
                xp.less(x + x, x)
            except (RuntimeError, TypeError):
                del dtypes[element_type]
        return dtypes
