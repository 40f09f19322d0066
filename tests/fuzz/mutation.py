"""Bending a valid model and feed: odd shapes, extreme integers and wrong attributes."""

import numpy as np
import onnx
from onnx import AttributeProto, defs, helper, numpy_helper

INTEGERS = [
    0,
    0,
    1,
    1,
    2,
    3,
    5,
    17,
    -1,
    -1,
    -2,
    -9,
    2**15,
    2**31,
    2**32 + 1,
    2**62,
    2**63 - 1,
    -(2**63),
]
REALS = [0.0, -1.0, 0.5, 3.0, 1e-30, 1e9, 1e30, np.inf, -np.inf, np.nan]
WORDS = [b"", b"SAME_UPPER", b"SAME_LOWER", b"VALID", b"reflect", b"wrap", b"cubic", b"reverse"]


def bend_array(array, random):
    shape, choice = list(array.shape), random.randrange(6)
    if choice < 2 and array.size and array.dtype.kind in "iuf":
        bent, values = array.copy(), REALS if array.dtype.kind == "f" else INTEGERS
        with np.errstate(all="ignore"):
            value = np.array(random.choice(values)).astype(array.dtype)
        bent.flat[random.randrange(array.size) if choice else slice(None)] = value
        return bent
    if choice == 2 or not shape:
        shape.insert(random.randint(0, len(shape)), random.choice([0, 1, 1, 2]))
    elif choice == 3:
        del shape[random.randrange(len(shape))]
    else:
        axis = random.randrange(len(shape))
        shape[axis] = random.choice([0, 0, 1, 2, max(shape[axis] - 1, 0), shape[axis] + 1, 67])
    return np.resize(array, shape)


def bend_attribute(node, random):
    if defs.has(node.op_type, node.domain) and random.random() < 0.3:
        known = defs.get_schema(node.op_type, node.domain).attributes
        if absent := sorted(known.keys() - {each.name for each in node.attribute}):
            name = random.choice(absent)
            added = node.attribute.add(name=name, type=known[name].type.value)
            added.ints.extend([1] * random.choice([1, 2, 4]) * (added.type == AttributeProto.INTS))
            if added.type == AttributeProto.TENSOR:
                added.t.CopyFrom(numpy_helper.from_array(np.ones(2, random.choice("fdq"))))
    if not node.attribute:
        return
    attribute = random.choice(node.attribute)
    if random.random() < 0.1:
        node.attribute.remove(attribute)
    elif attribute.type == AttributeProto.INT:
        attribute.i = random.choice(INTEGERS)
    elif attribute.type == AttributeProto.FLOAT:
        attribute.f = random.choice(REALS)
    elif attribute.type == AttributeProto.STRING:
        attribute.s = random.choice(WORDS)
    elif listed := attribute.ints or attribute.floats:
        value = random.choice(INTEGERS if attribute.ints else REALS)
        at = random.randrange(len(listed))
        listed[at : at + 1] = [value] * random.choice([0, 1, 1, 1, 2])
    elif listed := attribute.strings:
        value, at = random.choice([*listed, b"", b"\xff"]), random.randrange(len(listed))
        listed[at : at + 1] = [value] * random.choice([0, 1, 1, 1, 2])
    elif attribute.type == AttributeProto.TENSOR:
        bent = bend_array(numpy_helper.to_array(attribute.t), random)
        attribute.t.CopyFrom(numpy_helper.from_array(bent))


def mutate(serialised, feed, random):
    """Return a model whose inputs have no declared shape, so that only kernels can refuse them."""
    proto, feed = onnx.ModelProto.FromString(serialised), dict(feed)
    graph = proto.graph
    for weight in [each for each in graph.initializer if random.random() < 0.3]:
        if weight.name not in feed:
            feed[weight.name] = numpy_helper.to_array(weight)
            graph.input.append(helper.make_tensor_value_info(weight.name, weight.data_type, None))
        graph.initializer.remove(weight)
    for declared in graph.input if random.random() < 0.8 else ():
        if declared.type.HasField("tensor_type"):
            declared.type.tensor_type.ClearField("shape")
    for _ in range(random.choice([1, 1, 2, 3])):
        choice, node = random.random(), random.choice(graph.node)
        if choice < 0.5 and feed:
            name = random.choice(sorted(feed))
            feed[name] = bend_array(feed[name], random)
        elif choice < 0.65 and graph.initializer:
            weight = random.choice(graph.initializer)
            bent = bend_array(numpy_helper.to_array(weight), random)
            weight.CopyFrom(numpy_helper.from_array(bent, weight.name))
        elif choice < 0.7 and node.input:
            node.input[random.randrange(len(node.input))] = random.choice(["", *node.input])
        else:
            bend_attribute(node, random)
    return proto, feed
