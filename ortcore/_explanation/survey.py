"""Builds the `Explanation` of a session from its plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ortcore._execution.trace import Timings, Trace
from ortcore._explanation.dry_run import list_copies
from ortcore._explanation.explanation import Explanation
from ortcore._explanation.records import ExplainedNode, ExplainedPartition, ExplainedWeight
from ortcore._explanation.steps import StepLister
from ortcore._loading import specialise
from ortcore._memory.device import Weight
from ortcore._planning.compiled_session import CompiledSession
from ortcore._planning.per_shape import PerShapeProgram
from ortcore._planning.plan import ControlStep, PlacedWeight, Plan, ProgramStep, Step
from ortcore_providers import Graph, MemoryKind, Node, ValueType


@dataclass(frozen=True, slots=True)
class _Site:
    step: ProgramStep | ControlStep
    parent: ControlStep | None
    body: str | None

    @property
    def nodes(self) -> Sequence[Node]:
        return [self.step.node] if isinstance(self.step, ControlStep) else self.step.partition.nodes


def explain(
    compiled: CompiledSession,
    input_shapes: Mapping[str, tuple[int, ...]],
    trace: Trace | None = None,
) -> Explanation:
    plan = compiled.plan
    types = _types(plan.graph, input_shapes)
    sites = list(_sites(plan, None, None))
    indices: dict[Step, int] = {site.step: index for index, site in enumerate(sites)}
    partitions = [_partition(site, indices) for site in sites]
    nodes = [
        _with_refusals(_node(node, partition, compiled), site.step)
        for site, partition in zip(sites, partitions, strict=True)
        for node in site.nodes
    ]
    lister = StepLister(indices, types, compiled.functions, trace.timings if trace else Timings())
    lister.add_plan(plan)
    return Explanation(
        providers=tuple(dict.fromkeys(backend.name for backend in compiled.backends)),
        inputs=tuple(each.name for each in plan.graph.inputs),
        outputs=tuple(each.name for each in plan.graph.outputs),
        nodes=tuple(nodes),
        partitions=tuple(partitions),
        weights=(*_weights(plan, indices), *_private_weights(plan, indices)),
        copies=tuple(list_copies(compiled, indices, types)),
        steps=tuple(lister.steps),
    )


def _types(graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, ValueType]:
    """Return, by name, what the input shapes tell of each value."""
    if not shapes:
        return {}
    graph = specialise(graph, [shapes.get(value.name) for value in graph.inputs])
    values = list(graph.inputs)
    for node in graph.walk():
        values += [*node.writes, *(value for body in node.subgraphs for value in body.inputs)]
    return {value.name: value.type for value in values}


def _sites(plan: Plan, parent: ControlStep | None, body: str | None) -> Iterator[_Site]:
    for step in plan.steps:
        if isinstance(step, ProgramStep | ControlStep):
            yield _Site(step, parent, body)
        if isinstance(step, ControlStep):
            for name, inner in step.bodies.items():
                yield from _sites(inner, step, name)


def _partition(site: _Site, indices: Mapping[Step, int]) -> ExplainedPartition:
    step = site.step
    if isinstance(step, ControlStep):
        provider, device_id, per_shape = None, 0, False
        inputs, outputs = step.node.reads, step.node.writes
    else:
        provider, device_id = step.backend.name, step.backend.device.identity.device_id
        per_shape = isinstance(step.program, PerShapeProgram)
        inputs, outputs = step.partition.inputs, step.partition.outputs
    return ExplainedPartition(
        index=indices[step],
        provider=provider,
        device_id=device_id,
        operators=dict(Counter(node.operator for node in site.nodes).most_common()),
        inputs=tuple(value.name for value in inputs if value.constant is None),
        outputs=tuple(value.name for value in outputs),
        parent=None if site.parent is None else indices[site.parent],
        body=site.body,
        compiled_per_shape=per_shape,
    )


def _node(node: Node, partition: ExplainedPartition, compiled: CompiledSession) -> ExplainedNode:
    # Planning may offer a node more than once, so those asked later can have a reason on record.
    earlier = []
    for backend in compiled.backends:
        number = backend.device.identity.device_id
        if (backend.name, number) == (partition.provider, partition.device_id):
            break
        earlier.append(str(backend))
    reasons = compiled.reasons.get(node, {})
    function = compiled.functions.get(node)
    return ExplainedNode(
        name=node.name,
        op_type=node.op_type,
        domain=node.domain,
        provider=partition.provider,
        partition=partition.index,
        declined={name: reasons[name] for name in earlier if name in reasons},
        function=None if function is None else str(function),
        function_declined={} if function is None else dict(compiled.reasons.get(function, {})),
    )


def _with_refusals(node: ExplainedNode, step: Step) -> ExplainedNode:
    """Add the shapes that the node's own provider has declined during runs."""
    if not isinstance(step, ProgramStep) or not isinstance(step.program, PerShapeProgram):
        return node
    if not (refusals := step.program.refusals()):
        return node
    return replace(node, declined={**node.declined, str(step.backend): "; ".join(refusals)})


def _weights(plan: Plan, indices: Mapping[Step, int]) -> list[ExplainedWeight]:
    holds: list[tuple[PlacedWeight, tuple[int, ...]]] = [
        (placed, (indices[step],)) for step in plan.program_steps() for placed in step.weights
    ]
    holds += [(placed, ()) for each in plan.walk() for placed in each.weights]
    found: dict[Weight, ExplainedWeight] = {}
    for placed, partitions in holds:
        device, weight = placed.device, placed.weight
        kind = (
            MemoryKind.READ_ONLY if MemoryKind.READ_ONLY in device.memories else MemoryKind.DEFAULT
        )
        known = found.get(weight)
        found[weight] = ExplainedWeight(
            names=tuple(dict.fromkeys((known.names if known else ()) + placed.names)),
            provider=device.provider.name,
            device_id=device.identity.device_id,
            allocator=kind.value,
            layout=placed.layout,
            nbytes=weight.buffer.nbytes,
            sealed=weight.sealed,
            partitions=tuple(sorted({*(known.partitions if known else ()), *partitions})),
        )
    return list(found.values())


def _private_weights(plan: Plan, indices: Mapping[Step, int]) -> Iterator[ExplainedWeight]:
    for step in plan.program_steps():
        if nbytes := int(step.program.private_weight_bytes):
            name, number = step.backend.name, step.backend.device.identity.device_id
            yield ExplainedWeight((), name, number, None, None, nbytes, False, (indices[step],))
