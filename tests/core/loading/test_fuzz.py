"""Damaged models load or raise an `OrtError`. ORTCORE_FUZZ_SECONDS makes the run a long one."""

import os
import random
import time

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, defs, helper
from onnx import TensorProto as T

from ortcore._loading import expand_function, load_model, specialise
from ortcore._simplify import simplify
from ortcore.errors import OrtError
from tests.support.models import model, node, ramp, tensor

pytestmark = pytest.mark.slow

SECONDS = float(os.environ.get("ORTCORE_FUZZ_SECONDS", 0))
NUMBERS = [0, 1, 1, 1, 2, 2, 3, 4, -1, -1, -2, 7, 2**31, 2**40, 2**63 - 1, -(2**63)]
SIZES = [1, 1, 2, 2, 3, 4, 0, "n", None, 2**40]
WORDS = ["", "none", "linear", "nearest", "SAME_UPPER", "VALID", "LEFT", "forward", "ab,bc->ac"]
SCHEMAS = sorted(defs.get_all_schemas_with_history(), key=lambda s: (s.name, s.since_version))


def body(inputs):
    nodes = [node("Neg", [f"b{inputs - 1}" if inputs else "x0"], ["out"])]
    infos = [helper.make_empty_tensor_value_info(f"b{index}") for index in range(inputs)]
    return helper.make_graph(nodes, "body", infos, [*infos[1:-1], tensor("out")])


def seed_model():
    nodes = [
        node("MatMul", ["x0", "w"], ["a"]),
        node("Reshape", ["a", "target"], ["b"]),
        node("F", ["b"], ["c"], domain="local"),
        node("Loop", ["n", "", "c"], ["y"], body=body(3)),
    ]
    proto = model(
        nodes, [tensor("x0", ["n", 17])], [tensor("y")], 11, w=ramp(17, 16), target=[0, 4, -1], n=2
    )
    inner = [node("Softmax", ["a"], ["b"], axis=1)]
    proto.functions.append(
        helper.make_function("local", "F", ["a"], ["b"], inner, proto.opset_import)
    )
    return proto.SerializeToString()


def damaged_bytes(rng, seed=seed_model()):  # noqa: B008
    data = bytearray(seed)
    for _ in range(rng.randint(1, 3)):
        place = rng.choice([rng.randrange(400), -rng.randrange(1, 200)])
        data[place] = rng.choice([0, 0xFF, data[place] ^ 1 << rng.randrange(8), rng.randrange(256)])
    return bytes(data)


def random_attribute(rng, kind):
    numbers = rng.choices(NUMBERS, k=rng.choice([0, 1, 1, 2, 2, 3, 4]))
    return {
        AttributeProto.INT: lambda: rng.choice(NUMBERS),
        AttributeProto.INTS: lambda: numbers,
        AttributeProto.FLOAT: lambda: rng.choice([0.0, 0.5, -1.0, np.nan, np.inf]),
        AttributeProto.FLOATS: lambda: list(map(float, numbers)),
        AttributeProto.STRING: lambda: rng.choice(WORDS),
        AttributeProto.STRINGS: lambda: rng.choices(WORDS, k=len(numbers)),
        AttributeProto.TENSOR: lambda: onnx.numpy_helper.from_array(np.array(numbers, np.int64)),
        AttributeProto.GRAPH: lambda: body(rng.randrange(4)),
    }.get(kind, lambda: None)()


def odd_node(rng):
    """One operator of any version, with well-formed but arbitrary operands and attributes."""
    schema = rng.choice(SCHEMAS)
    count = rng.randint(schema.min_input, min(schema.max_input, len(schema.inputs) + 1))
    names, inputs, weights, chosen = [f"x{index}" for index in range(count)], [], {}, {}
    for index, name in enumerate(names):
        formal = schema.inputs[min(index, len(schema.inputs) - 1)]
        kinds = [
            k
            for k in ("float", "int64", "bool", "uint8", "int32", "string")
            if f"tensor({k})" in formal.types
        ]
        kind = chosen.setdefault(formal.type_str, rng.choice(kinds[:2] or ["float"]))
        if formal.option.name == "Optional" and rng.random() < 0.3:
            names[index] = ""
        elif kind in ("int64", "float") and rng.random() < (0.5 if kind == "int64" else 0.1):
            numbers = rng.choices(NUMBERS, k=rng.randrange(5)) or rng.choice([[], 0, 2, -1])
            weights[name] = np.array(numbers, np.int64 if kind == "int64" else np.float32)
        else:
            shape = rng.choices(SIZES, k=rng.randrange(5)) if rng.random() < 0.9 else None
            inputs.append(tensor(name, shape, T.DataType.Value(kind.upper())))
    count = rng.randint(schema.min_output, min(schema.max_output, len(schema.outputs) + 1))
    only = node(schema.name, names, [f"y{index}" for index in range(count)], domain=schema.domain)
    for name, formal in sorted(schema.attributes.items()):
        value = random_attribute(rng, int(formal.type))
        if value is not None and (formal.required or rng.random() < 0.4):
            only.attribute.append(helper.make_attribute(name, value, attr_type=int(formal.type)))
    outputs = list(map(helper.make_empty_tensor_value_info, only.output))
    domains = [(schema.domain, schema.since_version)]
    return model([only], inputs, outputs, 21, domains, **weights)


def exercise(source):
    """Return whether it loads."""
    try:
        loaded = load_model(source)
        graph = loaded.graph
        for each in graph.walk():
            expand_function(each)
            for value in each.reads:
                if value.constant:
                    value.constant.read()
        specialise(graph, [None] * len(graph.inputs))
        simplify(loaded)
    except OrtError:
        return False
    return True


@pytest.mark.parametrize("generate", [damaged_bytes, odd_node])
def test_any_model_loads_or_is_refused(generate):
    deadline, seed, loaded = time.monotonic() + SECONDS / 2, 0, 0
    while seed < 1500 or time.monotonic() < deadline:
        try:
            loaded += exercise(generate(random.Random(seed)))
        except Exception as error:
            error.add_note(f"From seed {seed}.")
            raise
        seed += 1
    assert 0.02 * seed < loaded < 0.98 * seed
