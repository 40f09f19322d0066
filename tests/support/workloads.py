"""Models and providers for tests of threads, processes and signals."""

import threading

import numpy as np
from onnx import TensorProto, helper

from tests.support.models import model, node, ramp, tensor
from tests.support.providers import Toy, ToyProgram

WIDTH = 64
WEIGHT = ramp(WIDTH, WIDTH) % 7


def dense():
    """y = x @ WEIGHT + x, which is exact for small whole numbers."""
    nodes = [node("MatMul", ["x", "w"], ["t"]), node("Add", ["t", "x"], ["y"])]
    return model(nodes, [tensor("x", ["n", WIDTH])], [tensor("y", ["n", WIDTH])], w=WEIGHT)


def dense_case(rows, seed=0):
    """A feed for `dense`, and its result."""
    x = np.random.default_rng(seed).integers(-9, 9, (rows, WIDTH))
    return {"x": x.astype(np.float32)}, (x @ WEIGHT.astype(int) + x).astype(np.float32)


def counter():
    """y = n, by a Loop that adds 1 at each turn. With a huge n it is endless."""
    body = helper.make_graph(
        [node("Identity", ["go"], ["again"]), node("Add", ["a", "one"], ["b"])],
        "body",
        [tensor("i", [], TensorProto.INT64), tensor("go", [], TensorProto.BOOL), tensor("a", [1])],
        [tensor("again", [], TensorProto.BOOL), tensor("b", [1])],
    )
    nodes = [node("Loop", ["n", "yes", "zero"], ["y"], body=body)]
    weights = {"yes": True, "zero": np.float32([0]), "one": np.float32([1])}
    return model(nodes, [tensor("n", [], TensorProto.INT64)], [tensor("y", [1])], **weights)


ENDLESS = {"n": np.array(1 << 62)}


def gated(**attributes):
    """A toy whose runs on other threads than the main one set `entered`, then await `released`."""

    class Gated(ToyProgram):
        def run(self, inputs, context):
            if threading.current_thread() is not threading.main_thread():
                toy.entered.set()
                assert toy.released.wait(60)
            self.log.append("ran")
            return super().run(inputs, context)

    toy = Toy(program=Gated, entered=threading.Event(), released=threading.Event(), **attributes)
    return toy
