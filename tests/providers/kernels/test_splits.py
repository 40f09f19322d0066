"""Random mixtures of data and shape arithmetic, split at random between providers."""

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper

import ortcore
from tests.support.models import model, node, ramp, tensor

# Each step reads matrices (m, n) and pairs of sizes (s, t), and writes a matrix or a pair as y.
STEPS = [
    ("m", "Neg m > y"),
    ("m", "Transpose m > y"),
    ("m", "Identity m > y"),
    ("m", "Shape n > a; Reshape m a > b; Add b n > y"),
    ("m", "Reshape m s > y"),
    ("m", "ConstantOfShape s > a; Reshape m t > b; Reshape b s > c; Sub a c > y"),
    ("m", "Gather s first > a; CastLike a m > b; Mul m b > y"),
    ("s", "Shape m > y"),
    ("s", "Gather s swap > y"),
    ("s", "Neg s > a; Abs a > y"),
    ("s", "ReduceMax m > a; Mul a nought > b; CastLike b s > c; Reshape c one > d; Add s d > y"),
]
KERNELS = [
    "Abs",
    "Add",
    "CastLike",
    "ConstantOfShape",
    "Gather",
    "Mul",
    "Neg",
    "ReduceMax",
    "Sub",
    "Transpose",
]
CONSTANTS = {"first": 0, "swap": [1, 0], "one": [1], "nought": np.float32(0)}
picks = st.integers(0, 99)


@pytest.mark.filterwarnings("ignore:ReferenceExecutionProvider")
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), picks, picks), min_size=3, max_size=12),
    st.sets(st.sampled_from(KERNELS)),
    st.sets(picks, max_size=3),
)
def test_any_split_gives_what_onnxruntime_does(steps, left_out, kept):
    pools, nodes, written = {"m": ["x"], "s": ["sizes"]}, [], []
    for index, ((kind, text), i, j) in enumerate(steps):
        names = {name: name for name in CONSTANTS}
        for name, pool, pick in zip("mnst", "mmss", (i, j, i, j), strict=True):
            names[name] = pools[pool][-1 - pick % len(pools[pool])]
        for line in text.split("; "):
            op_type, *inputs, _, output = line.split()
            names[output] = f"{output}{index}"
            nodes.append(node(op_type, [names[name] for name in inputs], [names[output]]))
        pools[kind].append(names["y"])
        written.append(names["y"])
    wanted = sorted({written[-1], *(written[pick % len(written)] for pick in kept)})
    proto = model(
        nodes,
        [tensor("x", ["rows", "columns"]), tensor("sizes", [2], TensorProto.INT64)],
        [helper.make_empty_tensor_value_info(name) for name in wanted],
        **CONSTANTS,
    ).SerializeToString()

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    peer = onnxruntime.InferenceSession(proto, options)
    operators = ",".join(set(KERNELS) - left_out)
    session = ortcore.InferenceSession(
        proto, providers=[("SimulatedExecutionProvider", {"operators": operators})]
    )
    for shape, sizes in [((2, 6), (3, 4)), ((2, 6), (12, 1)), ((3, 2), (1, 6)), ((2, 6), (3, 4))]:
        feed = {"x": ramp(*shape), "sizes": np.array(sizes)}
        for got, want in zip(session.run(None, feed), peer.run(None, feed), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-6, strict=True)
