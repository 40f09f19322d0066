"""The enumerations that describe devices and memory, with onnxruntime's names and numbers."""

from __future__ import annotations

import enum

from ortcore._api.enumeration import Enumeration
from ortcore_providers._for_core import publish


class OrtDeviceMemoryType(Enumeration):
    """Which of a device's memories is meant."""

    DEFAULT = 0
    """The memory that the device computes in."""
    HOST_ACCESSIBLE = 5
    """Memory that both the host and the device can use, such as pinned memory."""


class OrtAllocatorType(Enumeration):
    """How the memory that an `OrtMemoryInfo` describes is allocated."""

    INVALID = -1
    """No allocator is specified."""
    ORT_DEVICE_ALLOCATOR = 0
    """Straight from the device, with no pooling."""
    ORT_ARENA_ALLOCATOR = 1
    """From an arena, which pools blocks."""
    ORT_READ_ONLY_ALLOCATOR = 2
    """From the allocator for weights, which only sessions may use."""


class OrtMemType(Enumeration):
    """onnxruntime's older way to say which side a memory is on. It does not select a memory."""

    CPU_INPUT = -2
    """Host memory that a device reads."""
    CPU_OUTPUT = -1
    """Host memory that a device writes."""
    CPU = -1
    """Another name for `CPU_OUTPUT`."""
    DEFAULT = 0
    """The device's own memory."""


class OrtMemoryInfoDeviceType(Enumeration):
    """The kind of device that an `OrtMemoryInfo` or an `OrtDevice` refers to."""

    CPU = 0
    """The host's processors."""
    GPU = 1
    """A graphics processor."""
    FPGA = 2
    """A programmable gate array. No provider can report one."""
    NPU = 3
    """A neural accelerator."""


class OrtHardwareDeviceType(Enumeration):
    """The kind of an `OrtHardwareDevice`."""

    CPU = 0
    """The host's processors."""
    GPU = 1
    """A graphics processor."""
    NPU = 2
    """A neural accelerator."""


class OrtDeviceVendorId(enum.IntEnum):
    """The PCI vendor ids of well-known vendors. A member prints as its number."""

    NONE = 0
    """No particular vendor."""
    AMD = 0x1002
    """AMD's id."""
    NVIDIA = 0x10DE
    """NVIDIA's id."""
    ARM = 0x13B5
    """Arm's id."""
    MICROSOFT = 0x1414
    """Microsoft's id."""
    HUAWEI = 0x19E5
    """Huawei's id."""
    QUALCOMM = 0x5143
    """Qualcomm's id."""
    INTEL = 0x8086
    """Intel's id."""


class OrtSparseFormat(Enumeration):
    """The storage format of a `SparseTensor`."""

    ORT_SPARSE_UNDEFINED = 0
    """No format. No tensor has this one."""
    ORT_SPARSE_COO = 1
    """Coordinate format: an index for each value."""
    ORT_SPARSE_CSRC = 2
    """Compressed sparse rows."""
    ORT_SPARSE_BLOCK_SPARSE = 4
    """Dense blocks, with an index for each block."""


class ArenaExtendStrategy(Enumeration):
    """How an arena sizes each new block."""

    kNextPowerOfTwo = 0
    """Each block is twice as large as the one before."""
    kSameAsRequested = 1
    """Each block is just as large as the request."""


publish("ortcore", [ArenaExtendStrategy, OrtAllocatorType, OrtDeviceMemoryType, OrtDeviceVendorId])
publish("ortcore", [OrtHardwareDeviceType, OrtMemoryInfoDeviceType, OrtMemType, OrtSparseFormat])
