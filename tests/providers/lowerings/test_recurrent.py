"""RNN, GRU and LSTM, against the reference provider, since onnx.reference ignores much of them."""

import numpy as np
import pytest

import ortcore
from tests.support.cpu import sample
from tests.support.lowerings import check_lowered, one_node, primitives_session

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def operands(op_type, steps, directions, layout=0):
    rows, state = 3 * GATES[op_type], (2, directions, 3) if layout else (directions, 2, 3)
    shapes = [(2, steps, 4) if layout else (steps, 2, 4), (directions, rows, 4)]
    shapes += [(directions, rows, 3), (directions, 2 * rows), (), state]
    shapes += [state, (directions, 9)] if op_type == "LSTM" else []
    arrays = [sample(shape, seed=seed) / 2 for seed, shape in enumerate(shapes)]
    return [*arrays[:4], np.int32([steps - 1, 0 if layout else steps]), *arrays[5:]]


@pytest.mark.parametrize("shapes", ["fixed", "symbolic"])
@pytest.mark.parametrize(
    ("op_type", "count", "settings"),
    [
        ("RNN", 3, {"activations": ["Softsign"]}),
        ("RNN", 6, {"direction": "reverse", "activations": ["Affine"], "activation_beta": [0.3]}),
        ("GRU", 6, {"direction": "bidirectional", "layout": 1}),
        ("GRU", 4, {"linear_before_reset": 1, "clip": 0.5}),
        ("LSTM", 8, {"direction": "bidirectional", "layout": 1}),
        ("LSTM", 8, {"input_forget": 1, "activations": ["HardSigmoid", "Elu", "Tanh"]}),
    ],
)
def test_layers(op_type, count, settings, shapes):
    directions = 2 if settings.get("direction") == "bidirectional" else 1
    given = operands(op_type, 3, directions, settings.get("layout"))[:count]
    settings = {**settings, "hidden_size": 3, "outputs": 3 if op_type == "LSTM" else 2}
    proto, feed = one_node(op_type, *given, **settings)
    want = ortcore.InferenceSession(proto, providers=["ReferenceExecutionProvider"]).run(None, feed)
    check_lowered(op_type, *given, want=want, ulps=32, shapes=[shapes], constant=[1, 2], **settings)


def test_a_short_sequence_is_one_partition():
    proto, _ = one_node("GRU", *operands("GRU", 2, 1), hidden_size=3)
    assert len(primitives_session(proto).explain().partitions) == 1


def test_no_steps_leave_the_state_as_it_was():
    x, w, r, bias, _, h = operands("RNN", 0, 1)
    want = [np.zeros((0, 1, 2, 3), np.float32), h]
    check_lowered("RNN", x, w, r, bias, None, h, want=want, outputs=2, hidden_size=3)
