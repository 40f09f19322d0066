"""Runs a model on the provider, and checks its results and its use of inputs and weights."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortcore._api.session.inference_session import InferenceSession
from ortcore._discovery.validation import tolerance_fault
from ortcore._planning.float16_range import fits_float16
from ortcore.errors import DeviceLost, OrtError
from ortcore.testing._compare import Tolerance, difference, is_float, precision, typical
from ortcore.testing._float16 import forgive_overflow, forgive_underflow
from ortcore.testing._harness import Harness
from ortcore.testing._outcomes import LIKELY_CAUSE, Failure, Unclaimed, failure_context
from ortcore_providers import Array, ElementType, Tensor

_EXACT = Tolerance(0, 0)
_REUSED = (
    "a later run changed a result that the caller still held, so the program reuses its output. "
    "Take each output from RunContext.output, at every run. The list of outputs now"
)
_STALE = (
    "state kept from an earlier run, such as an operand or a plan whose key leaves something out, "
    "since a new session gets this run right"
)


@dataclass(frozen=True, slots=True)
class Run:
    """The inputs of one run, the expected outputs, and the tolerance."""

    feed: Mapping[str, Any]
    expected: Sequence[Any] | None
    """None for a run that only leaves state behind, and whose results and errors do not count."""
    scale: float | None = None
    """The magnitude of the terms that make up an element, which sets the absolute tolerance. By
    default, the median magnitude of the expected elements."""
    slack: float = 1.0
    """Multiplies the element type's tolerance, for a result of many operators."""
    stated: Tolerance = _EXACT
    """The tolerance that the source of the expected values states. The larger one applies."""
    excuse: Callable[[int, Array], Any] | None = None
    """Given an output's position and value, marks the elements that may differ from `expected`."""
    note: str = ""
    """What is particular to its inputs, such as "with NaN in a"."""
    narrowed: Callable[[], Sequence[Array]] | None = None
    """The outputs for operands rounded to float16, which a device of that range may give."""
    suspect: str = ""
    """The likely cause of a failure, if it is not the model's."""


@dataclass(frozen=True, slots=True)
class ModelVariant:
    """One form of the model of a case, with the runs to check it on."""

    form: str
    """What is particular to it, such as "with symbolic shapes"."""
    model: Any
    runs: Callable[[], Iterable[Run]]
    """Called only if the provider takes the model."""
    optimize: bool = True
    alone: bool = True
    suspect: str = ""
    """The likely cause of a failure."""
    quick: bool = False
    """Check only the results, and not that inputs on the device and weights stay as they were."""


def verify_variants(harness: Harness, variants: Iterable[ModelVariant]) -> None:
    """Run the variants that the provider claims, or raise `Unclaimed` if it claims none."""
    reasons, ran = [], False
    for variant in variants:
        try:
            with failure_context(variant.form):
                _verify_variant(harness, variant)
            ran = True
        except Unclaimed as refusal:
            reasons.append(str(refusal))
        if faults := harness.take_faults():
            raise Failure(f"{variant.form}: {' '.join(faults)}")
    if not ran:
        raise Unclaimed(reasons[0] if reasons else "there is no model to run")


@contextlib.contextmanager
def suspecting(cause: str) -> Iterator[None]:
    """Add the likely cause to a failure inside the block, unless it already names one."""
    try:
        yield
    except Failure as failure:
        if not cause or LIKELY_CAUSE in str(failure):
            raise
        raise Failure(f"{failure}{LIKELY_CAUSE}{cause}.") from None


def load(harness: Harness, variant: ModelVariant) -> InferenceSession:
    """Load a variant, or raise `Unclaimed` if the provider gets no node of it."""
    session = harness.session(variant.model, alone=variant.alone, optimize=variant.optimize)
    if any(step.partition.nodes for step in harness.steps(session)):
        return session
    with session:
        reasons = session._ortcore.executor.compiled.reasons.values()
        first = next((reason for each in reasons for reason in each.values()), None)
    raise Unclaimed(first or "the core leaves no node of it to a provider")


def _verify_variant(harness: Harness, variant: ModelVariant) -> None:
    started: list[Run] = []

    def recorded() -> Iterator[Run]:
        for run in variant.runs():
            started[:] = [*started[-1:], run]
            yield run

    with suspecting(variant.suspect), load(harness, variant) as session:
        try:
            verify_runs(harness, session, recorded(), variant.quick)
        except Failure:
            stale = len(started) > 1 and _passes_alone(harness, variant, started[-1])
            with suspecting(_STALE if stale else started[-1].suspect if started else ""):
                raise
        nodes = [node for step in harness.steps(session) for node in step.partition.walk()]
        parts = session._ortcore.executor.compiled.functions
        harness.ran.update(node.operator for node in nodes if node not in parts)


def _passes_alone(harness: Harness, variant: ModelVariant, run: Run) -> bool:
    with contextlib.suppress(Failure, OrtError), load(harness, variant) as session:
        verify_runs(harness, session, [run])
        return True
    return False


def verify_runs(
    harness: Harness, session: InferenceSession, runs: Iterable[Run], quick: bool = False
) -> None:
    """Feed from device memory and from arrays, and check that old results stay."""
    weights = None if quick else _Weights(harness, session)
    held: list[tuple[list[Any], list[Any]]] = []
    before = ""
    for index, run in enumerate(runs):
        if harness.device.float16_range and not fits_float16(list(run.feed.values())):
            continue
        shapes = describe_feed(run.feed)
        if run.expected is None:
            _run_unchecked(session, run)
            before = shapes
            continue
        again = "the same shapes" if before == shapes else f"other shapes ({before})"
        where = f"on {shapes}", run.note, f"after a run on {again}" if index else ""
        with failure_context(", ".join(filter(None, where))):
            if weights is not None and (not held or index == 2):
                results = _run_placed(harness, session, run)
            else:
                results = _run_on_arrays(session, run)
            if weights is not None:
                weights.check()
            verify_outputs(harness, session, results, run)
        before = shapes
        if quick:
            continue
        for old, snapshot in held:
            if problem := difference(old, snapshot, _EXACT):
                raise Failure(f"{_REUSED} {problem}.")
        held = [*held[-1:], (results, copy.deepcopy(results))]


def verify_held_on_device(
    harness: Harness, session: InferenceSession, first: Run, second: Run
) -> None:
    """Keep one run's results in device memory, as an `IOBinding` may, while another runs."""
    wanted = [harness.state.default] * len(session.get_outputs())
    feeds = [{k: harness.place(v) for k, v in run.feed.items()} for run in (first, second)]
    held = harness.run_placed(session, feeds[0], wanted)
    before = [harness.read(tensor) for tensor in held]
    harness.run_placed(session, feeds[1], wanted)
    if problem := difference([harness.read(tensor) for tensor in held], before, _EXACT):
        raise Failure(f"{_REUSED} {problem}.")


def verify_outputs(
    harness: Harness, session: InferenceSession, results: Sequence[Any], run: Run
) -> None:
    """Raise unless `results` are what the run expects."""
    if fault := tolerance_fault(harness.backend(session)):
        raise Failure(f"{fault}.")
    if run.expected is None:
        return
    given = [data.dtype for data in run.feed.values() if isinstance(data, np.ndarray)]
    if is_narrow := harness.device.float16_range:
        given.append(np.dtype(np.float16))
    outputs = zip(session.get_outputs(), results, run.expected, strict=True)
    for index, (output, got, want) in enumerate(outputs):
        arrays = [a for a in (want if isinstance(want, list) else [want]) if a is not None]
        relative = max(run.slack, is_narrow) * precision(
            [*given, *(array.dtype for array in arrays)]
        )
        relative += harness.backend(session).tolerance
        scale = _typical(arrays) if run.scale is None else run.scale
        tolerance = Tolerance(
            max(relative, run.stated.relative), max(relative * scale, run.stated.absolute)
        )
        excuse = functools.partial(run.excuse, index) if run.excuse else None
        if is_narrow:
            want = want if run.narrowed is None else _nearer(got, want, run.narrowed()[index])
            want, tolerance = forgive_overflow(got, want), forgive_underflow(tolerance)
        if problem := difference(got, want, tolerance, excuse):
            raise Failure(f"output {output.name!r} {problem}.{_lowerings_that_ran(session)}")


def _nearer(got: Array, first: Array, second: Array) -> Array:
    if got.shape != first.shape or got.shape != second.shape:
        return second if got.shape == second.shape else first
    a, b, c = (each.astype(float) for each in (got, first, second))
    return np.where((a == c) | (np.abs(a - c) < np.abs(a - b)), second, first)


def describe_feed(feed: Mapping[str, Any]) -> str:
    arrays = {name: data for name, data in feed.items() if isinstance(data, np.ndarray)}
    parts = [f"{name} {_name(data.dtype)}{list(data.shape)}" for name, data in arrays.items()]
    return ", ".join(parts + [name for name in feed if name not in arrays]) or "no inputs"


_name = functools.cache(str)


def _typical(arrays: Sequence[Array]) -> float:
    return max((typical(array) for array in arrays if is_float(array.dtype)), default=0.0)


def _run_unchecked(session: InferenceSession, run: Run) -> None:
    try:
        session.run(None, run.feed)
    except DeviceLost:
        raise
    except OrtError:
        pass


def _run_on_arrays(session: InferenceSession, run: Run) -> list[Any]:
    feed = copy.deepcopy(dict(run.feed))
    results = session.run(None, feed)
    for name, data in feed.items():
        _require_unchanged(name, data, run.feed[name])
    return results


def _run_placed(harness: Harness, session: InferenceSession, run: Run) -> list[Any]:
    def place(data: Any) -> Any:
        if isinstance(data, list):
            return [place(item) for item in data]
        return None if data is None else harness.place(data)

    placed = {name: place(data) for name, data in run.feed.items()}
    results = harness.run_placed(session, placed)
    for name, data in placed.items():
        if isinstance(data, Tensor) and data.element_type is not ElementType.STRING:
            _require_unchanged(name, harness.read(data), run.feed[name])
    return results


def _require_unchanged(name: str, now: Any, before: Any) -> None:
    if problem := difference(now, before, _EXACT):
        raise Failure(f"the run wrote to its input {name!r}, which now {problem}.")


class _Weights:
    """The bytes of a session's weights, as they were when it was loaded."""

    def __init__(self, harness: Harness, session: InferenceSession) -> None:
        self._harness = harness
        self._snapshots = [
            (placed, harness.read_bytes(placed.weight.buffer))
            for step in harness.steps(session)
            for placed in step.weights
        ]

    def check(self) -> None:
        for placed, before in self._snapshots:
            changed = np.flatnonzero(self._harness.read_bytes(placed.weight.buffer) != before)
            if changed.size:
                raise Failure(
                    f"the run wrote to the weight {', '.join(map(repr, placed.names))}: "
                    f"{changed.size} of its bytes changed, from offset {changed[0]}."
                )


def _lowerings_that_ran(session: InferenceSession) -> str:
    parts = session._ortcore.executor.compiled.functions
    if not parts:
        return ""
    origins, kernels = (
        ", ".join(sorted({node.operator for node in nodes})) for nodes in (parts.values(), parts)
    )
    return f" {origins} ran as a lowering, so suspect the kernels for {kernels}, or the lowering."
