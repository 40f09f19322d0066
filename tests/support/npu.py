"""An NPU that takes only QDQ groups, and computes from the quantised operands that it is shown."""

import numpy as np

from ortcore._loading import load_model
from ortcore_providers import (
    Constant,
    Graph,
    Node,
    Program,
    QdqGroup,
    Value,
    claim_qdq_groups,
    group_qdq_nodes,
    to_onnx,
)
from ortcore_providers._for_core import run_reference
from tests.support.providers import Toy


class NpuProgram(Program):
    def __init__(self, partition: Graph, steps):
        self.partition, self._steps = partition, steps
        for step in steps:
            inputs = filter(None, step.inputs if isinstance(step, QdqGroup) else ())
            nodes = step.nodes if isinstance(step, QdqGroup) else [step]
            values = [v for x in inputs for v in (x.values, x.scale, x.zero)]
            for value in filter(None, values + [v for node in nodes for v in node.reads]):
                if value.constant:
                    value.constant.retain()

    def run(self, inputs, context):
        known = {v: x.numpy() for v, x in zip(self.partition.inputs, inputs, strict=True)}
        for step in self._steps:
            if isinstance(step, Node):
                known |= compute(step, step.inputs, known)
                continue
            scratch = dict(known)  # No float outlives its group.
            for x in filter(None, step.inputs):
                scratch |= compute(x.node, (x.values, x.scale, x.zero), scratch)
            for node in step.nodes:
                scratch |= compute(node, node.inputs, scratch)
            known[step.output.values] = scratch[step.output.values]
        results = []
        for index, value in enumerate(self.partition.outputs):
            results.append(context.output(index, value.element_type, known[value].shape))
            results[-1].numpy()[...] = known[value]
        return results


def compute(node, inputs, known):
    def constant(value):
        return value if value.constant else Value(value.name, value.type, fixed(known[value]))

    def fixed(array):
        return Constant.from_numpy(np.array(array))

    operands = tuple(value and constant(value) for value in inputs)
    results = run_reference(Node(node.op_type, operands, node.outputs, node.attributes))
    return dict(zip(node.writes, results, strict=True))


class Npu(Toy):
    """`operators` are those of the groups that it takes, and `plain` those that it takes alone."""

    operators = ("MatMul", "Add", "Relu")
    plain = ()

    def decline_group(self, group):
        return None if group.node.operator in self.operators else "it lacks the operator"

    def decline(self, node):
        return None if node.operator in self.plain else "it takes only QDQ groups"

    def claim(self, graph, nodes):
        return claim_qdq_groups(graph, nodes, self.decline_group, self.decline)

    def compile(self, partition, context):
        self.compiled.append(partition)
        return NpuProgram(partition, group_qdq_nodes(partition, self.decline_group))


class SavingNpu(Npu):
    compiler_version = "npucc 1"

    def save_program(self, program):
        return to_onnx(program.partition).SerializeToString()

    def load_program(self, content, context):
        partition = load_model(bytes(content)).graph
        return NpuProgram(partition, group_qdq_nodes(partition, self.decline_group))
