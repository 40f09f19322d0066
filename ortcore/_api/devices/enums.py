"""The enumerations that describe devices and memory, with onnxruntime's names and numbers."""

from __future__ import annotations

import enum
from typing import TypeVar

from ortcore.errors import InvalidArgument

Member = TypeVar("Member", bound=enum.IntEnum)


class Enumeration(enum.IntEnum):
    """Prints as `Class.MEMBER`, as onnxruntime's enumerations do, and not as a number."""

    __str__ = enum.Enum.__str__

    def __format__(self, format_spec: str) -> str:
        return format(int(self), format_spec) if format_spec else str(self)


class OrtDeviceMemoryType(Enumeration):
    DEFAULT = 0
    HOST_ACCESSIBLE = 5


class OrtAllocatorType(Enumeration):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1
    ORT_READ_ONLY_ALLOCATOR = 2


class OrtMemType(Enumeration):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtMemoryInfoDeviceType(Enumeration):
    CPU = 0
    GPU = 1
    FPGA = 2
    NPU = 3


class OrtHardwareDeviceType(Enumeration):
    CPU = 0
    GPU = 1
    NPU = 2


class OrtDeviceVendorId(enum.IntEnum):
    """It prints as a number, as onnxruntime's does."""

    NONE = 0
    AMD = 0x1002
    NVIDIA = 0x10DE
    ARM = 0x13B5
    MICROSOFT = 0x1414
    HUAWEI = 0x19E5
    QUALCOMM = 0x5143
    INTEL = 0x8086


class OrtSparseFormat(Enumeration):
    ORT_SPARSE_UNDEFINED = 0
    ORT_SPARSE_COO = 1
    ORT_SPARSE_CSRC = 2
    ORT_SPARSE_BLOCK_SPARSE = 4


class ArenaExtendStrategy(Enumeration):
    kNextPowerOfTwo = 0
    kSameAsRequested = 1


def member_of(enumeration: type[Member], given: object, what: str) -> Member:
    """Return a member, given it or its number. One of another enumeration is a slip."""
    if isinstance(given, enumeration):
        return given
    if type(given) is int and given in list(enumeration):
        return enumeration(given)
    members = ", ".join(f"{member.name} ({member.value})" for member in enumeration)
    raise InvalidArgument(
        f"{what} is {given!r}, not a member of {enumeration.__name__}: {members}."
    )
