"""Lists the copies of a plain `run`, by interpreting the plan with places instead of data.

Every decision is the executor's own: `Interpreter`, `DeviceState.can_use`, `Operands` and
`take_as_output`. What a program uploads or downloads inside its partition is not seen.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from ortcore._execution.context import NOT_FED
from ortcore._execution.control_flow import Operands
from ortcore._execution.delivery import IS_INPUT, take_as_output
from ortcore._execution.steps import CapturedCopies, Interpreter
from ortcore._explanation.records import ALWAYS, HOST, Cause, ExplainedCopy
from ortcore._memory.device import Place, host_can_use
from ortcore._planning.compiled_session import CompiledSession
from ortcore._planning.plan import ControlStep, CopyStep, Plan, ProgramStep, Step
from ortcore_providers import (
    Buffer,
    MapType,
    OptionalType,
    SequenceType,
    SparseType,
    Tensor,
    TensorType,
    Value,
    ValueType,
)

Places: TypeAlias = frozenset[Place]
"""Where a value may be. There are several after control flow."""
Outcome: TypeAlias = tuple[list[ExplainedCopy], list[Places]]

_MADE_BY_NUMPY: Places = frozenset([Place(None)])


def list_copies(
    compiled: CompiledSession, indices: Mapping[Step, int], types: Mapping[str, ValueType]
) -> list[ExplainedCopy]:
    """`indices` numbers the partitions, and `types` has what the input shapes imply."""
    plan, run = compiled.plan, _DryRun(indices, types)
    fed = {value: Place(None, value) for value in plan.graph.inputs}
    inputs = [
        NOT_FED if value in compiled.overridable else frozenset([fed[value]]) for value in fed
    ]
    copies, results = run.outcome(plan, inputs, {})
    taken: dict[Buffer | Place, str] = dict.fromkeys(fed.values(), IS_INPUT)
    for value, places in zip(plan.graph.outputs, results, strict=True):
        reasons = {place: why for place in places if (why := take_as_output(place, None, taken))}
        reason = ", or ".join(sorted(set(reasons.values())))
        copies += run.describe(value, places, frozenset(reasons), HOST, "output", reason, None)
    return copies


class _DryRun(Interpreter):
    def __init__(self, indices: Mapping[Step, int], types: Mapping[str, ValueType]) -> None:
        self._indices = indices
        self._types = types
        self._copies: list[ExplainedCopy] = []
        # A loop's body is interpreted more than once, which nesting would make exponential.
        self._outcomes: dict[tuple[object, ...], Outcome] = {}

    def outcome(self, plan: Plan, inputs: Sequence[object], captured: CapturedCopies) -> Outcome:
        outer, self._copies = self._copies, []
        results = self.execute(plan, inputs, captured)
        copies, self._copies = self._copies, outer
        return copies, [_places(result) for result in results]

    def copy(self, step: CopyStep, source: Places | Tensor) -> Places:
        places, target = _places(source), Place(step.device.default, step)
        sources = frozenset(place for place in places if not step.device.can_use(place))
        is_input = all(place.memory is None and place.origin for place in sources)
        cause: Cause = "input" if is_input else "between partitions"
        reason = f"{step.reader} reads it"
        self._copies += self.describe(
            step.value, places, sources, _label(target), cause, reason, None
        )
        return places - sources | {target} if sources else places

    def run_program(self, step: ProgramStep, inputs: list[Places]) -> list[Places]:
        self._assign_copies(step)
        memory, on_host = step.backend.device.default, step.program.host_outputs
        return [
            _MADE_BY_NUMPY if index in on_host else frozenset([Place(memory, value)])
            for index, value in enumerate(step.partition.outputs)
        ]

    def run_control(
        self, step: ControlStep, known: Mapping[Value, Places | Tensor]
    ) -> list[Places]:
        self._assign_copies(step)
        places = {value: _places(each) for value, each in known.items()}
        if (key := (step, *places.values())) not in self._outcomes:
            run = self._branches if step.node.op_type == "If" else self._loop
            self._outcomes[key] = run(step, places, Operands.of(step.node))
        copies, results = self._outcomes[key]
        self._copies += copies
        return results

    def _assign_copies(self, step: Step) -> None:
        """Note that the copies since the previous partition were made for this one."""
        index = self._indices[step]
        self._copies = [
            dataclasses.replace(copy, partition=index) if copy.partition is None else copy
            for copy in self._copies
        ]

    def _branches(
        self, step: ControlStep, known: Mapping[Value, Places], operands: Operands
    ) -> Outcome:
        copies = self._downloads(step, step.node.inputs[operands.on_host], known, "tests it")
        outcomes = []
        for name, body in step.bodies.items():
            inner, results = self.outcome(body, [known[each] for each in body.graph.captures], {})
            copies += [_only(copy, f"in {name}") for copy in inner]
            outcomes.append(results)
        return copies, [first | second for first, second in zip(*outcomes, strict=True)]

    def _loop(
        self, step: ControlStep, known: Mapping[Value, Places], operands: Operands
    ) -> Outcome:
        body, outputs = step.bodies["body"], step.bodies["body"].graph.outputs
        outer = [known[value] for value in body.graph.captures]
        captured: CapturedCopies = {}

        def iterate(state: Sequence[Places]) -> Outcome:
            inputs = [_MADE_BY_NUMPY] * len(body.graph.inputs)
            inputs[operands.state] = state
            copies, results = self.outcome(body, [*inputs, *outer], captured)
            written = dict(zip(outputs, results, strict=True))
            copies += self._downloads(
                step, outputs[operands.stacked], written, "stacks it on the host"
            )
            copies += self._downloads(step, outputs[operands.tested], written, "tests it")
            return copies, results[operands.carried]

        initial = step.node.inputs[operands.state]
        first, state = iterate([known[value] if value else _MADE_BY_NUMPY for value in initial])
        while True:  # Until another iteration leaves the state in no new place.
            later, after = iterate(state)
            if all(new <= old for new, old in zip(after, state, strict=True)):
                break
            state = [new | old for new, old in zip(after, state, strict=True)]
        copies = self._downloads(
            step, step.node.inputs[operands.on_host], known, "reads it on the host"
        )
        copies += [
            _only(copy, "each iteration" if copy in later else "first iteration") for copy in first
        ]
        copies += [_only(copy, "each later iteration") for copy in later if copy not in first]
        return copies, [*state, *[_MADE_BY_NUMPY] * len(outputs[operands.stacked])]

    def _downloads(
        self,
        step: ControlStep,
        values: Sequence[Value | None],
        known: Mapping[Value, Places],
        why: str,
    ) -> list[ExplainedCopy]:
        copies: list[ExplainedCopy] = []
        for value in filter(None, values):
            places, reason, index = known[value], f"{step.node} {why}", self._indices[step]
            sources = frozenset(place for place in places if not host_can_use(place))
            copies += self.describe(value, places, sources, HOST, "control flow", reason, index)
        return copies

    def describe(
        self,
        value: Value,
        places: Places,
        sources: Places,
        target: str,
        cause: Cause,
        reason: str,
        partition: int | None,
    ) -> list[ExplainedCopy]:
        """Return the copy, if there is one. `sources` are those of `places` that need it."""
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


def _places(content: Places | Tensor) -> Places:
    """The only real tensors in a dry run are the weights that the plan holds."""
    if isinstance(content, Tensor):
        return frozenset([Place(content.buffer.memory, read_only=True)])
    return content


def _only(copy: ExplainedCopy, when: str) -> ExplainedCopy:
    return dataclasses.replace(copy, when=when if copy.when == ALWAYS else f"{when}, {copy.when}")


def _label(place: Place) -> str:
    if place.memory is None or (device := place.memory.device).is_host:
        return HOST
    return f"{device.provider.name}:{device.identity.device_id}"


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
