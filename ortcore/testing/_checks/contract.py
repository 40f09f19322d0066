"""Registration, options, reasons for declining, and the lives of sessions."""

from __future__ import annotations

import dataclasses
import gc
import itertools
from collections.abc import Iterator

import numpy as np
from onnx import TensorProto, helper

from ortcore._api.devices.manager import SessionManager
from ortcore._discovery.options import options_as_text, parse_options
from ortcore.testing._cases import Batch, Failure, Skipped, Unclaimed, blaming, require, single
from ortcore.testing._checks import specimen
from ortcore.testing._rig import Rig
from ortcore.testing._trials import judge, run_all
from ortcore_providers import ElementType, Graph, Node, TensorType, Value

_REOPENINGS = 4


def batches() -> Iterator[Batch]:
    for check in (registration, options, reasons, stable_claims, closing, reopening, devices):
        yield single(f"contract/{check.__name__}", check)


def registration(rig: Rig) -> None:
    provider = rig.subject.provider
    SessionManager(discover=False).register(provider)
    require(
        provider.name.endswith("ExecutionProvider") and provider.name.isidentifier(),
        f"The name is {provider.name!r}, but scripts expect one like 'AcmeExecutionProvider'.",
    )
    for pattern, reason in provider.expected_failures.items():
        require(str(reason).strip(), f"The expected failure {pattern!r} has no reason.")
    for name, rule in provider.type_rules().items():
        require(callable(rule), f"The type rule for {name} is {rule!r}, not a function.")
    for kind, allocator in rig.device.allocators.items():
        limit = allocator.max_nbytes
        require(
            limit is None or limit >= allocator.alignment,
            f"The {kind.value} allocator's max_nbytes is {limit}, which no block fits in.",
        )


def options(rig: Rig) -> None:
    """What a session reports must open another with the same options, which stay its own."""
    provider, chosen = rig.subject.provider, rig.subject.options
    text = options_as_text(chosen)
    again, _ = parse_options(provider, text)
    require(options_as_text(again) == text, f"The options {chosen} come back as {again}.")
    before = dataclasses.asdict(again)
    rig.device.open(again).close()
    require(dataclasses.asdict(again) == before, f"open() changed its options, from {before}.")


def reasons(rig: Rig) -> None:
    backend = rig.device.open(rig.subject.options)
    rig.cleanup.callback(backend.close)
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
        rig.session(model)
    except Unclaimed as refusal:
        require(
            str(refusal).strip() not in ("", "it gave no reason"),
            "It declined StringConcat with no reason.",
        )


def stable_claims(rig: Rig) -> None:
    """The core may offer a graph several times, and may offer only a part of it."""
    _, session = specimen.load(rig)
    graph, backend = rig.steps(session)[0].partition, rig.backend(session)
    first, second = (backend.claim(graph, graph.nodes).groups for _ in range(2))
    if [list(group) for group in first] != [list(group) for group in second]:
        raise Failure("claim() gave two different answers for one graph.")
    offered = graph.nodes[:1]
    for node in itertools.chain(*backend.claim(graph, offered).groups):
        require(node in offered, f"claim() took {node}, which it was not offered.")


def closing(rig: Rig) -> None:
    """Of two sessions either may close first. The other goes on, and results outlive both."""
    sample = specimen.find(rig)
    for first in (0, 1):
        sessions = [rig.session(sample.model) for _ in range(2)]
        run = sample.run(first)
        results = [session.run(None, run.feed) for session in sessions]
        copies = [np.array(each[0]) for each in results]
        sessions.pop(first).close()
        with blaming("After another session was closed"):
            judge(rig, sessions[0], sessions[0].run(None, run.feed), run)
        sessions[0].close()
        for result, copy in zip(results, copies, strict=True):
            require(result[0].tobytes() == copy.tobytes(), "Closing a session changed its result.")


def reopening(rig: Rig) -> None:
    sample, held = specimen.find(rig), []
    for turn in range(_REOPENINGS):
        with rig.session(sample.model) as session:
            run_all(rig, session, [sample.run(turn)])
        gc.collect()
        held.append(rig.subject.ledger.private())
    if all(len(before) < len(after) for before, after in itertools.pairwise(held)):
        last = held[-1][-1]
        raise Failure(
            f"Leak: each session leaves raw blocks behind, such as {last.nbytes} bytes that "
            f"{last.origin} allocated. Free them in close()."
        )


def devices(rig: Rig) -> None:
    """Each other device runs the model, also on an input that lies on the first."""
    others = [state for state in rig.states if state is not rig.state]
    if not others:
        raise Skipped("the provider has one device")
    sample, first = specimen.load(rig)
    for state in others:
        try:
            session = rig.session(sample.model, state=state)
        except Unclaimed:
            continue
        with blaming(f"With a session on {state} too"):
            run_all(rig, session, [sample.run(0), sample.run(1)])
            run_all(rig, first, [sample.run(2)])
