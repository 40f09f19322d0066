"""`terminate` and Ctrl-C end a run in the middle of a native step.

Each model is one step that would take from seconds to minutes. The engine checks before a step and
not after the last one, so a run raises only if the step itself notices.
"""

import signal
import threading

import numpy as np
import pytest
from onnx import helper

import ortcore
from ortcore.errors import Cancelled
from tests.support.cpu import cpu_session, run_operator
from tests.support.models import model, node, tensor

SIDE = 12_288
CONTRIB, ML = "com.microsoft", "ai.onnx.ml"


def zeros(*shape, dtype=np.float32):
    """Pages that are only ever read take no memory."""
    return np.zeros(shape, dtype)


def attention_inputs(*shape):
    return dict.fromkeys("qkv", zeros(*shape))


def four_bit_weights(depth, columns):
    return {"b": zeros(columns, depth // 128, 64, dtype="u1"), "s": zeros(columns * depth // 128)}


def support_vectors(count):
    lists = dict.fromkeys(["support_vectors", "coefficients"], [1.0] * count)
    return {**lists, "n_supports": count, "kernel_type": "RBF", "domain": ML}


def chain_of_branches(depth):
    return {
        **dict.fromkeys(["nodes_treeids", "nodes_featureids"], [0] * depth),
        **dict.fromkeys(["nodes_truenodeids", "nodes_falsenodeids"], range(1, depth + 1)),
        "nodes_nodeids": range(depth),
        "nodes_values": [0.0] * depth,
        "nodes_modes": ["BRANCH_LEQ"] * (depth - 1) + ["LEAF"],
        "domain": ML,
    }


# Each gives an operator, its inputs, its constant inputs, and its attributes.
STEPS = {
    "MatMul": lambda: ("MatMul", dict.fromkeys("ab", zeros(SIDE, SIDE)), {}, {}),
    "MatMul of int64": lambda: (
        "MatMul",
        dict.fromkeys("ab", zeros(4096, 4096, dtype="i8")),
        {},
        {},
    ),
    "MatMulInteger": lambda: (
        "MatMulInteger",
        {"a": zeros(SIDE, SIDE, dtype="u1"), "b": zeros(SIDE, 8192, dtype="i1")},
        {},
        {},
    ),
    "MatMulNBits": lambda: (
        "MatMulNBits",
        {"a": zeros(1 << 15, 4096)},
        four_bit_weights(4096, 4096),
        {"K": 4096, "N": 4096, "bits": 4, "block_size": 128, "domain": CONTRIB},
    ),
    "Conv": lambda: ("Conv", {"x": zeros(1, 64, 1 << 17)}, {"w": zeros(64, 64, 2048)}, {}),
    "depthwise Conv": lambda: (
        "Conv",
        {"x": zeros(1, 16, 1 << 20)},
        {"w": zeros(16, 1, 1 << 15)},
        {"group": 16},
    ),
    "MaxPool": lambda: ("MaxPool", {"x": zeros(1, 16, 1 << 20)}, {}, {"kernel_shape": [1 << 15]}),
    "CDist": lambda: ("CDist", dict.fromkeys("ab", zeros(4096, 8192)), {}, {"domain": CONTRIB}),
    "SVMRegressor": lambda: ("SVMRegressor", {"x": zeros(1 << 22, 1)}, {}, support_vectors(4096)),
    "TreeEnsembleRegressor": lambda: (
        "TreeEnsembleRegressor",
        {"x": zeros(1 << 20, 1)},
        {},
        chain_of_branches(1 << 14),
    ),
    "Attention": lambda: ("Attention", attention_inputs(1, 1, 1 << 18, 16), {}, {}),
    "capped Attention": lambda: (
        "Attention",
        attention_inputs(1, 1, 1 << 17, 16),
        {},
        {"softcap": 30.0},
    ),
    "MultiHeadAttention": lambda: (
        "MultiHeadAttention",
        attention_inputs(1, 1 << 18, 16),
        {},
        {"num_heads": 1, "domain": CONTRIB},
    ),
}


def long_run(name, threads):
    op_type, feed, weights, attributes = STEPS[name]()
    inputs = [tensor(k, None, helper.np_dtype_to_tensor_dtype(v.dtype)) for k, v in feed.items()]
    nodes = [node(op_type, [*feed, *weights], ["y"], **attributes)]
    outputs = [helper.make_empty_tensor_value_info("y")]
    return cpu_session(
        model(nodes, inputs, outputs, 24, [(CONTRIB, 1), (ML, 3)], **weights), threads
    ), feed


def assert_the_pool_still_works():
    ones = np.ones((256, 256), np.float32)
    assert (run_operator("MatMul", ones, ones) == 256).all()


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", STEPS)
def test_terminate_stops_a_long_step(name, threads):
    session, feed = long_run(name, threads)
    options = ortcore.RunOptions()
    threading.Timer(0.1, setattr, (options, "terminate", True)).start()
    with pytest.raises(Cancelled, match="terminate"):
        session.run(None, feed, options)
    assert_the_pool_still_works()


@pytest.mark.parametrize("threads", [1, 2])
def test_a_signal_handler_runs_during_a_step_and_may_use_the_pool(threads):
    session, feed = long_run("Attention", threads)
    options = ortcore.RunOptions()

    def handler(*_):
        assert_the_pool_still_works()
        options.terminate = True  # Too late to have any effect, if the step had ended.

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        threading.Timer(0.05, signal.raise_signal, [signal.SIGUSR1]).start()
        with pytest.raises(Cancelled):
            session.run(None, feed, options)
    finally:
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_in_a_long_step_leaves_the_session_usable(threads):
    session, feed = long_run("Attention", threads)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            session.run(None, feed)
    finally:
        signal.signal(signal.SIGINT, previous)
    (y,) = session.run(None, dict.fromkeys("qkv", np.ones((1, 1, 256, 16), np.float32)))
    np.testing.assert_allclose(y, 1, rtol=1e-6)
