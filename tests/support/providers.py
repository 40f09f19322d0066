"""A provider written straight on the contract, which tests bend by overriding its parts."""

import numpy as np

from ortcore import SessionManager
from ortcore_providers import Backend, Device, Program, Provider

CPU = "CPUExecutionProvider"
REFERENCE = "ReferenceExecutionProvider"
SIMULATED = "SimulatedExecutionProvider"
TOY = "ToyExecutionProvider"

FUNCTIONS = {"Add": np.add, "Mul": np.multiply, "Neg": np.negative, "Abs": np.abs}


class ToyProgram(Program):
    def __init__(self, partition, context, log):
        self.partition, self.log = partition, log
        reads = [value for node in partition.nodes for value in node.reads]
        self.weights = {value: context.weight(value) for value in reads if value.constant}

    def run(self, inputs, context):
        known = {**self.weights, **dict(zip(self.partition.inputs, inputs, strict=True))}
        arrays = {value: tensor.numpy() for value, tensor in known.items()}
        for node in self.partition.nodes:
            arrays[node.outputs[0]] = FUNCTIONS[node.op_type](*map(arrays.get, node.inputs))
        results = []
        for index, value in enumerate(self.partition.outputs):
            results.append(context.output(index, value.element_type, arrays[value].shape))
            results[-1].numpy()[...] = arrays[value]
        return results

    def close(self):
        self.log.append("program closed")


class Toy(Provider, Device, Backend):
    """All three roles in one object. Keywords become attributes; `log` records its life."""

    name = TOY
    contract_version = 1
    operators = tuple(FUNCTIONS)
    program = ToyProgram

    def __init__(self, **attributes):
        self.log, self.compiled = [], []
        vars(self).update(attributes)

    def devices(self):
        self.log.append("devices listed")
        return [self]

    def open(self, options):
        self.opened_with = options
        return self

    def decline(self, node):
        return None if node.op_type in self.operators else f"no {node.op_type} in the toy box"

    def compile(self, partition, context):
        self.compiled.append(partition)
        return self.program(partition, context, self.log)

    def close(self):
        self.log.append("backend closed")


def manager_with(*providers):
    """A manager of its own, with the installed providers and these."""
    manager = SessionManager()
    for provider in providers:
        manager.register(provider)
    return manager


def device_of(manager, name, device_id=0):
    return [
        device for device in manager.get_ep_devices(include_emulated=True) if device.ep_name == name
    ][device_id]


def bytes_in_use(manager, name, device_id=0):
    stats = device_of(manager, name, device_id).allocator_stats()
    return {kind: each.bytes_in_use for kind, each in stats.items()}


def simulated(operators=None, **options):
    """An entry for `providers=`."""
    return SIMULATED, options if operators is None else {"operators": operators, **options}
