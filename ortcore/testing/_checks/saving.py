"""Checks saved programs: each computes what it did when compiled, and serves only its own model."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from ortcore._api.session.building import NO_CPU
from ortcore._api.session.inference_session import InferenceSession
from ortcore._api.session.model_compiler import ModelCompiler
from ortcore._api.session.options import SessionOptions
from ortcore._planning.compiling import NO_COMPILING
from ortcore._planning.saved_programs import TRUST
from ortcore.errors import Fail
from ortcore.testing._cases import Batch, Case, single
from ortcore.testing._checks import sample_model
from ortcore.testing._checks.forms import Form, kernel_support
from ortcore.testing._checks.fusions import plain_variant
from ortcore.testing._checks.model_builder import RandomArrays
from ortcore.testing._checks.operators import form_batches
from ortcore.testing._checks.patterns import PATTERNS
from ortcore.testing._checks.sample_model import ROWS, SampleModel
from ortcore.testing._checks.samples import WEIGHTS, Sample
from ortcore.testing._harness import Harness
from ortcore.testing._outcomes import Failure, Skipped, Unclaimed, failure_context, require
from ortcore.testing._verification import ModelVariant, Run, load, suspecting, verify_runs
from ortcore_providers._for_core import CACHE_DIR

_MIXED_UP = (
    "If only this case fails, save_program or load_program depends on state that is kept between "
    "models. The bytes must hold the whole of one program"
)
_LOST = "an attribute or a weight that save_program leaves out or rounds, or load_program misreads"
_TINY = 2.0**-20


def batches() -> Iterator[Batch]:
    for check in (cached, compiled_model, other_weights, other_shapes):
        yield single(f"saving/{check.__name__}", check)
    yield from form_batches("saving", _each_option, pooled=True)
    yield Batch("saving/patterns", _pattern_cases)


def _pattern_cases() -> Iterator[Case]:
    for name in PATTERNS:
        yield Case(f"saving/patterns/{name}", functools.partial(_pattern, name), True)


def cached(harness: Harness) -> None:
    saving = _Saving(harness)
    runs = [saving.sample.run(1), saving.sample.run(2, ROWS + 2)]
    with saving.session(saving.sample.model) as session:
        verify_runs(harness, session, runs)
    try:
        with (
            failure_context("loaded from the cache"),
            saving.session(saving.sample.model, may_compile=False) as session,
        ):
            verify_runs(harness, session, runs)
    except Fail as error:
        if NO_COMPILING not in str(error):
            raise
        raise Failure(
            "A second session compiled its program again. Either save_program or load_program "
            "refused it, or compiler_version or architecture changes from one session to the next."
        ) from None


def compiled_model(harness: Harness) -> None:
    saving = _Saving(harness)
    content = saving.compile(saving.sample.model)
    with saving.session(content) as first, saving.session(content) as second:
        verify_runs(harness, first, [saving.sample.run(1)])
        require(
            len(harness.steps(first)) == len(harness.steps(second)) > 0,
            "The compiled model has no program of the provider's.",
        )
        first.close()
        with failure_context("after another session of the same compiled model had closed"):
            verify_runs(harness, second, [saving.sample.run(2), saving.sample.run(3)])


def other_weights(harness: Harness) -> None:
    """Two models that differ only in their weights are both saved before either is loaded."""
    saving = _Saving(harness, weighted=True)
    twin = onnx.ModelProto.FromString(saving.sample.model.SerializeToString())
    numbers = RandomArrays("other weights", saving.sample.dtype)
    for tensor in twin.graph.initializer:
        array = numbers(*tensor.dims, scale=sample_model.WIDTH**-0.5)
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    run = saving.sample.run(1)
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in twin.graph.initializer}
    expected = saving.sample.net.evaluate({**weights, **run.feed})
    twin_run = Run(run.feed, expected, run.scale, run.slack)
    saving.verify_each(
        [(saving.compile(saving.sample.model), run), (saving.compile(twin), twin_run)]
    )


def other_shapes(harness: Harness) -> None:
    saving = _Saving(harness)
    if not (sample := saving.sample).dynamic:
        raise Skipped("the provider declines symbolic shapes")
    sizes = (ROWS, 1, 3 * ROWS)
    saving.verify_each([(saving.compile(sample.model, n), sample.run(n, n)) for n in sizes])


def _each_option(form: Form, harness: Harness) -> None:
    """Each attribute and weight of an operator survives in the saved bytes."""
    saving, found = _Saving(harness), kernel_support(harness, form)
    samples = list(form.samples(found.dtype, [{}, *form.first_choices()]))
    if found.dtype == "float32" and not harness.device.float16_range:
        samples += _with_tiny_attributes(samples[1:])
    saving.verify_saved([WEIGHTS.variant([sample]) for sample in samples])
    harness.ran.add(form.operator)


def _pattern(name: str, harness: Harness) -> None:
    """What several nodes share, or are fused into, survives too."""
    _Saving(harness).verify_saved([replace(plain_variant(harness, name), alone=True)])


def _with_tiny_attributes(samples: Sequence[Sample]) -> Iterator[Sample]:
    """Shrink float attributes, as to BERT's epsilon, and the data, so that they still matter."""
    for sample in samples:
        tiny = {k: v * _TINY**2 for k, v in sample.attributes.items() if isinstance(v, float)}
        if tiny:
            small = {0: sample.operands[0] * np.float32(_TINY)}
            yield sample.changed(
                small, "with small values", attributes={**sample.attributes, **tiny}
            )


class _Saving:
    """Sessions on the provider alone, with a cache of their own."""

    def __init__(self, harness: Harness, weighted: bool = False) -> None:
        self._harness = harness
        self.sample: SampleModel = sample_model.find(harness, weighted=weighted)
        if _Saving not in (cache := harness.under_test.cache):
            with harness.session(self.sample.model) as session:
                cache[_Saving] = harness.backend(session).compiler_version
        if not cache[_Saving]:
            raise Skipped("the backend has no compiler_version, so its programs are not saved")
        self._folder = harness.cleanup.enter_context(tempfile.TemporaryDirectory())

    def session(self, model: Any, may_compile: bool = True) -> InferenceSession:
        options = self._options()
        options.add_session_config_entry(NO_COMPILING, str(int(not may_compile)))
        return InferenceSession(model, options, manager=self._harness.manager)

    def compile(self, model: onnx.ModelProto, rows: int = ROWS) -> bytes:
        options = self._options()
        options.add_free_dimension_override_by_name("rows", rows)
        return ModelCompiler(options, model, manager=self._harness.manager).compile_to_bytes()

    def verify_each(self, compiled: list[tuple[bytes, Run]]) -> None:
        for content, run in compiled:
            with failure_context(_MIXED_UP), self.session(content) as session:
                verify_runs(self._harness, session, [run])

    def verify_saved(self, variants: Iterable[ModelVariant]) -> None:
        harness, is_tried = self._harness, False
        for variant in variants:
            try:
                with load(harness, variant) as session:
                    verify_runs(harness, session, variant.runs(), quick=True)
            except (Unclaimed, Failure):
                continue  # The other groups report what is wrong even before it is saved.
            with (
                failure_context(f"{variant.form}, from a compiled model"),
                suspecting(_LOST),
                self.session(self.compile(variant.model)) as session,
            ):
                verify_runs(harness, session, variant.runs(), quick=True)
            is_tried = True
        if not is_tried:
            raise Skipped(
                "it is declined as a whole or with weights, or wrong even before it is saved"
            )

    def _options(self) -> SessionOptions:
        harness, options = self._harness, SessionOptions()
        device = {"device_id": harness.state.identity.device_id}
        options.add_provider(harness.name, {**harness.under_test.settings, **device})
        options.add_session_config_entry(NO_CPU, "1")
        options.add_session_config_entry(CACHE_DIR, self._folder)
        options.add_session_config_entry(TRUST, "1")
        return options
