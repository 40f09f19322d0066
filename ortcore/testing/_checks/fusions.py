"""Each common pattern, and its near misses. What the provider declines runs on the CPU."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ortcore.testing._cases import Batch, Case
from ortcore.testing._checks.lockstep import Lockstep
from ortcore.testing._checks.model_builder import ModelBuilder, RandomArrays, Step
from ortcore.testing._checks.near_misses import MUTATIONS, Graph, Mutator
from ortcore.testing._checks.patterns import PATTERNS
from ortcore.testing._compare import TOLERANCES, is_float, typical
from ortcore.testing._harness import Harness
from ortcore.testing._outcomes import Skipped, Unclaimed, failure_context
from ortcore.testing._verification import ModelVariant, Run, load, verify_variants
from ortcore_providers import Array, Backend, KernelBackend

_SLACK = 10
_NOISE = 1e-4
_TRIALS = 8
_MANY_ROWS = 67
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
    if is_float((x := graph.net.feed["x0"]).dtype):
        feeds.append(graph.net.feed | {"x0": x * np.float32(30)})
    if is_float(x.dtype) and name != "casts":  # No integer stands for NaN.
        feeds.append(graph.net.feed | {"x0": np.where(x == x.max(), np.nan, x)})
    symbolic = copy.deepcopy(graph)
    for value, array in graph.net.feed.items():
        symbolic.net.input(value, array.dtype, [f"{value}_rows", *array.shape[1:]])
    noise = _noise(harness, name)
    variants = [
        _variant(graph, noise, name, _FUSION, *feeds),
        _variant(other, noise, f"{name} with other weights", _OTHER_MODEL),
        _variant(symbolic, noise, f"{name} with symbolic shapes", _FUSION, *_resized(graph)),
    ]
    verify_variants(harness, variants)
    lockstep, (first, second, *_) = Lockstep(harness), variants[0].runs()
    one, two = load(harness, variants[0]), load(harness, variants[0])
    with failure_context(f"{variants[0].form}, with two threads"):
        for sessions in [(one, two), (one, one)][: 1 + harness.backend(one).concurrent]:
            lockstep.race(sessions, [first, second])


def plain_variant(harness: Harness, name: str) -> ModelVariant:
    """Return a pattern as it is written, or raise `Unclaimed`."""
    return _variant(_build(name), _noise(harness, name), name, _FUSION)


def _resized(graph: Graph) -> Iterator[Mapping[str, Array]]:
    """Yield the graph's feed, and then one with more rows, if the graph allows that."""
    yield graph.net.feed
    x = RandomArrays("rows")
    feed = {k: v.take(x.indices(len(v), _MANY_ROWS), 0) for k, v in graph.net.feed.items()}
    try:
        graph.net.values(feed)
    except ValueError:
        return
    yield feed


def _near(name: str, kind: str, harness: Harness) -> None:
    graph, noise, variants = _build(name), _noise(harness, name), []
    # Even without fusions, a kernel may overwrite a result that has another reader.
    if kind != "readers" and not harness.under_test.cache[_may_fuse]:
        raise Skipped("the backend runs a kernel for each node, and has no rewrites")
    for near in MUTATIONS[kind](Mutator(graph, RandomArrays(name))):
        with contextlib.suppress(ValueError, IndexError):  # The change made an invalid graph.
            variants.append(_variant(near, noise, f"{name}, where {near.change}", _NEAR_MISS))
    if not variants:
        raise Skipped("no such change leaves a valid graph")
    verify_variants(harness, variants)


def _noise(harness: Harness, name: str) -> float:
    """Return how far the provider may round an intermediate result, or raise `Unclaimed`."""
    cache, key = harness.under_test.cache, (Graph, name)
    if key not in cache:
        try:
            with load(harness, _variant(_build(name), 0, "", "")) as session:
                cache[_may_fuse] = _may_fuse(harness.backend(session))
                narrow = harness.device.float16_range * TOLERANCES["float16"]
                cache[key] = _NOISE + narrow + harness.backend(session).tolerance
                taken = sum(len(step.partition.nodes) for step in harness.steps(session))
                parts = session._ortcore.executor.compiled.functions
                if 2 * len(set(parts.values())) > len(_build(name).net.steps):
                    cache[key] = "it runs most of the pattern as simpler operators, so fuses none"
                elif taken == 1 and len(harness.all_steps(session)) > 1:
                    cache[key] = "it takes only one node of the pattern, so has nothing to fuse"
        except Unclaimed as refusal:
            cache[key] = str(refusal)
    if isinstance(found := cache[key], str):
        raise Unclaimed(found)
    return float(found)


def _may_fuse(backend: Backend) -> bool:
    """Only a `KernelBackend` that claims and compiles as the kit does is known not to."""
    if not isinstance(backend, KernelBackend) or backend.rewrites:
        return True
    own = [getattr(method, "__func__", None) for method in (backend.claim, backend.compile)]
    return own != [KernelBackend.claim, KernelBackend.compile]


def _variant(
    graph: Graph, noise: float, form: str, suspect: str, *feeds: Mapping[str, Array]
) -> ModelVariant:
    net = graph.net
    values = net.values(net.feed)
    dtypes = [np.float32 if is_float(values[n].dtype) else values[n].dtype for n in graph.outputs]
    nodes = "; ".join(f"{s.outputs[0]} = {s.operator}({', '.join(s.inputs)})" for s in net.steps)

    def runs() -> Iterator[Run]:
        for feed in feeds or [net.feed]:
            expected = net.evaluate(feed)
            scale = max(0.25, *(typical(each) for each in expected if is_float(each.dtype)), 0)
            yield Run(
                feed, expected, scale, _SLACK, excuse=functools.partial(_excuse, graph, noise, feed)
            )

    model = net.model(graph.outputs, dtypes)
    return ModelVariant(
        f"{form} [{nodes}]",
        model,
        runs,
        alone=False,
        suspect=suspect,
        quick=suspect is _NEAR_MISS and len(graph.outputs) == 1,
    )


def _excuse(graph: Graph, noise: float, feed: Mapping[str, Array], index: int, got: Array) -> Any:
    """Mark the errors that rounding explains, by disturbing each operand a little.

    A near miss may divide by almost zero, and an integer kernel may round a near tie either way.
    """
    generator, net = np.random.default_rng(0), graph.net

    def disturb(sign: int, step: Step, operands: list[Any]) -> list[Any]:
        for slot, (name, value) in enumerate(zip(step.inputs, operands, strict=True)):
            if name and name not in net.weights and is_float(value.dtype):
                shifts = generator.choice([-noise, noise], value.shape)
                operands[slot] = value + shifts * (np.abs(value) + typical(value) / 10)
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
