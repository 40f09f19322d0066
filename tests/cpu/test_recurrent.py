import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

from ortcore.errors import InvalidArgument
from ortcore.testing import assert_no_copies
from tests.support.cpu import cpu_session, run_nodes, run_operator, sample
from tests.support.in_place import bind_in_place
from tests.support.models import model, node, tensor

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def operands(cell, steps, batch, direction="forward", hidden=19, features=7):
    """Every input of the operator, in order."""
    sides, width = 1 + (direction == "bidirectional"), GATES[cell] * hidden
    shapes = [(steps, batch, features), (sides, width, features), (sides, width, hidden)]
    shapes += [(sides, 2 * width), (batch,), (sides, batch, hidden)]
    shapes += [(sides, batch, hidden), (sides, 3 * hidden)] * (cell == "LSTM")
    arrays = [sample(shape, seed=seed) / 4 for seed, shape in enumerate(shapes)]
    arrays[4] = np.resize(np.int32([steps, 0, 1, steps // 2, steps]), batch)
    return arrays


def run(cell, inputs, **attributes):
    outputs, hidden = 2 + (cell == "LSTM"), inputs[2].shape[-1]
    return run_operator(cell, *inputs, outputs=outputs, hidden_size=hidden, **attributes)


def assert_as_onnxruntime(cell, inputs, constant=(), **attributes):
    names = ["" if each is None else f"x{index}" for index, each in enumerate(inputs)]
    feed = {name: each for name, each in zip(names, inputs, strict=True) if name}
    declared = [
        tensor(k, None, TensorProto.INT32 if k == "x4" else TensorProto.FLOAT) for k in feed
    ]
    outputs = ["y", "h", "c"][: 2 + (cell == "LSTM")]
    nodes = [node(cell, names, outputs, hidden_size=inputs[2].shape[-1], **attributes)]
    proto = model(nodes, declared, list(map(tensor, outputs)))
    wanted = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feed)
    for got, want in zip(run(cell, inputs, constant=constant, **attributes), wanted, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5, strict=True)


@pytest.mark.parametrize("cell", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("steps", "batch"), [(1, 1), (3, 5), (9, 4), (70, 1)])
@pytest.mark.parametrize("optional", [True, False])
def test_every_direction_with_and_without_optional_inputs(cell, direction, steps, batch, optional):
    inputs = operands(cell, steps, batch, direction)
    assert_as_onnxruntime(cell, inputs if optional else inputs[:3], direction=direction)


@pytest.mark.parametrize(
    ("cell", "attributes"),
    [("RNN", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("LSTM", {})],
)
@pytest.mark.parametrize("constant", [(), (1, 2)], ids=["fed", "packed"])
@pytest.mark.parametrize(
    ("direction", "batch", "hidden"),
    [
        pytest.param("bidirectional", 1, 150, id="a direction for each thread"),
        pytest.param("reverse", 9, 70, id="a group of rows for each thread"),
        pytest.param("forward", 9, 370, id="threads share each step"),
    ],
)
def test_every_way_of_dividing_the_work(cell, attributes, constant, direction, batch, hidden):
    inputs = operands(cell, 7, batch, direction, hidden)
    inputs[2] /= np.sqrt(hidden)  # Or rounding errors would grow with each step.
    assert_as_onnxruntime(cell, inputs, constant, direction=direction, **attributes)


@pytest.mark.parametrize("cell", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize("constant", [False, True], ids=["fed", "packed"])
@pytest.mark.parametrize(
    ("direction", "steps", "batch"),
    [("bidirectional", 40, 1), ("bidirectional", 3, 5), ("reverse", 3, 9), ("forward", 7, 17)],
)
def test_the_number_of_threads_changes_no_bit(cell, constant, direction, steps, batch):
    inputs = operands(cell, steps, batch, direction, hidden=150)
    feed = {f"x{index}": each for index, each in enumerate(inputs)}
    nodes = [node(cell, list(feed), ["y", "h"], hidden_size=150, direction=direction)]
    weights = {name: feed.pop(name) for name in ("x1", "x2") if constant}

    alone, shared = (run_nodes(nodes, feed, ["y", "h"], weights, threads=n) for n in (1, 4))

    for got, want in zip(shared, alone, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_a_nan_stays_in_its_own_row_and_direction():
    inputs = operands("LSTM", 6, 9, "bidirectional", hidden=40)[:4]
    inputs[0][2, 5, 0] = np.nan

    y, _, _ = run("LSTM", inputs, constant=(1, 2), direction="bidirectional")

    expected = np.zeros(y.shape, bool)
    expected[2:, 0, 5] = expected[:3, 1, 5] = True
    np.testing.assert_array_equal(np.isnan(y), expected)


@pytest.mark.parametrize(
    ("cell", "attributes"),
    [
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"clip": 0.25}),
        ("LSTM", {"clip": 0.25}),
        ("LSTM", {"input_forget": 1}),
        ("RNN", {"activations": ["Relu"]}),
        ("GRU", {"activations": ["Softsign", "Elu"], "activation_alpha": [0.5]}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "LeakyRelu", "ScaledTanh"],
                "activation_alpha": [0.3, 0.1, 0.9],
                "activation_beta": [0.4, 1.1],
            },
        ),
    ],
)
def test_attributes(cell, attributes):
    assert_as_onnxruntime(cell, operands(cell, 6, 3), **attributes)


@pytest.mark.parametrize("cell", GATES)
def test_batch_first_in_float64_is_the_same_transposed(cell):
    inputs = operands(cell, 6, 4, "bidirectional")
    wide = [each if index == 4 else each.astype(np.float64) for index, each in enumerate(inputs)]
    wide = [each.swapaxes(0, 1) if i in (0, 5, 6) else each for i, each in enumerate(wide)]

    y, *states = run(cell, wide, direction="bidirectional", layout=1)

    results = [y.transpose(1, 2, 0, 3), *(state.swapaxes(0, 1) for state in states)]
    for got, want in zip(results, run(cell, inputs, direction="bidirectional"), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


def test_no_steps_leave_the_state_as_it_was():
    inputs = operands("LSTM", 0, 2)
    inputs[4] = None
    y, h, c = run("LSTM", inputs)
    assert y.shape == (0, 1, 2, 19)
    np.testing.assert_array_equal([h, c], inputs[5:7])


@pytest.mark.parametrize(
    ("index", "given", "message"),
    [
        (1, sample((1, 76, 8)), r"W has the shape \[1, 76, 8\] where \[1, 76, 7\]"),
        (4, np.int32([4, 1]), "sequence_lens holds 4, but X has 3 steps"),
        (6, sample((1, 3, 19)), "initial_c has the shape"),
    ],
)
@pytest.mark.parametrize("constant", [(), (1, 2)], ids=["fed", "packed"])
def test_operands_that_do_not_fit_are_refused(index, given, message, constant):
    inputs = operands("LSTM", 3, 2)
    inputs[index] = given
    with pytest.raises(InvalidArgument, match=message):
        run("LSTM", inputs, constant=constant)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_bound_states_are_updated_in_place(dtype):
    w, r, x = (sample(shape, dtype) for shape in [(2, 12, 4), (2, 12, 3), (2, 2, 4)])
    feed = {"x": x, "h": sample((2, 2, 3), dtype, 1), "c": sample((2, 2, 3), dtype, 2)}
    inputs, outputs = ["x", "w", "r", "", "lengths", "h", "c"], ["y", "new_h", "new_c"]
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    proto = model(
        [node("LSTM", inputs, outputs, hidden_size=3, direction="bidirectional")],
        [tensor(name, None, element_type) for name in feed],
        [tensor(name, None, element_type) for name in outputs],
        w=w,
        r=r,
        lengths=np.int32([2, 0]),
    )
    session = cpu_session(proto)
    binding, _ = bind_in_place(session, feed, {"new_h": "h", "new_c": "c"})
    for _ in range(2):
        expected = session.run(None, feed)
        with assert_no_copies():
            session.run_with_iobinding(binding)
        np.testing.assert_array_equal([feed["h"], feed["c"]], expected[1:])
