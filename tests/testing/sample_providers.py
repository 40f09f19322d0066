"""Sound providers of every shape that the contract allows. The mutants are made from these."""

import dataclasses

import numpy as np

from ortcore_providers import (
    Allocator,
    Backend,
    Device,
    DeviceIdentity,
    DeviceType,
    HostAllocator,
    KernelBackend,
    KernelTable,
    MemoryKind,
    OutOfMemory,
    Program,
    Provider,
)

FUNCTIONS = {
    "Add": lambda call, a, b: a + b,
    "MatMul": lambda call, a, b: a @ b,
    "Relu": lambda call, x: np.maximum(x, 0),
    "LeakyRelu": lambda call, x: np.where(x < 0, x * call.attributes["alpha"], x),
}


def view(tensor):
    """The array behind a tensor, whether or not its memory is opaque."""
    storage = tensor.buffer.handle
    if not isinstance(storage, np.ndarray):
        return tensor.numpy()
    return storage[: tensor.nbytes].view(tensor.dtype).reshape(tensor.shape)


def sound(operator):
    def kernel(call, *inputs):
        view(call.output)[...] = FUNCTIONS[operator](call, *map(view, inputs))

    return kernel


def table(**replacements):
    kernels = KernelTable()
    for operator in FUNCTIONS:
        kernels.kernel(operator)(replacements.get(operator) or sound(operator))
    return kernels


class Toy(Provider, Device):
    """Host-addressable memory of three kinds, unless `members` say otherwise."""

    name = "ToyExecutionProvider"
    contract_version = 1
    identity = DeviceIdentity(DeviceType.NPU)

    def __init__(self, kernels=None, allocator=HostAllocator, backend=KernelBackend, **members):
        self._kernels = kernels or table()
        self._backend = backend
        self.allocators = {kind: allocator() for kind in MemoryKind}
        vars(self).update(members)

    def devices(self):
        return [self]

    def open(self, options):
        return self._backend(self._kernels)


def host():
    return Toy(allocators={}, identity=DeviceIdentity())


class OpaqueAllocator(Allocator):
    alignment = 4
    splittable = False
    max_nbytes = 128 << 20

    def allocate(self, nbytes):
        if nbytes > self.max_nbytes:
            raise OutOfMemory("too large")
        assert nbytes % 4 == 0
        return np.zeros(nbytes, np.uint8)

    def free(self, handle):
        pass


class Opaque(Toy):
    """As WebGPU: no addresses, no offsets, and writes of whole words."""

    def __init__(self, kernels=None):
        super().__init__(kernels, OpaqueAllocator)

    def upload(self, source, target, stream):
        self._store(source.numpy(), target)

    def download(self, source, target, stream):
        assert source.offset == 0
        target.numpy()[:] = source.handle[: source.nbytes]

    def copy(self, source, target, stream):
        self._store(source.handle[: source.nbytes], target)

    def _store(self, content, target):
        assert target.offset == 0
        padded = np.pad(content, (0, -content.size % 4))
        target.handle[: padded.size] = padded


class OffsetAllocator(OpaqueAllocator):
    alignment = 256
    splittable = True


def window(buffer):
    return buffer.handle[buffer.offset :][: buffer.nbytes]


class Windowed(Toy):
    """As Vulkan: no addresses, but a buffer is a range of a block."""

    def __init__(self, spill=0):
        def relu(call, x):
            target = call.output.buffer
            window(target).view(np.float32)[:] = np.maximum(window(x.buffer).view(np.float32), 0)
            if spill:
                target.handle[target.offset + (target.nbytes if spill > 0 else -1)] = 0

        kernels = KernelTable()
        kernels.kernel("Relu")(relu)
        super().__init__(kernels, OffsetAllocator)

    def upload(self, source, target, stream):
        window(target)[:] = source.numpy()

    def download(self, source, target, stream):
        target.numpy()[:] = window(source)

    def copy(self, source, target, stream):
        window(target)[:] = window(source)


class Compiled(Program):
    """Keeps its own copy of the weights, as a vendor's runtime does."""

    def __init__(self, partition):
        self.partition = partition
        reads = [value for node in partition.nodes for value in node.reads]
        self.weights = {v: v.constant.numpy().copy() for v in reads if v.constant is not None}
        self.private_weight_bytes = sum(array.nbytes for array in self.weights.values())

    def compute(self, inputs):
        values = self.weights | dict(zip(self.partition.inputs, map(view, inputs), strict=True))
        for node in self.partition.nodes:
            values[node.outputs[0]] = FUNCTIONS[node.op_type](node, *map(values.get, node.inputs))
        return [values[value] for value in self.partition.outputs]

    def run(self, inputs, context):
        results = []
        for index, array in enumerate(self.compute(inputs)):
            results.append(context.output(index, 1, array.shape))
            view(results[-1])[...] = array
        return results


class Compiler(Backend):
    program = Compiled

    def __init__(self, kernels):
        pass

    def decline(self, node):
        if node.operator in FUNCTIONS and all(v.element_type == 1 for v in node.reads):
            return None
        return "it has only a few float32 operators"

    def compile(self, partition, context):
        return self.program(partition)


class FixedCompiler(Compiler):
    fixed_shapes = True
    concurrent = False


def compiler():
    return Toy(backend=FixedCompiler)


@dataclasses.dataclass
class Options:
    bias: float = 0.0


class Tunable(Toy):
    """Right only while its option is zero."""

    options = Options

    def open(self, options):
        def relu(call, x):
            view(call.output)[...] = np.maximum(view(x), 0) + options.bias

        return KernelBackend(table(Relu=relu))


class Confessing(Tunable):
    expected_failures = {"generated/Relu/float32/odd_sizes": "the <b>bias</b> is\x1b[2J known"}


def idle():
    return Toy(KernelTable())
