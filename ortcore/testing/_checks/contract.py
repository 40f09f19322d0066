"""Registration, options, reasons for declining, and the lifetimes of sessions."""

from __future__ import annotations

import dataclasses
import gc
import itertools
from collections.abc import Iterator

import numpy as np
from onnx import TensorProto, helper

from ortcore._api.devices.manager import SessionManager
from ortcore._discovery.options import options_as_text, parse_options
from ortcore.testing._cases import Batch, single
from ortcore.testing._checks import sample_model
from ortcore.testing._harness import Harness
from ortcore.testing._outcomes import Failure, Skipped, Unclaimed, failure_context, require
from ortcore.testing._verification import verify_outputs, verify_runs
from ortcore_providers import ElementType, Graph, Node, TensorType, Value

_REOPENINGS = 4


def batches() -> Iterator[Batch]:
    for check in (registration, options, reasons, stable_claims, closing, reopening, devices):
        yield single(f"contract/{check.__name__}", check)


def registration(harness: Harness) -> None:
    provider = harness.under_test.provider
    SessionManager(discover=False).register(provider)
    require(
        provider.name.endswith("ExecutionProvider") and provider.name.isidentifier(),
        f"The name is {provider.name!r}, but scripts expect one like 'AcmeExecutionProvider'.",
    )
    for pattern, reason in provider.expected_failures.items():
        require(str(reason).strip(), f"The expected failure {pattern!r} has no reason.")
    for name, rule in provider.type_rules().items():
        require(callable(rule), f"The type rule for {name} is {rule!r}, not a function.")
    for kind, allocator in harness.device.allocators.items():
        limit = allocator.max_nbytes
        require(
            limit is None or limit >= allocator.alignment,
            f"The {kind.value} allocator's max_nbytes is {limit}, which no block fits in.",
        )


def options(harness: Harness) -> None:
    """Options must survive a round trip through text, and `open` must not change them."""
    provider, chosen = harness.under_test.provider, harness.under_test.options
    text = options_as_text(chosen)
    again, _ = parse_options(provider, text)
    require(options_as_text(again) == text, f"The options {chosen} come back as {again}.")
    before = dataclasses.asdict(again)
    harness.device.open(again).close()
    require(dataclasses.asdict(again) == before, f"open() changed its options, from {before}.")


def reasons(harness: Harness) -> None:
    backend = harness.device.open(harness.under_test.options)
    harness.cleanup.callback(backend.close)
    x, y = (Value(name, TensorType(ElementType.FLOAT, (3,))) for name in "xy")
    node = Node("NoSuchOperator", (x,), (y,), domain="ortcore.check", name="unknown")
    graph = Graph((node,), (x,), (y,))
    claims = backend.claim(graph, graph.nodes)
    if not claims.groups:
        reason = claims.reasons.get(node)
        require(
            isinstance(reason, str) and reason.strip(),
            f"It declined {node} with no reason. Claims.reasons needs one for each node left.",
        )
    # A compiler may claim everything, and find out only when it compiles.
    info = [helper.make_tensor_value_info(name, TensorProto.STRING, [2]) for name in "xy"]
    concat = helper.make_node("StringConcat", ["x", "x"], ["y"])
    model = helper.make_model(helper.make_graph([concat], "strings", info[:1], info[1:]))
    try:
        harness.session(model)
    except Unclaimed as refusal:
        require(
            str(refusal).strip() not in ("", "it gave no reason"),
            "It declined StringConcat with no reason.",
        )


def stable_claims(harness: Harness) -> None:
    """The core may offer a graph several times, and may offer only a part of it."""
    _, session = sample_model.load(harness)
    graph, backend = harness.steps(session)[0].partition, harness.backend(session)
    first, second = (backend.claim(graph, graph.nodes).groups for _ in range(2))
    if [list(group) for group in first] != [list(group) for group in second]:
        raise Failure("claim() gave two different answers for one graph.")
    offered = graph.nodes[:1]
    for node in itertools.chain(*backend.claim(graph, offered).groups):
        require(node in offered, f"claim() took {node}, which it was not offered.")


def closing(harness: Harness) -> None:
    """Of two sessions either may close first. The other goes on, and results outlive both."""
    sample = sample_model.find(harness)
    for first in (0, 1):
        sessions = [harness.session(sample.model) for _ in range(2)]
        run = sample.run(first)
        results = [session.run(None, run.feed) for session in sessions]
        copies = [np.array(each[0]) for each in results]
        sessions.pop(first).close()
        with failure_context("After another session was closed"):
            verify_outputs(harness, sessions[0], sessions[0].run(None, run.feed), run)
        sessions[0].close()
        for result, copy in zip(results, copies, strict=True):
            require(result[0].tobytes() == copy.tobytes(), "Closing a session changed its result.")


def reopening(harness: Harness) -> None:
    sample, held = sample_model.find(harness), []
    for iteration in range(_REOPENINGS):
        with harness.session(sample.model) as session:
            verify_runs(harness, session, [sample.run(iteration)])
        gc.collect()
        held.append(harness.under_test.tracker.private())
    if all(len(before) < len(after) for before, after in itertools.pairwise(held)):
        last = held[-1][-1]
        raise Failure(
            f"Leak: each session leaves raw blocks behind, such as {last.nbytes} bytes that "
            f"{last.origin} allocated. Free them in close()."
        )


def devices(harness: Harness) -> None:
    """Each other device runs the model, also on an input that lies on the first."""
    others = [state for state in harness.states if state is not harness.state]
    if not others:
        raise Skipped("the provider has one device")
    sample, first = sample_model.load(harness)
    for state in others:
        try:
            session = harness.session(sample.model, state=state)
        except Unclaimed:
            continue
        with failure_context(f"With a session on {state} too"):
            verify_runs(harness, session, [sample.run(0), sample.run(1)])
            verify_runs(harness, first, [sample.run(2)])
