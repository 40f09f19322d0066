"""Providers with one planted bug each, with a case that must catch it and what that must say."""

import atexit
import ctypes
import os
import time

import numpy as np

from ortcore_providers import (
    Buffer,
    Claims,
    Fail,
    HostAllocator,
    KernelBackend,
    KernelTable,
    MemoryKind,
    OrtError,
    Tensor,
)
from ortcore_providers._simulated import SimulatedProvider
from tests.testing.sample_providers import (
    Compiled,
    Compiler,
    Opaque,
    Toy,
    Windowed,
    sound,
    table,
    view,
)

MUTANTS = {}
RELU, ADD = "generated/Relu/float32/odd_sizes", "generated/Add/float32/odd_sizes"


def mutant(case, message):
    def register(make):
        MUTANTS[make.__name__] = case, message
        return make

    return register


def after(operator, misdeed, base=Toy):
    """A provider whose kernel computes the right result, and then does something more."""

    def kernel(call, *inputs):
        sound(operator)(call, *inputs)
        misdeed(call, *inputs)

    return base(table(**{operator: kernel}))


def computing(operator, function):
    def kernel(call, *inputs):
        view(call.output)[...] = function(call, *map(view, inputs))

    return Toy(table(**{operator: kernel}))


def compiling(program):
    return Toy(backend=type("Backend", (Compiler,), {"program": program}))


def simulated(**methods):
    """The simulated provider, with methods of its devices replaced by `f(original, ...)`."""

    class Provider(SimulatedProvider):
        def devices(self):
            (device, _) = super().devices()
            base = type(device)
            members = {
                name: lambda self, *a, name=name: methods[name](getattr(base, name), self, *a)
                for name in methods
            }
            device.__class__ = type("Device", (base,), members)
            return [device]

    return Provider()


def poke(address):
    ctypes.memset(address, 0, 1)


@mutant(RELU, r"Overrun: 1 byte past the end of a buffer of 444 bytes")
def overrun():
    return after("Relu", lambda call, x: poke(call.output.address + call.output.nbytes))


@mutant(RELU, r"Underrun: 1 byte before the start")
def underrun():
    return after("Relu", lambda call, x: poke(call.output.address - 1))


@mutant(RELU, r"Overrun: 1 byte past the end of a buffer of 5 bytes.*mutants\.py")
def workspace_overrun():
    def misdeed(call, x):
        scratch = call.context.empty(2, [5])
        poke(scratch.address + 5)

    return after("Relu", misdeed)


@mutant(RELU, r"Overrun: 1 byte past the end")
def opaque_overrun():
    return after("Relu", lambda call, x: call.output.buffer.handle.put(x.nbytes, 0), Opaque)


@mutant(RELU, r"Underrun: 1 byte before the start")
def opaque_underrun():
    return Windowed(spill=-1)


@mutant(RELU, r"Overrun: .* past the end of a buffer of 444 bytes")
def copies_one_too_many():
    def misdeed(call, x):
        ctypes.memmove(call.output.address + x.nbytes, x.address + x.nbytes, 4)

    return after("Relu", misdeed)


@mutant(RELU, r"Use after free: a buffer of 8 bytes")
def use_after_free():
    return after("Relu", lambda call, x: poke(call.context.arena.allocate(8).address))


@mutant(RELU, r"Leak: .* a buffer of 28 bytes .*mutants\.py")
def leaked_buffer():
    kept = []
    return after("Relu", lambda call, x: kept.append(call.context.empty(1, [7])))


@mutant(RELU, r"Double free: .*mutants\.py.* belongs to the core")
def double_free():
    def misdeed(call, x):
        scratch = call.context.empty(1, [7])
        provider.allocators[MemoryKind.DEFAULT].free(scratch.buffer.handle)

    provider = after("Relu", misdeed)
    return provider


@mutant(ADD, r"the run wrote to its input 'b'")
def writes_input():
    return after("Add", lambda call, a, b: b.buffer.read_only or poke(b.address + 3))


@mutant(ADD, r"the run wrote to the weight 'b'")
def writes_weight():
    return after("Add", lambda call, a, b: b.buffer.read_only and poke(b.address + 3))


@mutant(RELU, r"never written")
def uninitialised_output():
    def relu(call, x):
        np.copyto(view(call.output), view(x), where=~(view(x) < 0))

    return Toy(table(Relu=relu))


@mutant("generated/MatMul/float32/odd_sizes", r"uninitialised memory")
def accumulates_into_garbage():
    return computing("MatMul", lambda call, a, b: view(call.output) * 0 + a @ b)


@mutant(RELU, r"wrong in 1 of \d+ elements.*Only the tail")
def wrong_tail():
    return after("Relu", lambda call, x: x.size % 8 and view(call.output).put(-1, 9))


@mutant("generated/Add/float32/broadcast", r"a float32\[5, 5\], b float32\[5, 1\].* is wrong")
def wrong_broadcasting():
    def add(call, a, b):
        return np.resize(a, call.output.shape) + np.resize(b, call.output.shape)

    return computing("Add", add)


@mutant("generated/LeakyRelu/float32/attributes", r"LeakyRelu\(alpha=0.375\).* is wrong")
def ignored_attribute():
    return computing("LeakyRelu", lambda call, x: np.where(x < 0, x * np.float32(0.01), x))


@mutant("generated/Relu/float32/nan_and_infinity", r"it is 0.0, where nan is expected")
def drops_nan():
    return computing("Relu", lambda call, x: np.fmax(x, 0))


@mutant("generated/MatMul/float32/odd_sizes", r"is wrong .*to within 1e-05")
def secretly_half_precision():
    return computing("MatMul", lambda call, a, b: a.astype(np.float16) @ b)


@mutant(RELU, r"tolerance is 1000.0, but must be from 0 to 0.1")
def excuses_itself():
    kernels = table(Relu=lambda call, x: view(call.output).fill(0))
    return Toy(kernels, backend=type("Backend", (KernelBackend,), {"tolerance": 1e3}))


@mutant(
    "generated/Relu/float32/empty", r"(?s)Crash: .*Segmentation fault.*mutants\.py.* in compute"
)
def segfault():
    class Program(Compiled):
        def compute(self, inputs):
            if inputs[0].shape == (0, 3) and self.partition.nodes[0].op_type == "Relu":
                ctypes.string_at(8)
            return super().compute(inputs)

    return compiling(Program)


@mutant("generated/Relu/float32/scalar", r"(?s)Hang: .*mutants\.py.* in spin")
def hang():
    def spin(call, x):
        while not x.shape:
            time.sleep(0.1)

    return after("Relu", spin)


@mutant("contract/exit", r"As the interpreter exited: Crash: .*Aborted")
def crashes_at_exit():
    atexit.register(os.abort)
    return Toy()


@mutant(RELU, r"after a run on other shapes.*is float32\[3, 37\], where float32\[1, 1\]")
def stale_shape_cache():
    class Program(Compiled):
        shapes = None

        def compute(self, inputs):
            results = super().compute(inputs)
            self.shapes = self.shapes or [result.shape for result in results]
            return list(map(np.resize, results, self.shapes))

    return compiling(Program)


@mutant("runs/changed_inputs", r"With new values in the same array.* is wrong")
def stale_value_cache():
    class Program(Compiled):
        key = None

        def compute(self, inputs):
            if self.key != (key := [tensor.shape for tensor in inputs]):
                self.key, self.results = key, super().compute(inputs)
            return self.results

    return Toy(backend=type("Backend", (Compiler,), {"program": Program, "concurrent": False}))


@mutant("runs/held_results", r"a later run changed a result that the caller still held")
def reuses_its_output():
    class Program(Compiled):
        kept = None

        def run(self, inputs, context):
            (array,) = self.compute(inputs)
            self.kept = self.kept or context.output(0, 1, array.shape)
            view(self.kept)[...] = array
            return [self.kept]

    provider = compiling(Program)
    provider.allocators = {}
    return provider


@mutant("runs/threads", r"With 4 threads in one session.* is (wrong|float32)")
def shares_scratch_between_threads():
    class Program(Compiled):
        def compute(self, inputs):
            self.scratch = super().compute(inputs)
            time.sleep(0.001)
            return self.scratch

    return compiling(Program)


@mutant("placement/bound/default", r"still made 2 copies.*RunContext.output")
def ignores_bound_outputs():
    class Program(Compiled):
        def run(self, inputs, context):
            return [context.upload(np.asarray(array)) for array in self.compute(inputs)]

    return compiling(Program)


@mutant("aliases/Add/in_place", r"A state that is bound as input and output holds")
def clears_an_aliased_output_first():
    kernels = KernelTable()

    @kernels.kernel("Add", in_place={0: 0})
    def add(call, a, b):
        view(call.output)[...] = view(b)
        view(call.output)[...] += view(a)

    return Toy(kernels)


@mutant("placement/weights", r"The weights of MatMul are not in read-only memory")
def hides_its_weights():
    class Program(Compiled):
        def __init__(self, partition):
            super().__init__(partition)
            self.private_weight_bytes = 0

    return compiling(Program)


@mutant("placement/only_weights", r"mutants\.py:\d+ allocated in read-only memory")
def scratch_in_read_only_memory():
    class Backend(KernelBackend):
        def __init__(self, kernels):
            super().__init__(kernels)
            self.scratch = provider.allocators[MemoryKind.READ_ONLY].allocate(64)

        def close(self):
            provider.allocators[MemoryKind.READ_ONLY].free(self.scratch)

    provider = Toy(backend=Backend)
    return provider


@mutant("models/tied_weights/whole/guarded", r"output 'gemm\d' .* is wrong")
def layout_key_too_short():
    def prepare(backend, node, context):
        def pack(arrays, target):
            b = arrays[0].T if node.attributes["transB"] else arrays[0]
            target.view(np.float32)[:] = b.ravel()

        return context.packed_weight([node.inputs[1]], "b", node.inputs[1].constant.nbytes, pack)

    def decline(node):
        plain = node.inputs[1].constant and not node.attributes["transA"] and len(node.inputs) == 2
        return None if plain else "it takes a weight and no bias"

    def gemm(call, a, b):
        b = Tensor(call.prepared, 1, call.geometry[2:]).numpy()
        view(call.output)[...] = call.attributes["alpha"] * view(a) @ b

    kernels = table()
    kernels.kernel("Gemm", prepare=prepare, packs=[1], decline=decline)(gemm)
    return Toy(kernels)


@mutant("contract/reopening", r"Leak: each session leaves raw blocks behind.*mutants\.py")
def leaks_at_each_open():
    def backend(kernels):
        provider.allocators[MemoryKind.DEFAULT].allocate(64)
        return KernelBackend(kernels)

    provider = Toy(backend=backend)
    return provider


@mutant("contract/closing", r"After another session was closed.*handle was destroyed")
def closes_shared_state():
    state = {}

    class Backend(KernelBackend):
        def __init__(self, kernels):
            super().__init__(kernels)
            state["open"] = True

        def run(self, *arguments):
            if not state["open"]:
                raise Fail("the library's handle was destroyed")
            return super().run(*arguments)

        def close(self):
            state["open"] = False

    return Toy(backend=Backend)


@mutant("contract/reasons", r"declined .* with no reason")
def gives_no_reason():
    class Backend(KernelBackend):
        def claim(self, graph, nodes):
            return Claims(super().claim(graph, nodes).groups)

    return Toy(backend=Backend)


@mutant("faults/allocation_in_run", r"OutOfMemory came out as EPFail")
def mangles_errors():
    class Program(Compiled):
        def run(self, inputs, context):
            try:
                return super().run(inputs, context)
            except OrtError:
                raise RuntimeError("status -1") from None

    return compiling(Program)


@mutant("runs/bad_indices", r"Gather read outside its 5 rows, at index 5")
def trusts_indices():
    def gather(call, x, indices):
        for row, index in zip(view(call.output), view(indices), strict=True):
            index = min(index, len(view(x))) if index >= 0 else index + len(view(x))
            ctypes.memmove(row.ctypes.data, x.address + int(index) * row.nbytes, row.nbytes)

    def decline(node):
        plain = not node.attributes["axis"] and [len(v.shape) for v in node.inputs] == [2, 1]
        return None if plain else "it gathers only a list of rows"

    kernels = KernelTable()
    kernels.kernel("Gather", decline=decline)(gather)
    return Toy(kernels)


@mutant("allocators/default/alignment", r"Misaligned block: .* not a multiple of .* 64")
def misaligned():
    class Allocator(HostAllocator):
        def allocate(self, nbytes):
            return super().allocate(nbytes + 16)

        def host_address(self, handle):
            return handle.address + 16

    return Toy(allocator=Allocator)


@mutant("allocators/default/overlap", r"Overlapping blocks: Allocator.allocate\(\)")
def overlapping_blocks():
    class Allocator(HostAllocator):
        heap, used = HostAllocator().allocate(1 << 30), 0

        def allocate(self, nbytes):
            if nbytes > 1 << 26:
                raise MemoryError
            start = Allocator.used % (1 << 29)
            Allocator.used += max(nbytes - 64, 64)
            return self.heap.address + start

        def free(self, handle):
            pass

        def host_address(self, handle):
            return handle

        def seal(self, handle):
            return False

    return Toy(allocator=Allocator)


@mutant("allocators/default/leaks", r"Leak: Allocator.free\(\) does not give memory back")
def never_frees():
    class Allocator(HostAllocator):
        kept = []

        def free(self, handle):
            self.kept.append(handle)

    return Toy(allocator=Allocator)


@mutant("allocators/default/sizes", r"must raise OutOfMemory, but returned")
def truncates_sizes():
    class Allocator(HostAllocator):
        def allocate(self, nbytes):
            return super().allocate(nbytes % (1 << 32) or 64)

    return Toy(allocator=Allocator)


@mutant("allocators/read_only/sealing", r"seal\(\) returned True, but the block can be written")
def pretends_to_seal():
    return Toy(allocator=type("Allocator", (HostAllocator,), {"seal": lambda self, handle: True}))


@mutant("allocators/host_accessible/coherence", r"Not coherent: the device does not see")
def incoherent():
    class Allocator(HostAllocator):
        def allocate(self, nbytes):
            return super().allocate(2 * nbytes)

        def address(self, handle):
            return handle.address + handle.nbytes // 2

    class Device(Toy):
        def copy(self, source, target, stream):
            ctypes.memmove(target.address, source.address, source.nbytes)

    provider = Device()
    provider.allocators[MemoryKind.HOST_ACCESSIBLE] = Allocator()
    return provider


@mutant("copies/default/offsets", r"upload\(\) to offset 128 of a block")
def ignored_offset():
    class Device(Toy):
        def upload(self, source, target, stream):
            Buffer.borrow(target.nbytes, host_address=target.handle.address).copy_from(source)

    return Device()


@mutant("copies/default/sizes", r"upload\(\) and download\(\) of [13] bytes")
def copies_whole_words_only():
    class Device(Toy):
        def download(self, source, target, stream):
            ctypes.memmove(target.host_address, source.address, source.nbytes // 4 * 4)

    return Device()


@mutant("streams/order", r"Out of order: .* ignore its stream")
def copy_ignores_its_stream():
    return simulated(
        copy=lambda copy, self, a, b, on: copy(self, a, b, on if a.nbytes > 1e5 else None)
    )


@mutant("streams/device_synchronize", r"Missing wait: Device.synchronize\(\)")
def device_does_not_wait():
    return simulated(synchronize=lambda original, self: None)


@mutant("faults/delayed_stream", r"missing wait on RunContext.stream.* is wrong")
def kernels_do_not_wait():
    def open_(original, self, options):
        backend = original(self, options)
        run = backend.run

        def on_another_stream(program, inputs, context):
            stream, context.stream = context.stream, None
            try:
                return run(program, inputs, context)
            finally:
                context.stream = stream

        backend.run = on_another_stream
        return backend

    return simulated(open=open_)


def one_kernel(operator, function, **options):
    """A provider of one operator, which is `function(call, *arrays)`."""

    def kernel(call, *inputs):
        view(call.output)[...] = function(call, *map(view, inputs))

    kernels = KernelTable()
    kernels.kernel(operator, **options)(kernel)
    return Toy(kernels)


@mutant("state/Add/plain", r"new values in b.*kept from an earlier run")
def keeps_an_operand_by_its_address():
    def add(call, a, b):
        return a + kept.setdefault((call.node, b.ctypes.data), b.copy())

    kept = {}
    return computing("Add", add)


@mutant("state/MatMul/plain", r"a new session gets this run right")
def plan_key_leaves_out_a_size():
    def matmul(call, a, b):
        depth = plans.setdefault((call.node, call.output.shape), len(b))
        return a[:, :depth] @ b[:depth]

    plans = {}
    return computing("MatMul", matmul)


@mutant("state/Trilu/plain", r"parameters as inputs.*a new session gets this run right")
def reads_a_parameter_once():
    kept = {}
    return one_kernel(
        "Trilu", lambda call, x: np.triu(x, kept.setdefault(call.node, call.geometry))
    )


@mutant("state/MatMul/plain", r"differ in the middle.*kept from another model")
def blob_key_covers_the_first_bytes():
    class Program(Compiled):
        blobs = {}

        def __init__(self, partition):
            super().__init__(partition)
            for value, array in self.weights.items():
                key = array.shape, array.tobytes()[:1024]
                self.weights[value] = self.blobs.setdefault(key, array)

    return compiling(Program)


@mutant("placement/bound/default", r"the program reuses its output")
def reuses_its_output_on_the_device():
    class Program(Compiled):
        kept = None

        def run(self, inputs, context):
            (array,) = self.compute(inputs)
            self.kept = self.kept or context.empty(1, array.shape)
            view(self.kept)[...] = array
            return [self.kept]

    return compiling(Program)


@mutant("values/Neg/int64/range", r"narrowed to 32 bits")
def narrows_integers():
    return one_kernel("Neg", lambda call, x: -x.astype(np.int32), dtypes=["int64"])


@mutant("values/Max/int64/range", r"passed through a float")
def compares_integers_as_doubles():
    def maximum(call, a, b):
        return np.where(a.astype(float) > b.astype(float), a, b)

    return one_kernel("Max", maximum, dtypes=["int64"])


@mutant("values/ReduceMax/float32/nan_and_infinity", r"A NaN was dropped")
def reduction_drops_nan():
    def reduce(call, x):
        return np.fmax.reduce(x, call.geometry).reshape(call.output.shape)

    return one_kernel("ReduceMax", reduce)


@mutant("values/MatMul/float16/range", r"with a long sum")
def accumulates_in_halves():
    def matmul(call, a, b):
        return (a[..., None] * b[..., None, :, :]).cumsum(-2, np.float16)[..., -1, :]

    return one_kernel("MatMul", matmul, dtypes=["float16"])


@mutant("sizes/LeakyRelu/plain", r"rows 65543.*launch limit")
def launches_too_few_rows():
    def misdeed(call, x):
        view(call.output)[65_535:] = 0

    return after("LeakyRelu", misdeed)


@mutant("attributes/Add/plain", r"a float32\[2, 2, 3, 2, 2, 4, 4, 4\].*is wrong")
def indexes_six_axes():
    return computing("Add", lambda call, a, b: a + (b[:, :1] if b.ndim > 6 else b))


@mutant("attributes/LeakyRelu/plain", r"alpha=2.5.*an attribute")
def assumes_a_slope_below_one():
    return computing("LeakyRelu", lambda call, x: np.maximum(x, x * call.attributes["alpha"]))


@mutant("races/LeakyRelu/plain", r"With two threads in one session.*a race on")
def one_kernel_shares_scratch():
    def leaky(call, x):
        scratch[call.node] = x * call.attributes["alpha"]
        return np.where(x < 0, scratch[call.node], x)

    scratch = {}
    return computing("LeakyRelu", leaky)


@mutant("races/Relu/plain", r"each in a session of its own.*a race on")
def sessions_share_scratch():
    def relu(call, x):
        scratch[:] = [np.maximum(x, 0)]
        return scratch[0]

    scratch, backend = [], type("Backend", (KernelBackend,), {"concurrent": False})
    provider = computing("Relu", relu)
    provider._backend = backend
    return provider


@mutant("generated/LeakyRelu/float32/scalar", r"Leak: each time .*mutants\.py")
def one_path_leaks_a_raw_block():
    def misdeed(call, x):
        if not x.shape:
            provider.allocators[MemoryKind.DEFAULT].allocate(64)

    provider = after("LeakyRelu", misdeed)
    return provider


@mutant("leaks/Relu/plain", r"Leak: a run in which an allocation fails .*mutants\.py")
def leaks_when_a_run_fails():
    def misdeed(call, x):
        allocator = provider.allocators[MemoryKind.DEFAULT]
        block = allocator.allocate(64)
        call.context.empty(1, [7])
        allocator.free(block)

    provider = after("Relu", misdeed)
    return provider


@mutant("leaks/Relu/plain", r"Leak: each run .* buffers that the program keeps")
def keeps_buffers_until_it_closes():
    def misdeed(call, x):
        call.cache.setdefault("kept", []).append(call.context.empty(1, [7]))

    return after("Relu", misdeed)


def fusing(operators, function):
    """Takes only whole chains of `operators`, and runs one as `function(*operands)`."""

    class Fused(Compiled):
        def compute(self, inputs):
            values = self.weights | dict(zip(self.partition.inputs, map(view, inputs), strict=True))
            reads = [value for node in self.partition.nodes for value in node.reads]
            result = function(*(values[value] for value in reads if value in values))
            return [result] * len(self.partition.outputs)

        def run(self, inputs, context):
            pairs = list(zip(self.partition.outputs, self.compute(inputs), strict=True))
            outputs = [context.output(i, v.element_type, a.shape) for i, (v, a) in enumerate(pairs)]
            for output, (_, array) in zip(outputs, pairs, strict=True):
                view(output)[...] = array
            return outputs

    class Backend(Compiler):
        program = Fused

        def claim(self, graph, nodes):
            chain = tuple(node for node in nodes if node.op_type in operators)
            groups = [chain] if sorted(node.op_type for node in chain) == sorted(operators) else []
            return Claims(groups, dict.fromkeys(nodes, "it is in no pattern"))

    return Toy(backend=Backend)


def swish(x, *others):
    return x / (1 + np.exp(-x))


@mutant("fusions/swish/operands", r"has another value.*takes this graph for the usual pattern")
def fusion_ignores_an_operand():
    return fusing(["Sigmoid", "Mul"], swish)


@mutant("fusions/swish/readers", r"is also an output.*is wrong")
def fusion_swallows_an_intermediate():
    return fusing(["Sigmoid", "Mul"], swish)


@mutant("fusions/quick_gelu/constants", r"'mul' has .* as its input 1.*is wrong")
def fusion_assumes_a_constant():
    return fusing(["Mul", "Sigmoid", "Mul"], lambda x, *others: swish(1.702 * x) / 1.702)


@mutant("fusions/dense/broadcasts", r"has the shape \[8, 1\].*is wrong")
def fusion_takes_any_vector_for_a_bias():
    return fusing(["MatMul", "Add"], lambda x, w, bias: x @ w + bias.squeeze())


@mutant("fusions/quantised_weights/quantisation", r"another zero point.*is wrong")
def fusion_drops_a_zero_point():
    return fusing(["DequantizeLinear", "MatMul"], lambda w, scale, *rest: rest[-1] @ w * scale)
