"""A whole provider: three allocators and five operators."""

import numpy as np

from ortcore_providers import (
    Call,
    Device,
    DeviceIdentity,
    DeviceType,
    HostAllocator,
    KernelBackend,
    KernelTable,
    MemoryKind,
    Provider,
    Tensor,
)

KERNELS = KernelTable(dtypes=[np.float32])


@KERNELS.kernel("Add")
def add(call: Call, a: Tensor, b: Tensor) -> None:
    np.add(a.numpy(), b.numpy(), out=call.output.numpy())


@KERNELS.kernel("MatMul")
def matmul(call: Call, a: Tensor, b: Tensor) -> None:
    np.matmul(a.numpy(), b.numpy(), out=call.output.numpy())


@KERNELS.kernel("Relu")
def relu(call: Call, x: Tensor) -> None:
    np.maximum(x.numpy(), 0, out=call.output.numpy())


@KERNELS.kernel("Transpose")
def transpose(call: Call, x: Tensor) -> None:
    call.output.numpy()[...] = x.numpy().transpose(call.geometry)


@KERNELS.kernel("ReduceSum")
def reduce_sum(call: Call, x: Tensor) -> None:
    call.output.numpy()[...] = x.numpy().sum(call.geometry).reshape(call.output.shape)


class AcmeDevice(Device):
    identity = DeviceIdentity(DeviceType.NPU, vendor_id=0xAC3E)
    allocators = {kind: HostAllocator() for kind in MemoryKind}

    def open(self, options: object) -> KernelBackend:
        return KernelBackend(KERNELS)


class AcmeProvider(Provider):
    name = "AcmeExecutionProvider"
    contract_version = 1

    def devices(self) -> list[Device]:
        return [AcmeDevice()]
