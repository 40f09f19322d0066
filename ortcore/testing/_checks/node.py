"""ONNX's own node tests. The `onnx` package generates them as each of its modules is imported."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import itertools
import pkgutil
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case import node as package
from onnx.backend.test.case.test_case import TestCase

from ortcore.errors import OrtError
from ortcore.testing._cases import Batch, Case
from ortcore.testing._checks.forms import verify_if_claimed
from ortcore.testing._checks.lockstep import Lockstep
from ortcore.testing._checks.operators import FORMS
from ortcore.testing._compare import Tolerance, is_float
from ortcore.testing._harness import Harness
from ortcore.testing._outcomes import Skipped, Unclaimed, failure_context
from ortcore.testing._verification import ModelVariant, Run, load, verify_variants

_THOROUGH_EVERY = 8
_RANDOM = frozenset(
    {
        "test_bernoulli",
        "test_bernoulli_double",
        "test_bernoulli_seed",
        "test_training_dropout",
        "test_training_dropout_default",
        "test_training_dropout_default_mask",
        "test_training_dropout_mask",
    }
)


def batches() -> Iterator[Batch]:
    """List the modules without importing any."""
    for info in pkgutil.iter_modules(package.__path__):
        if not info.name.startswith("_"):
            yield Batch(f"node/{info.name}", functools.partial(_cases, info.name))


def _cases(module: str) -> Iterator[Case]:
    try:
        tests = _tests(module)
    except ImportError as error:
        yield Case(f"node/{module}", functools.partial(_skip, f"onnx cannot make these: {error}"))
        return
    for index, test in enumerate(tests):
        assert test.model is not None
        node = test.model.graph.node[0]
        operator = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        name = f"node/{module}/{test.name.removeprefix('test_')}"
        yield Case(name, functools.partial(_run, test, operator, index), operator=operator)


@functools.cache
def _tests(module: str) -> list[TestCase]:
    start = len(_generated())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loaded = importlib.import_module(f"{package.__name__}.{module}")
        for info in pkgutil.iter_modules(getattr(loaded, "__path__", ())):
            importlib.import_module(f"{loaded.__name__}.{info.name}")
    # The core expands functions itself, for a provider that declines them.
    return [test for test in _generated()[start:] if "_expanded" not in test.name]


def _generated() -> list[TestCase]:
    """Return the tests of the modules that have been imported so far.

    `collect_testcases` first imports all that is on the package's path, which takes many seconds.
    """
    path, package.__path__ = package.__path__, []
    try:
        return package.collect_testcases()
    finally:
        package.__path__ = path


def _skip(reason: str, harness: Harness) -> None:
    raise Skipped(reason)


def _run(test: TestCase, operator: str, index: int, harness: Harness) -> None:
    if test.name in _RANDOM:
        raise Skipped("its stored result depends on NumPy's random numbers")
    if test.name == "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True":
        raise Skipped("it counts ceil_mode's overhang as padding, unlike onnxruntime and PyTorch")
    first = next(variants := _variants(test))
    # A lowering's parts have cases of their own, so most of its tests get one plain run.
    cache, is_lowered = harness.under_test.cache, (TestCase, operator)
    if cache.get(is_lowered) and index % _THOROUGH_EVERY:
        once = dataclasses.replace(first, runs=lambda: list(first.runs())[-1:], quick=True)
        if verify_if_claimed(harness, [once]) and operator not in harness.ran:
            return
    verify_variants(harness, itertools.chain([first], variants))
    cache[is_lowered] = cache.get(is_lowered, True) and operator not in harness.ran
    if not index and operator in harness.ran and operator not in FORMS:
        _race(harness, first)


def _race(harness: Harness, variant: ModelVariant) -> None:
    """Do for an operator that the oracle lacks what the `races` group does for the others."""
    lockstep, (decoy, run) = Lockstep(harness), variant.runs()
    with contextlib.suppress(Unclaimed), failure_context("With two threads"):
        one, two = load(harness, variant), load(harness, variant)
        try:
            two.run(None, decoy.feed)
        except OrtError:
            return
        for sessions in [(one, two), (one, one)][: 1 + harness.backend(one).concurrent]:
            lockstep.race(sessions, [run, decoy])
            lockstep.race(sessions, [decoy, run])


def _decoy(feed: dict[str, Any]) -> dict[str, Any]:
    """Return the same shapes with the floats in reverse order, but for lists of parameters."""
    return {
        name: np.flip(data).copy()
        if isinstance(data, np.ndarray) and data.ndim > bool(index) and is_float(data.dtype)
        else data
        for index, (name, data) in enumerate(feed.items())
    }


def _variants(test: TestCase) -> Iterator[ModelVariant]:
    model = test.model
    assert model is not None
    assert test.data_sets is not None
    inputs, outputs = ([_array(data) for data in side] for side in test.data_sets[0])
    feed = {info.name: data for info, data in zip(model.graph.input, inputs, strict=True)}
    stated = Tolerance(test.rtol, test.atol)
    run = Run(feed, outputs, stated=stated)
    # Other values come first. Their results are unknown, but whatever they leave behind shows.
    runs = [Run(_decoy(feed), None), run]
    yield ModelVariant("As ONNX gives it", model, lambda: runs, optimize=False)

    # Real models have constant operands, and many providers take or pack only those.
    constants = [name for name in list(feed)[1:] if isinstance(feed[name], np.ndarray)]
    if constants:
        weighted = onnx.ModelProto()
        weighted.CopyFrom(model)
        graph = weighted.graph
        graph.initializer.extend(numpy_helper.from_array(feed[name], name) for name in constants)
        for info in [info for info in graph.input if info.name in constants]:
            graph.input.remove(info)
        rest = Run({k: v for k, v in feed.items() if k not in constants}, outputs, stated=stated)
        yield ModelVariant(f"With {', '.join(constants)} constant", weighted, lambda: [rest])


def _array(data: Any) -> Any:
    if isinstance(data, onnx.TensorProto):
        return numpy_helper.to_array(data)
    if isinstance(data, list):
        return [_array(item) for item in data]
    if data is None:
        return None
    array = np.asarray(data)
    return array.astype(str).astype(object) if array.dtype.kind in "SU" else array
