"""A sound provider that takes float32, and rounds its operands and results to float16."""

import numpy as np

from ortcore_providers import Device, KernelBackend, KernelTable, Provider

HALF = "HalfExecutionProvider"


def softmax(call, x):
    powers = np.exp(x - x.max(call.geometry, keepdims=True))
    return powers / powers.sum(call.geometry, keepdims=True)


FUNCTIONS = {
    "Add": lambda call, a, b: a + b,
    "Clip": lambda call, x, low=None, high=None: x.clip(-np.inf if low is None else low, high),
    "Exp": lambda call, x: np.exp(x),
    "Floor": lambda call, x: np.floor(x),
    "LeakyRelu": lambda call, x: np.where(x < 0, x * call.attributes["alpha"], x),
    "MatMul": lambda call, a, b: a @ b,
    "Mul": lambda call, a, b: a * b,
    "Relu": lambda call, x: np.maximum(x, 0),
    "Sigmoid": lambda call, x: 1 / (1 + np.exp(-x)),
    "Softmax": softmax,
}


def rounded(array):
    return np.asarray(array, np.float16).astype(np.float32)


class Half(Provider, Device):
    name = HALF
    contract_version = 1
    float16_range = True
    functions = FUNCTIONS

    def devices(self):
        return [self]

    def open(self, options):
        table = KernelTable()

        @table.kernel(*self.functions)
        def kernel(call, *inputs):
            with np.errstate(all="ignore"):
                arrays = [x and rounded(x.numpy()) for x in inputs]
                call.output.numpy()[...] = rounded(self.functions[call.node.op_type](call, *arrays))

        return KernelBackend(table)


class Undeclared(Half):
    float16_range = False


class Wrong(Half):
    functions = FUNCTIONS | {"Add": lambda call, a, b: a + 0.95 * b}


class Summing(Half):
    """It has what the lowerings of means and normalisations need."""

    functions = FUNCTIONS | {
        "Div": lambda call, a, b: a / b,
        "ReduceSum": lambda call, x: x.sum(call.geometry).reshape(call.output.shape),
        "Sqrt": lambda call, x: np.sqrt(x),
        "Sub": lambda call, a, b: a - b,
    }
