"""Predicts a plain run's copies, by going through the plan with places instead of data.

It mirrors `_execution`. What a program uploads or downloads inside its partition is not seen.
"""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from ortcore._explanation.records import ALWAYS, HOST, Cause, ExplainedCopy
from ortcore._memory.device import DeviceState
from ortcore._planning.compiled_session import CompiledSession
from ortcore._planning.plan import ControlStep, CopyStep, Plan, ProgramStep, Step
from ortcore_providers import (
    MapType,
    OptionalType,
    SequenceType,
    SparseType,
    TensorType,
    Value,
    ValueType,
)


class _Host(enum.Enum):
    """Kinds of host data. The text of each says why the caller cannot be handed it as it is."""

    FRESH = ""
    INPUT = "it is an input, and outputs never share the caller's memory"
    WEIGHT = "it is a weight, and outputs are writable"
    FOREIGN = "it was made outside the host's allocator"
    REPEATED = "it is returned twice, and outputs never share memory"


Place: TypeAlias = DeviceState | _Host
Places: TypeAlias = frozenset[Place]
"""Where a value may lie. There are several after control flow."""
Outcome: TypeAlias = tuple[list[ExplainedCopy], list[Places]]

_FOREIGN: Places = frozenset([_Host.FOREIGN])


def predict_copies(
    compiled: CompiledSession, indices: Mapping[Step, int], types: Mapping[str, ValueType]
) -> list[ExplainedCopy]:
    plan = compiled.plan
    walk = _Walk(plan, indices, types)
    inputs = [
        frozenset([_Host.WEIGHT if value in compiled.overridable else _Host.INPUT])
        for value in plan.graph.inputs
    ]
    copies, results = walk.through(plan, tuple(inputs))
    return [*copies, *walk.deliver(results)]


class _Walk:
    def __init__(
        self, plan: Plan, indices: Mapping[Step, int], types: Mapping[str, ValueType]
    ) -> None:
        self._plan = plan
        self._indices = indices
        self._types = types
        # A loop's body is walked more than once, which nesting would otherwise make exponential.
        self._walked: dict[tuple[Plan, tuple[Places, ...]], Outcome] = {}

    def through(self, plan: Plan, inputs: tuple[Places, ...]) -> Outcome:
        if (plan, inputs) not in self._walked:
            self._walked[plan, inputs] = self._steps(plan, inputs)
        return self._walked[plan, inputs]

    def deliver(self, results: Sequence[Places]) -> Iterator[ExplainedCopy]:
        plan = self._plan
        for position, (value, places) in enumerate(zip(plan.graph.outputs, results, strict=True)):
            if _Host.FRESH in places and plan.outputs[position] in plan.outputs[:position]:
                places = places - {_Host.FRESH} | {_Host.REPEATED}
            sources = places - {_Host.FRESH}
            reasons = {
                place.value if isinstance(place, _Host) else "run returns host arrays"
                for place in sources
            }
            reason = ", or ".join(sorted(reasons))
            yield from self._copy(value, places, sources, HOST, "output", reason, None)

    def _steps(self, plan: Plan, inputs: tuple[Places, ...]) -> Outcome:
        slots = [*inputs, *[frozenset([_Host.WEIGHT])] * (len(plan.slots) - len(inputs))]
        copies: list[ExplainedCopy] = []
        waiting: list[ExplainedCopy] = []  # For the next partition, which is what needs them.
        for step in plan.steps:
            if isinstance(step, CopyStep):
                waiting += self._bring(step, slots)
                continue
            copies += [dataclasses.replace(each, partition=self._indices[step]) for each in waiting]
            waiting = []
            if isinstance(step, ProgramStep):
                self._program(step, slots)
            else:
                copies += self._control(step, slots)
        return copies, [slots[slot] for slot in plan.outputs]

    def _bring(self, step: CopyStep, slots: list[Places]) -> list[ExplainedCopy]:
        device, places = step.device, slots[step.source]
        if step.default is not None:
            slots[step.target] = frozenset([_Host.WEIGHT if device.is_host else device])
            return []
        sources = _on_devices(places) if device.is_host else places - {device}
        slots[step.target] = places - sources | ({_fresh_on(device)} if sources else set())
        cause: Cause = "input" if sources == {_Host.INPUT} else "between partitions"
        target, reason = _label(_fresh_on(device)), f"{step.reader} reads it"
        return self._copy(step.value, places, sources, target, cause, reason, None)

    def _program(self, step: ProgramStep, slots: list[Places]) -> None:
        for index, slot in enumerate(step.outputs):
            on_host = index in step.program.host_outputs
            slots[slot] = _FOREIGN if on_host else frozenset([_fresh_on(step.backend.device)])

    def _control(self, step: ControlStep, slots: list[Places]) -> list[ExplainedCopy]:
        known = {value: slots[slot] for value, slot in step.reads.items()}
        run = self._branch if step.node.op_type == "If" else self._repeat
        copies, results = run(step, known)
        for value, places in zip(step.node.outputs, results, strict=False):
            if value is not None:
                slots[step.writes[value]] = places
        return copies

    def _branch(self, step: ControlStep, known: Mapping[Value, Places]) -> Outcome:
        copies = self._download(step, step.node.inputs, known, "tests it")
        outcomes = []
        for name, body in step.bodies.items():
            inner, results = self.through(body, tuple(known[each] for each in body.graph.captures))
            copies += [_only(copy, f"in {name}") for copy in inner]
            outcomes.append(results)
        return copies, [first | second for first, second in zip(*outcomes, strict=True)]

    def _repeat(self, step: ControlStep, known: Mapping[Value, Places]) -> Outcome:
        node, body = step.node, step.bodies["body"]
        is_loop = node.op_type == "Loop"
        if is_loop:
            carried, controls = node.inputs[2:], node.inputs[:2]
        else:
            count = len(node.inputs) - node.attributes["num_scan_inputs"]
            carried, controls = node.inputs[:count], node.inputs[count:]
        captured = [known[value] for value in body.graph.captures]
        start = int(is_loop)  # A Loop's body gives the condition before the state.
        end = start + len(carried)

        def turn(state: Sequence[Places]) -> Outcome:
            extra = [_FOREIGN] * (len(body.graph.inputs) - len(state))
            inputs = [*extra, *state] if is_loop else [*state, *extra]
            inner, results = self.through(body, (*inputs, *captured))
            outputs = body.graph.outputs
            written = dict(zip(outputs, results, strict=True))
            tested = self._download(step, outputs[:start], written, "tests it")
            stacked = self._download(step, outputs[end:], written, "stacks it on the host")
            return [*inner, *stacked, *tested], results[start:end]

        first, state = turn([known[value] if value else _FOREIGN for value in carried])
        while True:
            later, after = turn(state)
            if all(new <= old for new, old in zip(after, state, strict=True)):
                break
            state = [new | old for new, old in zip(after, state, strict=True)]
        once = {value.name for value in body.graph.captures}
        later = [copy for copy in later if copy.value not in once or copy.cause == "control flow"]
        copies = self._download(step, controls, known, "reads it on the host")
        copies += [_only(copy, "each turn" if copy in later else "first turn") for copy in first]
        copies += [_only(copy, "each later turn") for copy in later if copy not in first]
        return copies, [*state, *[_FOREIGN] * (len(body.graph.outputs) - end)]

    def _download(
        self,
        step: ControlStep,
        values: Sequence[Value | None],
        known: Mapping[Value, Places],
        why: str,
    ) -> list[ExplainedCopy]:
        copies: list[ExplainedCopy] = []
        for value in filter(None, values):
            places, reason, index = known[value], f"{step.node} {why}", self._indices[step]
            sources = _on_devices(places)
            copies += self._copy(value, places, sources, HOST, "control flow", reason, index)
        return copies

    def _copy(
        self,
        value: Value,
        places: Places,
        sources: Places,
        target: str,
        cause: Cause,
        reason: str,
        partition: int | None,
    ) -> list[ExplainedCopy]:
        """Return the copy, if there is one. `sources` are those of `places` that call for it."""
        declared = self._types.get(value.name, value.type)
        if not sources or not _holds_bytes(declared):
            return []
        copy = ExplainedCopy(
            value=value.name,
            type=str(declared.element_type if isinstance(declared, TensorType) else declared),
            shape=declared.shape if isinstance(declared, TensorType | SparseType) else None,
            nbytes=_nbytes(declared),
            source=" or ".join(sorted(set(map(_label, sources)))),
            target=target,
            cause=cause,
            reason=reason,
            partition=partition,
        )
        return [copy if sources == places else _only(copy, "after some paths")]


def _only(copy: ExplainedCopy, when: str) -> ExplainedCopy:
    return dataclasses.replace(copy, when=when if copy.when == ALWAYS else f"{when}, {copy.when}")


def _on_devices(places: Places) -> Places:
    return frozenset(place for place in places if isinstance(place, DeviceState))


def _fresh_on(device: DeviceState) -> Place:
    return _Host.FRESH if device.is_host else device


def _label(place: Place) -> str:
    if isinstance(place, _Host):
        return HOST
    return f"{place.provider.name}:{place.identity.device_id}"


def _holds_bytes(declared: ValueType) -> bool:
    """Strings and maps stay on the host, and an empty tensor has nothing to copy."""
    while isinstance(declared, SequenceType | OptionalType):
        declared = declared.element
    if isinstance(declared, MapType):
        return False
    return declared.element_type.bits > 0 and 0 not in (declared.shape or ())


def _nbytes(declared: ValueType) -> int | None:
    if not isinstance(declared, TensorType) or declared.shape is None:
        return None
    sizes = [size for size in declared.shape if isinstance(size, int)]
    if len(sizes) < len(declared.shape):
        return None
    return (math.prod(sizes) * declared.element_type.bits + 7) // 8
