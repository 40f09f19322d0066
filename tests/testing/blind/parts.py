"""The correct providers in which bugs are planted, and what their witnesses need."""

import dataclasses
import functools
import io
import json
from collections.abc import Callable

import numpy as np
import onnx.parser

import ortcore
from ortcore_providers import (
    Backend,
    Device,
    DeviceIdentity,
    DeviceType,
    ElementType,
    HostAllocator,
    InvalidArgument,
    KernelBackend,
    KernelTable,
    MemoryKind,
    Program,
    Provider,
    Value,
)
from ortcore_providers._simulated.kernels import KERNELS
from ortcore_providers._simulated.launch import Op

BUGS = {}


@dataclasses.dataclass
class Bug:
    provider: Callable
    """`provider(bug)` makes the provider, with the bug or without it."""
    shows: Callable | None = None

    def witness(self, function):
        """Register `function(provider)`, whose assertion fails only with the bug."""
        self.shows = function


def planted(provider):
    BUGS[provider.__name__] = Bug(provider)
    return BUGS[provider.__name__]


class Driver(HostAllocator):
    """As with a real driver, a block lives until it is freed, whoever holds its handle."""

    def __init__(self):
        self.live = {}

    def allocate(self, nbytes):
        handle = super().allocate(nbytes)
        self.live[id(handle)] = handle
        return handle

    def free(self, handle):
        super().free(self.live.pop(id(handle)))


class Card(Device):
    name = "Card"
    identity = DeviceIdentity(DeviceType.NPU, vendor_id=0xCA4D0)
    emulated = True

    def __init__(self, backend, allocator):
        self._backend = backend
        self.allocators = {kind: allocator() for kind in MemoryKind}

    def open(self, options):
        backend = self._backend()
        backend.lowerings = False
        backend.device = self
        return backend


class CardProvider(Provider):
    name = "CardExecutionProvider"
    contract_version = 1

    def __init__(self, backend, allocator=Driver):
        self.device = Card(backend, allocator)

    def devices(self):
        return [self.device]


def right(call, *arrays):
    """Compute a node correctly, with the simulated device's NumPy function."""
    function = KERNELS._kernels[call.node.operator][0].function.__wrapped__
    shapes = [tensor and tensor.shape for tensor in call.outputs]
    return function(Op(call.attributes, call.geometry, shapes), *arrays)


def _launch(function, call, *inputs):
    try:
        with np.errstate(all="ignore"):
            results = function(call, *[tensor and tensor.numpy() for tensor in inputs])
            results = results if isinstance(results, list) else [results]
            for output, result in zip(call.outputs, results, strict=False):
                if output is not None:
                    np.copyto(output.numpy(), result, casting="unsafe")
    except (IndexError, ZeroDivisionError) as error:
        raise InvalidArgument(f"{call.node} failed: {error}.") from None


def _refusal(operator):
    standard = KERNELS._kernels.get(operator)
    return standard[0].decline if standard else None


def kernels(others="", dtypes=("f4",), backend=KernelBackend, allocator=Driver, rewrites=(), **own):
    """Make a provider of `own` functions of arrays, and correct kernels for `others`."""
    table = KernelTable()
    for operator in ("Add", "Relu", *others.split()):
        own.setdefault(operator, right)
    for operator, function in own.items():
        types = ("f4",) if operator in ("Add", "Relu") else dtypes
        decline = getattr(function, "decline", _refusal(operator))
        launch = functools.partial(_launch, function)
        rule = getattr(function, "rule", None)
        table.kernel(operator, dtypes=types, decline=decline, rule=rule)(launch)

    def make():
        made = backend(table)
        made.rewrites = rewrites
        return made

    return CardProvider(make, allocator)


def _layer_norm(x, scale, bias=0, *, axis, epsilon, **_):
    axes = tuple(range(axis % x.ndim, x.ndim))
    if not x.size:
        return x
    centred = x - x.mean(axes, np.float64, keepdims=True)
    return centred / np.sqrt((centred**2).mean(axes, keepdims=True) + epsilon) * scale + bias


def _slice(x, starts, ends, axes=None, steps=None):
    index = [slice(None)] * x.ndim
    axes = range(len(starts)) if axes is None else axes.tolist()
    steps = [1] * len(starts) if steps is None else steps.tolist()
    for start, end, axis, step in zip(starts.tolist(), ends.tolist(), axes, steps, strict=True):
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


_INSTRUCTIONS = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "MatMul": np.matmul,
    "Relu": lambda x: np.maximum(x, 0),
    "LayerNormalization": _layer_norm,
    "Slice": _slice,
}


class Compiled(Program):
    """Instructions over numbered registers: the inputs, the weights, and then each result."""

    def __init__(self, code, weights):
        self.code, self.weights = code, weights

    def run(self, inputs, context):
        instructions, outputs = self.code
        registers = [tensor.numpy() for tensor in (*inputs, *self.weights)]
        for operator, attributes, sources in instructions:
            context.check_cancelled()
            operands = [None if source is None else registers[source] for source in sources]
            try:
                with np.errstate(all="ignore"):
                    result = _INSTRUCTIONS[operator](*operands, **attributes)
                    registers.append(np.asarray(result, np.float32))
            except (ValueError, IndexError) as error:
                raise InvalidArgument(f"{operator} cannot take its operands: {error}") from None
        results = []
        for index, source in enumerate(outputs):
            results.append(context.output(index, ElementType.FLOAT, registers[source].shape))
            results[-1].numpy()[...] = registers[source]
        return results


class Compiler(Backend):
    """Compiles whole float32 partitions, and saves them if it is given a `compiler_version`."""

    operators = ("Add", "Sub", "Mul", "MatMul", "Relu")

    def decline(self, node):
        if node.operator not in self.operators:
            return f"the compiler has no {node.operator}"
        if any(v.element_type is not ElementType.FLOAT for v in (node.inputs[0], *node.writes)):
            return "the compiler takes float32 only"
        return "the compiler gives one output" if node.writes != node.outputs[:1] else None

    def compile(self, partition, context):
        constants = list(dict.fromkeys(v for n in partition.nodes for v in n.reads if v.constant))
        weights = [self.place(value, context) for value in constants]
        return Compiled(self.generate(partition, constants), weights)

    def place(self, value, context):
        return context.weight(value)

    def generate(self, partition, constants):
        values = [*partition.inputs, *constants, *(node.writes[0] for node in partition.nodes)]
        registers = {value: index for index, value in enumerate(values)}
        instructions = [
            (node.operator, dict(node.attributes), [registers.get(v) for v in node.inputs])
            for node in partition.nodes
        ]
        return instructions, [registers[value] for value in partition.outputs]

    def save_program(self, program):
        file = io.BytesIO()
        np.savez(file, self.text(program.code), *[weight.numpy() for weight in program.weights])
        return file.getvalue()

    def text(self, code):
        return json.dumps(code)

    def load_program(self, content, context):
        text, *arrays = np.load(io.BytesIO(content)).values()
        weights = [context.weight(Value.from_numpy(f"w{i}", a)) for i, a in enumerate(arrays)]
        return Compiled(json.loads(text.item()), weights)


def session(provider, model, **config):
    """Open a model, given as a graph's text or a path, with no other provider to fall back on."""
    if isinstance(model, str):
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> g {model}')
    manager = ortcore.SessionManager()
    manager.register(provider)
    options = ortcore.SessionOptions()
    for key, value in {"session.disable_cpu_ep_fallback": "1", **config}.items():
        options.add_session_config_entry(key, value)
    return ortcore.InferenceSession(model, options, providers=[provider.name], manager=manager)


def run(opened, *arrays):
    """Return a session's first output."""
    feeds = {each.name: array for each, array in zip(opened.get_inputs(), arrays, strict=True)}
    return opened.run(None, feeds)[0]


def floats(*values):
    return np.array(values, np.float32)


def ones(*shape):
    return np.ones(shape, np.float32)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
