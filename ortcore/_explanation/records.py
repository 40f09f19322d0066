"""The records in an `Explanation`. They hold no device memory, and outlive the session."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

Cause: TypeAlias = Literal["input", "between partitions", "control flow", "output"]
StepKind: TypeAlias = Literal["kernel", "numpy", "view", "host", "control", "program"]

ALWAYS = "every run"
HOST = "host"


@dataclass(frozen=True, slots=True)
class ExplainedNode:
    """A node of the simplified graph, as providers were offered it, before any fusion."""

    name: str
    """The node's name."""
    op_type: str
    """Its operator, such as "MatMul"."""
    domain: str
    """Its operator's domain, which is empty for ONNX's own."""
    provider: str | None
    """The provider that runs it, or None for an If, Loop or Scan that the core runs."""
    partition: int
    """The index of its partition."""
    declined: Mapping[str, str]
    """The reason of each provider that was asked earlier, by that provider's name."""
    function: str | None
    """The model's node that it is a part of, if that runs as its lowering or function body."""
    function_declined: Mapping[str, str]
    """The reason of each provider that declined `function`."""

    @property
    def operator(self) -> str:
        """The operator with its domain, such as "com.microsoft.Gelu"."""
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type


@dataclass(frozen=True, slots=True)
class ExplainedPartition:
    """Nodes that run as one program, or one control-flow node that the core runs."""

    index: int
    """Its position in `Explanation.partitions`."""
    provider: str | None
    """The provider that runs it, or None if the core does."""
    device_id: int
    """The number of that provider's device."""
    operators: Mapping[str, int]
    """How many nodes it has of each operator, the commonest first."""
    inputs: tuple[str, ...]
    """The names of the values that it reads, apart from weights."""
    outputs: tuple[str, ...]
    """The names of the values that it writes for later partitions or for the caller."""
    parent: int | None
    """The index of the control-flow partition that it is inside, if any."""
    body: str | None
    """The body of the parent that it is in, such as "then_branch"."""
    compiled_per_shape: bool
    """Whether it is compiled for each input shape. Its weights are then not listed."""


@dataclass(frozen=True, slots=True)
class ExplainedWeight:
    """One block of weights. Initializers with equal content share one."""

    names: tuple[str, ...]
    """The initializers that it was made from; none if a vendor's runtime holds it."""
    provider: str
    """The provider whose device holds it."""
    device_id: int
    """The number of that device."""
    allocator: str | None
    """A key of `allocator_stats()`; None if a vendor's runtime holds it."""
    layout: str | None
    """The provider's name for its packed layout, or None if it is not packed."""
    nbytes: int
    """Its size in bytes."""
    sealed: bool
    """Whether the hardware refuses writes to it."""
    partitions: tuple[int, ...]
    """The indices of the partitions that use it."""


@dataclass(frozen=True, slots=True)
class ExplainedCopy:
    """A copy that the core makes in a plain `run`. A sequence takes one for each tensor."""

    value: str
    """The name of the value that is copied."""
    type: str
    """Its element type, or its whole type if it is not a tensor."""
    shape: tuple[int | str | None, ...] | None
    """Its shape, with a name or None for each dynamic size. None if the rank is unknown."""
    nbytes: int | None
    """Its size, or None if that depends on the data or on input shapes that were not given."""
    source: str
    """Where it is copied from: "host", or a device such as "SimulatedExecutionProvider:0"."""
    target: str
    """Where it is copied to, in the same form."""
    cause: Cause
    """The kind of copy: "input", "between partitions", "control flow" or "output"."""
    reason: str
    """Why it is needed, in words."""
    partition: int | None
    """The index of the partition that needs it, or None for the model's outputs."""
    when: str = ALWAYS
    """How often it happens: "every run", or a phrase such as "in then_branch" in control flow."""


@dataclass(frozen=True, slots=True)
class ExplainedValue:
    """A value that a step reads or writes."""

    name: str
    """Its name. Those that a provider made up need not be unique."""
    type: str
    """Its element type, or its whole type if it is not a tensor."""
    shape: tuple[int | str | None, ...] | None
    """Its shape, as in `ExplainedCopy`. After a profiled run, it is the latest that was seen."""
    step: int | None
    """The index of the step that writes it. None for a weight, or an input of the model or body."""


@dataclass(frozen=True, slots=True)
class ExplainedStep:
    """One step of a run, such as a fused kernel, as its provider describes it."""

    index: int
    """Its position in `Explanation.steps`."""
    name: str
    """The provider's name for what it does, which is its `op_name` in a profile."""
    kind: StepKind
    """A `StepDescription.kind`, or "control" for an If, Loop or Scan, or "program" for the whole of
    a program that does not describe its steps."""
    partition: int
    """The index of its partition."""
    parent: int | None
    """The index of the control-flow step that it is inside, if any."""
    body: str | None
    """The body of the parent that it is in, such as "then_branch"."""
    nodes: tuple[str, ...]
    """The names of the nodes that it computes. A node may take several steps."""
    operators: tuple[str, ...]
    """The operator of each of those nodes."""
    lowered_from: tuple[str, ...]
    """The model's nodes that run as simpler operators, of which this step has some."""
    inputs: tuple[ExplainedValue, ...]
    """The values that it reads, apart from weights."""
    outputs: tuple[ExplainedValue, ...]
    """The values that it writes."""
    weights: tuple[ExplainedValue, ...]
    """The constants that its nodes read, before any packing."""
    calls: float | None
    """How often it was timed in a profiled run, on average. None if no run was profiled."""
    seconds: float | None
    """Its mean time for each profiled run, without its bodies'. None if it was never timed."""
