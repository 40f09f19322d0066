"""Checks `Program.aliases`: a state is updated in place only if it is bound that way."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from ortcore._api.session.inference_session import InferenceSession
from ortcore._memory.counting import count_transfers
from ortcore.testing._cases import Batch, single
from ortcore.testing._checks.model_builder import ModelBuilder, RandomArrays
from ortcore.testing._harness import Harness
from ortcore.testing._outcomes import Skipped, require
from ortcore_providers import Array

_SHAPE = (2, 5, 3)
_OPSET = 24  # The first that has TensorScatter.


def batches() -> Iterator[Batch]:
    for operator in ("TensorScatter", "Add"):
        for check in (in_place, bound_apart, old_value_read, one_tensor_twice):
            yield single(f"aliases/{operator}/{check.__name__}", functools.partial(check, operator))


def in_place(operator: str, harness: Harness) -> None:
    session, x = _load(harness, operator), _integers()
    expected = next(x)
    state = harness.place(expected)
    copies = 0
    for _ in range(3):
        update = _fitted(operator, next(x))
        feed = {"state": state, "update": harness.place(update)}
        with count_transfers() as count:
            harness.run_placed(session, feed, [state])
        copies += count.copies
        expected = _updated(operator, expected, update)
        _require_equal(harness.read(state), expected, "A state that is bound as input and output")
    if not any(step.program.aliases for step in harness.steps(session)):
        raise Skipped("the program declares no aliases, so the core copies the result back")
    require(
        not copies,
        f"The program declares an alias, but three runs in place made {copies} copies. Write the "
        "output into the tensor that RunContext.output returns.",
    )


def bound_apart(operator: str, harness: Harness) -> None:
    session, x = _load(harness, operator), _integers()
    old, update = next(x), _fitted(operator, next(x))
    expected = _updated(operator, old, update)
    feed = {"state": harness.place(old), "update": harness.place(update)}
    _require_equal(harness.run_placed(session, feed)[0], expected, "An output that is not bound")
    _require_equal(harness.read(feed["state"]), old, "The input of a run with no bound output")
    target = harness.place(next(x))
    harness.run_placed(session, feed, [target])
    _require_equal(harness.read(target), expected, "An output that is bound to its own memory")
    _require_equal(harness.read(feed["state"]), old, "The input of a run that wrote elsewhere")


def old_value_read(operator: str, harness: Harness) -> None:
    session, x = _load(harness, operator, reads_old=True), _integers()
    old, update = next(x), _fitted(operator, next(x))
    expected = _updated(operator, old, update)
    state, total = harness.place(old), harness.place(next(x))
    harness.run_placed(session, {"state": state, "update": harness.place(update)}, [state, total])
    _require_equal(harness.read(state), expected, "A state whose old value is read later")
    _require_equal(harness.read(total), expected + old, "The sum of a state's new and old values")


def one_tensor_twice(operator: str, harness: Harness) -> None:
    session, old = _load(harness, operator, whole=True), next(_integers())
    state = harness.place(old)
    harness.run_placed(session, {"state": state, "update": state}, [state])
    expected = _updated(operator, old, old)
    _require_equal(harness.read(state), expected, "A state that is bound as its own update")


def _load(
    harness: Harness, operator: str, reads_old: bool = False, whole: bool = False
) -> InferenceSession:
    net = ModelBuilder()
    shape = _SHAPE if whole else _fitted(operator, np.empty(_SHAPE)).shape
    state, update = net.input("state", np.float32, _SHAPE), net.input("update", np.float32, shape)
    if operator == "Add":
        new = net(operator, state, update)
    else:
        new = net(operator, state, update, np.array([1, 4]), mode="circular")
    model = net.model([new, net("Add", new, state)] if reads_old else [new], np.float32)
    model.opset_import[0].version = _OPSET
    return harness.session(model)


def _integers() -> Iterator[Array]:
    """Yield small whole numbers, whose sums are exact at any precision."""
    x = RandomArrays("aliases", np.int8)
    while True:
        yield x(*_SHAPE).astype(np.float32)


def _fitted(operator: str, update: Array) -> Array:
    return update if operator == "Add" else update[:, :2].copy()


def _updated(operator: str, state: Array, update: Array) -> Array:
    if operator == "Add":
        return np.asarray(state + update)
    result = state.copy()
    for item, start in enumerate((1, 4)):
        result[item, (start + np.arange(update.shape[1])) % _SHAPE[1]] = update[item]
    return result


def _require_equal(got: Array, expected: Array, subject: str) -> None:
    require(
        np.array_equal(got, expected),
        f"{subject} holds {got.ravel().tolist()}, where {expected.ravel().tolist()} is expected.",
    )
