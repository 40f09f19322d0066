"""Each common pattern, and its near misses. What the provider declines runs on the CPU."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ortcore.testing._cases import Batch, Case
from ortcore.testing._checks.model_builder import ModelBuilder, RandomArrays, Step
from ortcore.testing._checks.near_misses import MUTATIONS, Graph, Mutator
from ortcore.testing._checks.patterns import PATTERNS
from ortcore.testing._compare import is_float, typical
from ortcore.testing._harness import Harness
from ortcore.testing._outcomes import Skipped, Unclaimed
from ortcore.testing._verification import ModelVariant, Run, load, verify_variants
from ortcore_providers import Array

_SLACK = 10
_NOISE = 1e-4
_TRIALS = 8
_FUSION = "a fusion or a simplification that is wrong, if each of its operators passes alone"
_NEAR_MISS = "a fusion or a simplification that takes this graph for the usual pattern"
_OTHER_MODEL = "a fused weight or a compiled program that is kept from the previous model"


def batches() -> Iterator[Batch]:
    for name in PATTERNS:
        yield Batch(f"fusions/{name}", functools.partial(_cases, name))


def _cases(name: str) -> Iterator[Case]:
    graph = _build(name)
    yield Case(f"fusions/{name}/plain", functools.partial(_plain, name))
    for kind, mutation in MUTATIONS.items():
        if next(mutation(Mutator(graph, RandomArrays(name))), None):
            yield Case(f"fusions/{name}/{kind}", functools.partial(_near, name, kind), True)


def _build(name: str, seed: str = "") -> Graph:
    net = ModelBuilder()
    PATTERNS[name](net, RandomArrays(name + seed))
    read = {value for step in net.steps for value in step.inputs}
    return Graph(net, [value for step in net.steps for value in step.outputs if value not in read])


def _plain(name: str, harness: Harness) -> None:
    graph, other = _build(name), _build(name, "other")
    feeds = [graph.net.feed, other.net.feed]
    if is_float((first := graph.net.feed["x0"]).dtype):
        feeds.append(graph.net.feed | {"x0": first * np.float32(30)})
        feeds.append(graph.net.feed | {"x0": np.where(first == first.max(), np.nan, first)})
    symbolic = copy.deepcopy(graph)
    for value, array in graph.net.feed.items():
        symbolic.net.input(value, array.dtype, [f"{value}_rows", *array.shape[1:]])
    variants = [
        _variant(graph, name, _FUSION, *feeds),
        _variant(other, f"{name} with other weights", _OTHER_MODEL),
        _variant(symbolic, f"{name} with symbolic shapes", _FUSION),
    ]
    verify_variants(harness, variants)


def _near(name: str, kind: str, harness: Harness) -> None:
    graph, cache = _build(name), harness.under_test.cache
    if (key := (Graph, name)) not in cache:
        cache[key] = _refusal(harness, graph)
    if cache[key]:
        raise cache[key]
    variants = []
    for near in MUTATIONS[kind](Mutator(graph, RandomArrays(name))):
        with contextlib.suppress(ValueError, IndexError):  # The change made an invalid graph.
            variants.append(_variant(near, f"{name}, where {near.change}", _NEAR_MISS))
    if not variants:
        raise Skipped("no such change leaves a valid graph")
    verify_variants(harness, variants)


def _refusal(harness: Harness, graph: Graph) -> Skipped | None:
    """A provider that takes at most one node of a pattern has nothing to fuse."""
    try:
        with load(harness, _variant(graph, "", "")) as session:
            count = sum(len(step.partition.nodes) for step in harness.steps(session))
            if count == 1 and len(harness.steps(session)) < len(harness.all_steps(session)):
                return Unclaimed("it takes only one node of the pattern")
    except Unclaimed as refusal:
        return Unclaimed(str(refusal))
    return None


def _variant(graph: Graph, form: str, suspect: str, *feeds: Mapping[str, Array]) -> ModelVariant:
    net = graph.net
    values = net.values(net.feed)
    dtypes = [np.float32 if is_float(values[n].dtype) else values[n].dtype for n in graph.outputs]
    nodes = "; ".join(f"{s.outputs[0]} = {s.operator}({', '.join(s.inputs)})" for s in net.steps)

    def runs() -> Iterator[Run]:
        for feed in feeds or [net.feed]:
            expected = net.evaluate(feed)
            scale = max(0.25, *(typical(each) for each in expected if is_float(each.dtype)), 0)
            yield Run(feed, expected, scale, _SLACK, excuse=functools.partial(_excuse, graph, feed))

    model = net.model(graph.outputs, dtypes)
    return ModelVariant(f"{form} [{nodes}]", model, runs, alone=False, suspect=suspect)


def _excuse(graph: Graph, feed: Mapping[str, Array], index: int, got: Array) -> Any:
    """Mark the errors that rounding explains, by disturbing each intermediate result a little.

    A near miss may divide by almost zero, and an integer kernel may round a near tie either way.
    """
    generator, net = np.random.default_rng(0), graph.net

    def disturb(sign: int, step: Step, operands: list[Any]) -> list[Any]:
        for slot, (name, value) in enumerate(zip(step.inputs, operands, strict=True)):
            if name and name not in feed and name not in net.weights and is_float(value.dtype):
                noise = generator.choice([-_NOISE, _NOISE], value.shape)
                operands[slot] = value + noise * (np.abs(value) + typical(value) / 10)
        if step.operator == "QuantizeLinear":
            operands[0] = operands[0] + sign * 0.2 * operands[1].min()
        return operands

    name = graph.outputs[index]
    want = net.values(feed)[name].astype(float)
    trials = [net.values(feed, functools.partial(disturb, (-1) ** i)) for i in range(_TRIALS)]
    leeway = np.max([np.abs(trial[name] - want) for trial in trials], 0)
    if any(np.isnan(array).any() for array in feed.values() if is_float(array.dtype)):
        # A NaN may spread further than it must, but may not be lost.
        return np.isnan(got) | (np.abs(got - want) <= leeway)
    return ~np.isfinite(want + leeway) | (np.abs(got - want) <= leeway * 1.001)
