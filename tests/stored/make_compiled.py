"""Writes a model in today's compiled format: `python -m tests.stored.make_compiled FOLDER`.

Run it once for each version of the format. It computes -((x + W) - V), with the Sub on the CPU.
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnx.parser

import ortcore
from ortcore_providers import Backend, Device, Program, Provider

MODEL = """<ir_version: 10, opset_import: ["": 21]>
    sample (float[n, 3] x) => (float[n, 3] y) <float[3] w = {1, 2, 3}, float[3] v = {10, 20, 30}>
    { a = Add(x, w) b = Sub(a, v) y = Neg(b) }"""


class Affine(Program):
    def __init__(self, factor, terms):
        self.state = factor, terms

    def run(self, inputs, context):
        (x,), (factor, terms) = inputs, self.state
        y = context.output(0, x.element_type, x.shape)
        y.numpy()[...] = factor * x.numpy() + np.float32(terms)
        return [y]


class Stored(Provider, Device, Backend):
    """What this saves must never change, since the stored models hold it."""

    name = "StoredExecutionProvider"
    contract_version = 1
    compiler_version = "affine 1"
    architecture = "any"
    lowerings = False

    def devices(self):
        return [self]

    def open(self, options):
        return self

    def decline(self, node):
        return None if node.operator in ("Add", "Neg") else "it only adds and negates"

    def compile(self, partition, context):
        (node,) = partition.nodes
        if node.operator == "Neg":
            return Affine(-1, 0)
        return Affine(1, node.inputs[1].constant.numpy().tolist())

    def save_program(self, program):
        return b"\xff" + json.dumps(program.state).encode()  # It is not UTF-8.

    def load_program(self, content, context):
        return Affine(*json.loads(bytes(content[1:])))


def options_and_manager():
    options, manager = ortcore.SessionOptions(), ortcore.SessionManager()
    manager.register(Stored())
    options.add_provider(Stored.name)
    options.add_session_config_entry("session.trust_compiled_models", "1")
    return options, manager


if __name__ == "__main__":
    options, manager = options_and_manager()
    for name, embed in (("embedded.onnx", True), ("side_files.onnx", False)):
        model = onnx.parser.parse_model(MODEL)
        compiler = ortcore.ModelCompiler(options, model, embed, manager=manager)
        compiler.compile_to_file(Path(sys.argv[1], name))
