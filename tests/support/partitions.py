"""Hand-built graphs, and contexts that record what a program asks of the core."""

import weakref

import numpy as np

from ortcore_providers import Buffer, Cancelled, ElementType, Graph, Node, Tensor, TensorType, Value

DEFAULTS = {"Reshape": {"allowzero": 0}, "Gather": {"axis": 0}, "Concat": {"axis": 0}}


class Builder:
    """`b.Add(x, 1.0)` adds a node and returns its output. Operands may be Python constants."""

    def __init__(self):
        self.nodes, self.inputs = [], []

    def input(self, dtype=np.float32, shape=None):
        type_ = TensorType(ElementType.of(dtype), shape)
        self.inputs.append(Value(f"input{len(self.inputs)}", type_))
        return self.inputs[-1]

    def __getattr__(self, op_type):
        def add(*operands, dtype=None, **attributes):
            name = f"{op_type.lower()}{len(self.nodes)}"
            inputs = tuple(_value(x, f"{name}.{index}") for index, x in enumerate(operands))
            dtype = dtype or (np.int64 if op_type == "Shape" else inputs[0].element_type)
            output = Value(name, TensorType(ElementType.of(dtype)))
            attributes = DEFAULTS.get(op_type, {}) | attributes
            self.nodes.append(Node(op_type, inputs, (output,), attributes, name=name))
            return output

        return add

    def graph(self, *outputs):
        return Graph(tuple(self.nodes), tuple(self.inputs), outputs)


def _value(operand, name):
    if operand is None or isinstance(operand, Value):
        return operand
    array = np.asarray(operand)
    return Value.from_numpy(name, array.astype(np.float32) if array.dtype == float else array)


class Context:
    """Stands for both `CompileContext` and `RunContext`, over host memory."""

    optimize = True
    stream = profiler = None

    def __init__(self, cancel_after=None):
        self.weights, self.uploads, self.downloads, self.outputs = [], [], [], {}
        self.on_host = {}
        self.peak_live = 0
        self._live = []
        self._checks_left = cancel_after

    def weight(self, value):
        self.weights.append(value.name)
        return value.constant.read()

    def empty(self, element_type, shape):
        array = np.full(shape, 99, element_type.dtype)
        self._live = [alive for alive in self._live if alive() is not None] + [weakref.ref(array)]
        self.peak_live = max(self.peak_live, len(self._live))
        buffer = Buffer.borrow(array.nbytes, host_address=array.ctypes.data, owner=array)
        return Tensor(buffer, element_type, shape)

    def output(self, index, element_type, shape):
        self.outputs[index] = self.empty(element_type, shape)
        return self.outputs[index]

    def upload(self, array):
        self.uploads.append(array)
        return Tensor.from_numpy(array.copy())

    def download(self, tensor):
        self.downloads.append(tensor)
        return tensor.numpy()

    def check_cancelled(self):
        if self._checks_left is not None:
            self._checks_left -= 1
            if self._checks_left < 0:
                raise Cancelled("The run was cancelled.")


def run(program, *arrays, context=None):
    inputs = [Tensor.from_numpy(np.asarray(array)) for array in arrays]
    return [tensor.numpy() for tensor in program.run(inputs, context or Context())]
