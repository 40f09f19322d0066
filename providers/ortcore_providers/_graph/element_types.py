"""ONNX's element types, and their NumPy equivalents."""

from __future__ import annotations

import enum
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from ortcore_providers._errors import InvalidArgument

Array = npt.NDArray[Any]
"""A NumPy array of any type."""


class ElementType(enum.IntEnum):
    """The type of a tensor's elements, named and numbered as in `onnx.TensorProto`.

    It prints as NumPy's name for the type, such as `float32`.
    """

    FLOAT = 1
    UINT8 = 2
    INT8 = 3
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    STRING = 8
    BOOL = 9
    FLOAT16 = 10
    DOUBLE = 11
    UINT32 = 12
    UINT64 = 13
    COMPLEX64 = 14
    COMPLEX128 = 15
    BFLOAT16 = 16
    FLOAT8E4M3FN = 17
    FLOAT8E4M3FNUZ = 18
    FLOAT8E5M2 = 19
    FLOAT8E5M2FNUZ = 20
    UINT4 = 21
    INT4 = 22
    FLOAT4E2M1 = 23
    FLOAT8E8M0 = 24
    UINT2 = 25
    INT2 = 26
    FLOAT6E2M3 = 27
    FLOAT6E3M2 = 28

    @classmethod
    def of(cls, given: Any) -> ElementType:
        """Return the type for an ONNX number, or for anything that `np.dtype` accepts."""
        try:
            if isinstance(given, int | np.integer) and not isinstance(given, bool):
                return cls(int(given))
            if given is not None:
                dtype = np.dtype(given)
                if dtype.kind in "OSUT":
                    return cls.STRING
                return _BY_DTYPE[dtype if dtype.isnative else dtype.newbyteorder()]
        except (KeyError, TypeError, ValueError):
            pass
        raise InvalidArgument(
            f"{given!r} is not a known element type. Give a NumPy type that ONNX has, such as "
            f"np.float32, or a number from onnx.TensorProto ({min(cls):d} to {max(cls):d})."
        )

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type. Strings are objects; a sub-byte element fills a byte in an array."""
        return _DTYPES[self]

    @property
    def bits(self) -> int:
        """The width of one element in a buffer, where sub-byte types are packed; 0 for strings."""
        return _ODD_WIDTHS.get(self, 8 * self.dtype.itemsize)

    def __str__(self) -> str:
        return "string" if self is ElementType.STRING else self.dtype.name

    def __format__(self, spec: str) -> str:
        return format(int(self) if spec.endswith("d") else str(self), spec)


_DTYPES: dict[ElementType, np.dtype[Any]] = {
    ElementType.FLOAT: np.dtype(np.float32),
    ElementType.UINT8: np.dtype(np.uint8),
    ElementType.INT8: np.dtype(np.int8),
    ElementType.UINT16: np.dtype(np.uint16),
    ElementType.INT16: np.dtype(np.int16),
    ElementType.INT32: np.dtype(np.int32),
    ElementType.INT64: np.dtype(np.int64),
    ElementType.STRING: np.dtype(object),
    ElementType.BOOL: np.dtype(np.bool_),
    ElementType.FLOAT16: np.dtype(np.float16),
    ElementType.DOUBLE: np.dtype(np.float64),
    ElementType.UINT32: np.dtype(np.uint32),
    ElementType.UINT64: np.dtype(np.uint64),
    ElementType.COMPLEX64: np.dtype(np.complex64),
    ElementType.COMPLEX128: np.dtype(np.complex128),
    ElementType.BFLOAT16: np.dtype(ml_dtypes.bfloat16),
    ElementType.FLOAT8E4M3FN: np.dtype(ml_dtypes.float8_e4m3fn),
    ElementType.FLOAT8E4M3FNUZ: np.dtype(ml_dtypes.float8_e4m3fnuz),
    ElementType.FLOAT8E5M2: np.dtype(ml_dtypes.float8_e5m2),
    ElementType.FLOAT8E5M2FNUZ: np.dtype(ml_dtypes.float8_e5m2fnuz),
    ElementType.UINT4: np.dtype(ml_dtypes.uint4),
    ElementType.INT4: np.dtype(ml_dtypes.int4),
    ElementType.FLOAT4E2M1: np.dtype(ml_dtypes.float4_e2m1fn),
    ElementType.FLOAT8E8M0: np.dtype(ml_dtypes.float8_e8m0fnu),
    ElementType.UINT2: np.dtype(ml_dtypes.uint2),
    ElementType.INT2: np.dtype(ml_dtypes.int2),
    ElementType.FLOAT6E2M3: np.dtype(ml_dtypes.float6_e2m3fn),
    ElementType.FLOAT6E3M2: np.dtype(ml_dtypes.float6_e3m2fn),
}
_BY_DTYPE = {dtype: element_type for element_type, dtype in _DTYPES.items()}
_ODD_WIDTHS = {
    ElementType.STRING: 0,
    ElementType.UINT2: 2,
    ElementType.INT2: 2,
    ElementType.UINT4: 4,
    ElementType.INT4: 4,
    ElementType.FLOAT4E2M1: 4,
    ElementType.FLOAT6E2M3: 6,
    ElementType.FLOAT6E3M2: 6,
}
