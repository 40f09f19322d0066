"""What `InferenceSession.explain` returns. It holds no device memory, and outlives the session."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

Cause: TypeAlias = Literal["input", "between partitions", "control flow", "output"]

ALWAYS = "every run"
HOST = "host"


@dataclass(frozen=True, slots=True)
class ExplainedNode:
    """A node of the simplified graph, as providers were offered it: before they fuse."""

    name: str
    op_type: str
    domain: str
    provider: str | None
    """None for an If, Loop or Scan that the core runs."""
    partition: int
    declined: Mapping[str, str]
    """The reason of each provider that was asked earlier."""
    function: str | None
    """The node whose function body this is a part of, which every provider declined whole."""
    function_declined: Mapping[str, str]
    """Their reasons for that."""

    @property
    def operator(self) -> str:
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type


@dataclass(frozen=True, slots=True)
class ExplainedPartition:
    """Nodes that run as one program, or one control-flow node that the core runs."""

    index: int
    provider: str | None
    device_id: int
    operators: Mapping[str, int]
    """How many nodes it has of each operator, the commonest first."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    parent: int | None
    """The control-flow partition that it lies inside."""
    body: str | None
    """Which of the parent's bodies it lies in, such as "then_branch"."""
    compiled_per_shape: bool
    """If so, it places weights as shapes arrive, and those are not listed."""


@dataclass(frozen=True, slots=True)
class ExplainedWeight:
    """One block of weights. Initializers with equal content share one."""

    names: tuple[str, ...]
    """The initializers that it was made from; none if a vendor's runtime holds it."""
    provider: str
    device_id: int
    allocator: str | None
    """A key of `allocator_stats()`; None if a vendor's runtime holds it."""
    layout: str | None
    """The provider's name for its packed form; None if it is held as the model has it."""
    nbytes: int
    sealed: bool
    """Whether the hardware refuses writes to it."""
    partitions: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class ExplainedCopy:
    """A copy that the core makes in a plain `run`. A sequence takes one for each tensor."""

    value: str
    type: str
    shape: tuple[int | str | None, ...] | None
    nbytes: int | None
    """None where it depends on the data, or on input shapes that were not given."""
    source: str
    target: str
    """Each is "host", or a device such as "SimulatedExecutionProvider:0"."""
    cause: Cause
    reason: str
    partition: int | None
    """The one that needs it; None for the model's outputs."""
    when: str = ALWAYS
