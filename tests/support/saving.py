"""A toy provider that saves its programs."""

import pickle

import numpy as np

from ortcore_providers import Program
from tests.support.providers import FUNCTIONS, Toy

_FUNCTIONS = FUNCTIONS | {"MatMul": np.matmul}


class SavedProgram(Program):
    def __init__(self, steps, weights, inputs, outputs, shapes):
        self.state = steps, weights, inputs, outputs, shapes

    def run(self, given, context):
        steps, weights, inputs, outputs, shapes = self.state
        assert shapes in (None, [each.shape for each in given])
        arrays = weights | {name: each.numpy() for name, each in zip(inputs, given, strict=True)}
        for operator, reads, written in steps:
            arrays[written] = _FUNCTIONS[operator](*map(arrays.get, reads))
        results = []
        for index, name in enumerate(outputs):
            results.append(context.output(index, given[0].element_type, np.shape(arrays[name])))
            results[-1].numpy()[...] = arrays[name]
        return results


class Saver(Toy):
    compiler_version = "toycc 1"
    architecture = "toy v1"
    loads = 0

    def compile(self, partition, context):
        self.compiled.append(partition)
        nodes = partition.nodes
        return SavedProgram(
            [(n.op_type, [v.name for v in n.inputs], n.outputs[0].name) for n in nodes],
            {v.name: v.constant.numpy().copy() for n in nodes for v in n.reads if v.constant},
            [value.name for value in partition.inputs],
            [value.name for value in partition.outputs],
            [value.shape for value in partition.inputs] if self.fixed_shapes else None,
        )

    def save_program(self, program):
        return pickle.dumps(program.state)

    def load_program(self, content, context):
        self.loads += 1
        return SavedProgram(*pickle.loads(content))


def fixed():
    return Saver(fixed_shapes=True)


class LoadsTheLatest(Saver):
    """Its bytes only name a program, and the name is the same for each."""

    def save_program(self, program):
        self.latest = program.state
        return b"program"

    def load_program(self, content, context):
        return SavedProgram(*self.latest)


def mixes_up_shapes():
    return LoadsTheLatest(fixed_shapes=True)


class NeverLoads(Saver):
    def load_program(self, content, context):
        return "it does not know the format"
