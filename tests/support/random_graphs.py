"""Random graphs at any opset, each value with its float64 result worked out in NumPy."""

import math

import numpy as np
from hypothesis import strategies as st
from onnx import TensorProto

from tests.support.models import model, node, tensor

erf = np.vectorize(math.erf, [float])


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


class Builder:
    """Each `add_*` method appends an operator, or a pattern that gets fused, after `x`."""

    def __init__(self, draw, opset):
        self.draw, self.opset = draw, opset
        self.generator = np.random.default_rng(draw(st.integers(0, 2**16)))
        self.nodes, self.weights, self.results = [], {}, {}

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def random(self, *shape):
        return self.generator.standard_normal(shape).astype(np.float32)

    def constant(self, value, dtype=np.float32):
        name = f"c{len(self.weights)}"
        self.weights[name] = np.asarray(value, dtype)
        return name

    def emit(self, op_type, inputs, function, moved=None, since=0, **attributes):
        """`moved` holds attributes that became inputs at opset `since`."""
        operands = [self.results.get(name, self.weights.get(name)) for name in inputs]
        inputs, name = list(inputs), f"v{len(self.nodes)}"
        for key, value in (moved or {}).items():
            if self.opset < since:
                attributes[key] = value
            else:
                inputs.append(
                    self.constant(value, np.float32 if type(value) is float else np.int64)
                )
        self.nodes.append(node(op_type, inputs, [name], name, **attributes))
        self.results[name] = np.asarray(function(*(each.astype(float) for each in operands)))
        return name

    def shape(self, x):
        return self.results[x].shape

    def axis(self, x):
        rank = len(self.shape(x))
        return self.draw(st.integers(-rank if self.opset >= 11 else 0, rank - 1))

    def add_activation(self, x):
        op_type, function = self.pick(
            ("Relu", lambda v: np.maximum(v, 0)),
            ("Tanh", np.tanh),
            ("Sigmoid", lambda v: 1 / (1 + np.exp(-v))),
            ("LeakyRelu", lambda v: np.where(v < 0, 0.01 * v, v)),
            ("HardSigmoid", lambda v: np.clip(0.2 * v + 0.5, 0, 1)),
            ("Neg", np.negative),
            ("Identity", lambda v: v),
            ("Dropout", lambda v: v),
        )
        return self.emit(op_type, [x], function)

    def add_arithmetic(self, x):
        """With a constant that broadcasts, or with an earlier value: a residual."""
        shape = self.shape(x)
        kept = self.draw(st.integers(0, len(shape)))
        other = self.constant(self.random(*(self.pick(1, size) for size in shape[kept:])))
        other = self.pick(other, *(name for name in self.results if self.shape(name) == shape))
        op_type, function = self.pick(("Add", np.add), ("Sub", np.subtract), ("Mul", np.multiply))
        return self.emit(op_type, self.pick([x, other], [other, x]), function)

    def add_clip(self, x):
        return self.emit("Clip", [x], lambda v: v.clip(-0.5, 1), {"min": -0.5, "max": 1.0}, 11)

    def add_linear(self, x):
        depth, columns = self.shape(x)[-1], self.pick(3, 17, 70)
        y = self.emit("MatMul", [x, self.constant(self.random(depth, columns) / depth)], np.matmul)
        return self.emit("Add", [y, self.constant(self.random(columns))], np.add)

    def add_softmax(self, x):
        axis, shape = self.axis(x), self.shape(x)
        if self.opset >= 13:
            return self.emit("Softmax", [x], lambda v: softmax(v, axis), axis=axis)
        rows = math.prod(shape[:axis])
        return self.emit(
            "Softmax", [x], lambda v: softmax(v.reshape(rows, -1), 1).reshape(shape), axis=axis
        )

    def add_reduction(self, x):
        axis, keep = self.axis(x), len(self.shape(x)) == 1 or self.pick(True, False)
        op_type, function, since = self.pick(
            ("ReduceSum", np.sum, 13), ("ReduceMax", np.max, 18), ("ReduceMean", np.mean, 18)
        )
        reduce = lambda v: function(v, axis, keepdims=keep)  # noqa: E731
        return self.emit(op_type, [x], reduce, {"axes": [axis]}, since, keepdims=keep)

    def add_transpose(self, x):
        order = self.draw(st.permutations(range(len(self.shape(x)))))
        return self.emit("Transpose", [x], lambda v: v.transpose(order), perm=order)

    def add_unsqueeze(self, x):
        axis = self.axis(x)
        return self.emit("Unsqueeze", [x], lambda v: np.expand_dims(v, axis), {"axes": [axis]}, 13)

    def add_reshape(self, x):
        target = self.constant([0, -1], np.int64)
        return self.emit("Reshape", [x, target], lambda v, _: v.reshape(len(v), -1))

    def add_slice(self, x):
        axis = self.axis(x)
        start = self.draw(st.integers(0, self.shape(x)[axis] - 1))
        moved = {"starts": [start], "ends": [start + 5], "axes": [axis]}
        cut = lambda v: np.moveaxis(np.moveaxis(v, axis, 0)[start : start + 5], 0, axis)  # noqa: E731
        return self.emit("Slice", [x], cut, moved, 10)

    def add_pad(self, x):
        pads = [(self.pick(0, 1), self.pick(0, 2)) for _ in self.shape(x)]
        flat = np.transpose(pads).ravel().tolist()
        return self.emit("Pad", [x], lambda v: np.pad(v, pads), {"pads": flat}, 11)

    def add_concat(self, x):
        axis, other = self.axis(x), self.add_activation(x)
        return self.emit("Concat", [x, other], lambda *v: np.concatenate(v, axis), axis=axis)

    def add_layer_norm(self, x):
        last = len(self.shape(x)) - 1
        mean = (lambda v: v.mean(-1, keepdims=True), {"axes": [last]}, 18)
        centred = self.emit("Sub", [x, self.emit("ReduceMean", [x], *mean)], np.subtract)
        squares = self.emit("Pow", [centred, self.constant(2)], np.power)
        variance = self.emit(
            "Add", [self.emit("ReduceMean", [squares], *mean), self.constant(0.1)], np.add
        )
        y = self.emit("Div", [centred, self.emit("Sqrt", [variance], np.sqrt)], np.divide)
        y = self.emit("Mul", [y, self.constant(self.random(self.shape(x)[-1]))], np.multiply)
        return self.emit("Add", [y, self.constant(self.random(self.shape(x)[-1]))], np.add)

    def add_gelu(self, x):
        if self.opset < 9:
            return self.emit("Mul", [x, self.emit("Tanh", [x], np.tanh)], np.multiply)
        y = self.emit("Erf", [self.emit("Div", [x, self.constant(math.sqrt(2))], np.divide)], erf)
        y = self.emit("Mul", [x, self.emit("Add", [y, self.constant(1)], np.add)], np.multiply)
        return self.emit("Mul", [y, self.constant(0.5)], np.multiply)

    def add_attention(self, x):
        if (rank := len(self.shape(x))) < 2:
            return x
        order = [*range(rank - 2), rank - 1, rank - 2]
        keys = self.emit("Transpose", [x], lambda v: v.transpose(order), perm=order)
        scores = self.emit("MatMul", [x, keys], np.matmul)
        scores = self.emit("Div", [scores, self.constant(self.shape(x)[-1])], np.divide)
        weights = self.emit("Softmax", [scores], lambda v: softmax(v, -1), axis=rank - 1)
        return self.emit("MatMul", [weights, x], np.matmul)

    def add_convolution(self, x):
        if len(shape := self.shape(x)) not in (3, 4):
            return x
        rank, size, count = len(shape) - 2, self.pick(1, 3), self.pick(2, 17)
        filters = self.random(count, shape[1], *[size] * rank) / (shape[1] * size)

        def convolve(v, w):
            padded = np.pad(v, [(0, 0)] * 2 + [(size // 2, size // 2)] * rank)
            windows = np.lib.stride_tricks.sliding_window_view(padded, w.shape[2:], (2, 3)[:rank])
            return np.einsum("nchwij,mcij->nmhw" if rank == 2 else "nchi,mci->nmh", windows, w)

        def normalize(v, *parameters):
            scale, bias, mean, variance = (each.reshape(-1, *[1] * rank) for each in parameters)
            return (v - mean) / np.sqrt(variance + 1e-5) * scale + bias

        y = self.emit("Conv", [x, self.constant(filters)], convolve, pads=[size // 2] * 2 * rank)
        parameters = [*self.random(3, count), 1 + self.random(count) ** 2]
        return self.emit("BatchNormalization", [y, *map(self.constant, parameters)], normalize)


STEPS = sorted(name for name in vars(Builder) if name.startswith("add_"))
LARGEST = 4000


@st.composite
def graphs(draw, opsets):
    """A model, its feed, and the expected outputs, some of which may lie inside a pattern."""
    builder = Builder(draw, draw(st.sampled_from(opsets)))
    x = builder.random(*draw(st.lists(st.sampled_from([1, 2, 5, 9]), min_size=1, max_size=4)))
    builder.results["x"], last = x, "x"
    for step in draw(st.lists(st.sampled_from(STEPS), min_size=2, max_size=8)):
        small = builder.results[last].size <= LARGEST and len(builder.shape(last)) < 5
        last = getattr(builder, step)(last if small else "x")
    outputs = list(
        {last: 0, **dict.fromkeys(draw(st.lists(st.sampled_from([*builder.results]), max_size=2)))}
    )
    declared = [draw(st.sampled_from([size, f"n{axis}"])) for axis, size in enumerate(x.shape)]
    inputs = [tensor("x", declared, TensorProto.FLOAT)]
    proto = model(
        builder.nodes, inputs, list(map(tensor, outputs)), builder.opset, **builder.weights
    )
    return proto, {"x": x}, [builder.results[name] for name in outputs]
