"""Providers whose blocks have addresses, but whose kernels and copies go through handles."""

import ctypes

import numpy as np

from ortcore_providers import (
    Allocator,
    Device,
    DeviceIdentity,
    DeviceType,
    InvalidArgument,
    KernelBackend,
    KernelTable,
    MemoryKind,
    Provider,
)

KERNELS = KernelTable()


def window(buffer):
    return buffer.handle[buffer.offset :][: buffer.nbytes]


@KERNELS.kernel("Relu")
def relu(call, x):
    window(call.output.buffer).view(np.float32)[:] = window(x.buffer).view(np.float32).clip(0)


class Arrays(Allocator):
    alignment = 16

    def allocate(self, nbytes):
        return np.zeros(nbytes, np.uint8)

    def free(self, handle):
        pass

    def address(self, handle):
        return handle.ctypes.data


class UsesHandles(Provider, Device):
    name = "HandlesExecutionProvider"
    contract_version = 1
    identity = DeviceIdentity(DeviceType.NPU)
    allocator = Arrays

    def __init__(self):
        self.allocators = {MemoryKind.DEFAULT: self.allocator()}

    def devices(self):
        return [self]

    def open(self, options):
        return KernelBackend(KERNELS)

    def upload(self, source, target, stream):
        window(target)[:] = source.numpy()

    def download(self, source, target, stream):
        target.numpy()[:] = window(source)

    def copy(self, source, target, stream):
        window(target)[:] = window(source)


class Importing(UsesHandles):
    class allocator(Arrays):
        def handle_for(self, address, nbytes):
            return np.frombuffer((ctypes.c_uint8 * nbytes).from_address(address), np.uint8)


class Refusing(UsesHandles):
    class allocator(Arrays):
        def handle_for(self, address, nbytes):
            raise InvalidArgument("The device can use only its own memory.")
