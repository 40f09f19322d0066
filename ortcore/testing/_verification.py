"""Runs a model on the provider, and checks its results and its use of inputs and weights."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortcore._api.session.inference_session import InferenceSession
from ortcore._discovery.validation import tolerance_fault
from ortcore._planning.float16_range import fits_float16
from ortcore.testing._compare import Tolerance, difference, is_float, precision
from ortcore.testing._float16 import forgive_overflow, forgive_underflow
from ortcore.testing._harness import Harness
from ortcore.testing._outcomes import Failure, Unclaimed, failure_context
from ortcore_providers import Array, ElementType, Tensor

_EXACT = Tolerance(0, 0)


@dataclass(frozen=True, slots=True)
class Run:
    """The inputs of one run, the expected outputs, and the tolerance."""

    feed: Mapping[str, Any]
    expected: Sequence[Any]
    scale: float | None = None
    """The magnitude of the terms that make up an element, which sets the absolute tolerance. By
    default, the median magnitude of the expected elements."""
    slack: float = 1.0
    """Multiplies the element type's tolerance, for a result of many operators."""
    stated: Tolerance = _EXACT
    """The tolerance that the source of the expected values states. The larger one applies."""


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
        raise Unclaimed(reasons[0])


def _verify_variant(harness: Harness, variant: ModelVariant) -> None:
    with harness.session(variant.model, alone=variant.alone, optimize=variant.optimize) as session:
        nodes = [node for step in harness.steps(session) for node in step.partition.walk()]
        if not nodes:
            reasons = session._ortcore.executor.compiled.reasons.values()
            first = next((reason for each in reasons for reason in each.values()), None)
            raise Unclaimed(first or "the core leaves no node of it to a provider")
        verify_runs(harness, session, variant.runs())
        parts = session._ortcore.executor.compiled.functions
        harness.ran.update(node.operator for node in nodes if node not in parts)


def verify_runs(harness: Harness, session: InferenceSession, runs: Iterable[Run]) -> None:
    """Feed from device memory and from arrays alternately, and check that old results stay."""
    weights = _Weights(harness, session)
    held: list[tuple[list[Any], list[Any]]] = []
    before = ""
    for index, run in enumerate(runs):
        if harness.device.float16_range and not fits_float16(list(run.feed.values())):
            continue
        shapes = describe_feed(run.feed)
        again = "the same shapes" if before == shapes else f"other shapes ({before})"
        with failure_context(f"on {shapes}{f', after a run on {again}' if index else ''}"):
            results = (
                _run_on_arrays(session, run) if index % 2 else _run_placed(harness, session, run)
            )
            weights.check()
            verify_outputs(harness, session, results, run)
        for old, snapshot in held:
            if problem := difference(old, snapshot, _EXACT):
                raise Failure(
                    "a later run changed a result that the caller still held, so an output shares "
                    f"memory that the program reuses. The list of outputs now {problem}."
                )
        held = [*held[-1:], (results, copy.deepcopy(results))]
        before = shapes


def verify_outputs(
    harness: Harness, session: InferenceSession, results: Sequence[Any], run: Run
) -> None:
    """Raise unless `results` are what the run expects."""
    if fault := tolerance_fault(harness.backend(session)):
        raise Failure(f"{fault}.")
    given = [data.dtype for data in run.feed.values() if isinstance(data, np.ndarray)]
    if is_narrow := harness.device.float16_range:
        given.append(np.dtype(np.float16))
    for output, got, want in zip(session.get_outputs(), results, run.expected, strict=True):
        arrays = [a for a in (want if isinstance(want, list) else [want]) if a is not None]
        relative = run.slack * precision([*given, *(array.dtype for array in arrays)])
        relative += harness.backend(session).tolerance
        scale = _typical(arrays) if run.scale is None else run.scale
        tolerance = Tolerance(
            max(relative, run.stated.relative), max(relative * scale, run.stated.absolute)
        )
        if is_narrow:
            want, tolerance = forgive_overflow(got, want), forgive_underflow(tolerance)
        if problem := difference(got, want, tolerance):
            raise Failure(f"output {output.name!r} {problem}.{_lowerings_that_ran(session)}")


def describe_feed(feed: Mapping[str, Any]) -> str:
    arrays = {name: data for name, data in feed.items() if isinstance(data, np.ndarray)}
    parts = [f"{name} {data.dtype}{list(data.shape)}" for name, data in arrays.items()]
    return ", ".join(parts + [name for name in feed if name not in arrays]) or "no inputs"


def _typical(arrays: Sequence[Array]) -> float:
    floats = [array for array in arrays if is_float(array.dtype) and array.size]
    if not floats:
        return 0.0
    with np.errstate(all="ignore"):
        sizes = np.concatenate([np.abs(array.astype(np.complex128)).ravel() for array in floats])
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.median(sizes)) if sizes.size else 0.0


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
