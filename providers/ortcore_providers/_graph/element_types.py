"""ONNX's element types, and their NumPy equivalents."""

from __future__ import annotations

import enum
from typing import Any, TypeAlias

import numpy as np

from ortcore_providers._errors import InvalidArgument
from ortcore_providers._imports import import_atomically

Array: TypeAlias = np.ndarray[tuple[Any, ...], np.dtype[Any]]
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
            if isinstance(given, str) and given in _BY_EXTENDED_NAME:
                return _BY_EXTENDED_NAME[given]
            if given is not None:
                dtype = np.dtype(given)
                if dtype.kind in "OSUT":
                    return cls.STRING
                dtype = dtype if dtype.isnative else dtype.newbyteorder()
                if dtype not in _BY_DTYPE and dtype.name in _BY_EXTENDED_NAME:
                    _add_extended(_BY_EXTENDED_NAME[dtype.name])
                return _BY_DTYPE[dtype]
        except (KeyError, TypeError, ValueError):
            pass
        raise InvalidArgument(
            f"{given!r} is not a known element type. Give a NumPy type that ONNX has, such as "
            f"np.float32, or a number from onnx.TensorProto ({min(cls):d} to {max(cls):d})."
        )

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type. Strings are objects; a sub-byte element fills a byte in an array."""
        return _DTYPES[self] if self in _DTYPES else _add_extended(self)

    @property
    def bits(self) -> int:
        """The width of one element in a buffer, where sub-byte types are packed; 0 for strings."""
        return _BITS[self]

    def __str__(self) -> str:
        return "string" if self is ElementType.STRING else _EXTENDED.get(self) or self.dtype.name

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
}
# The types that NumPy lacks, by their names in ml_dtypes, which is slow to import.
_EXTENDED = {
    ElementType.BFLOAT16: "bfloat16",
    ElementType.FLOAT8E4M3FN: "float8_e4m3fn",
    ElementType.FLOAT8E4M3FNUZ: "float8_e4m3fnuz",
    ElementType.FLOAT8E5M2: "float8_e5m2",
    ElementType.FLOAT8E5M2FNUZ: "float8_e5m2fnuz",
    ElementType.UINT4: "uint4",
    ElementType.INT4: "int4",
    ElementType.FLOAT4E2M1: "float4_e2m1fn",
    ElementType.FLOAT8E8M0: "float8_e8m0fnu",
    ElementType.UINT2: "uint2",
    ElementType.INT2: "int2",
    ElementType.FLOAT6E2M3: "float6_e2m3fn",
    ElementType.FLOAT6E3M2: "float6_e3m2fn",
}
_BY_DTYPE = {dtype: element_type for element_type, dtype in _DTYPES.items()}
_BY_EXTENDED_NAME = {name: element_type for element_type, name in _EXTENDED.items()}
_BITS = {
    **{element_type: 8 * dtype.itemsize for element_type, dtype in _DTYPES.items()},
    **dict.fromkeys(_EXTENDED, 8),
    ElementType.STRING: 0,
    ElementType.BFLOAT16: 16,
    ElementType.UINT2: 2,
    ElementType.INT2: 2,
    ElementType.UINT4: 4,
    ElementType.INT4: 4,
    ElementType.FLOAT4E2M1: 4,
    ElementType.FLOAT6E2M3: 6,
    ElementType.FLOAT6E3M2: 6,
}


def _add_extended(element_type: ElementType) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(
        getattr(import_atomically("ml_dtypes"), _EXTENDED[element_type])
    )
    _BY_DTYPE[dtype] = element_type
    return _DTYPES.setdefault(element_type, dtype)
