"""What a session runs: steps that read and write numbered slots."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ortcore._memory.device import DeviceState, Weight
from ortcore._planning.backends import OpenBackend
from ortcore_providers import Data, Graph, Node, Program, Tensor, Value


class PlacedWeight(NamedTuple):
    """One session's reference to a weight."""

    names: tuple[str, ...]
    layout: str | None
    """The name of its packed layout, or None if it is not packed."""
    device: DeviceState
    weight: Weight


@dataclass(eq=False, repr=False)
class ProgramStep:
    """Runs one compiled partition. `inputs` and `outputs` are slots."""

    backend: OpenBackend
    partition: Graph
    program: Program
    weights: list[PlacedWeight]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def __str__(self) -> str:
        return describe(self.partition)


@dataclass(eq=False, repr=False)
class CopyStep:
    """Makes a value usable on `device`. Nothing is copied if the device can use it in place."""

    value: Value
    device: DeviceState
    reader: Node | None
    """The first node that needs it there; None for the graph's outputs."""
    source: int
    target: int
    default: Tensor | None = None
    """An overridable initializer, already on the device, for runs that do not feed it."""
    captured: bool = False
    """Whether it is the same in every iteration of a loop, and so is copied only once."""


@dataclass(eq=False, repr=False)
class ControlStep:
    """An If, Loop or Scan that the core runs."""

    node: Node
    bodies: Mapping[str, Plan]
    """The plan of each body, by attribute name."""
    reads: Mapping[Value, int]
    writes: Mapping[Value, int]


Step: TypeAlias = ProgramStep | CopyStep | ControlStep


@dataclass(eq=False, repr=False)
class Plan:
    """The steps for one graph, which is the model's or the body of a control-flow node."""

    graph: Graph
    steps: tuple[Step, ...]
    releases: tuple[tuple[int, ...], ...]
    """For each step, the slots that no later one reads."""
    slots: tuple[Data, ...]
    """Their contents as a run starts. The graph's inputs come first, then its captures."""
    outputs: tuple[int, ...]
    weights: tuple[PlacedWeight, ...]
    """The weights that no program holds: defaults, constant outputs, control-flow operands."""

    def walk(self) -> Iterator[Plan]:
        """Yield this plan and those of its bodies."""
        yield self
        for step in self.steps:
            if isinstance(step, ControlStep):
                for body in step.bodies.values():
                    yield from body.walk()

    def program_steps(self) -> list[ProgramStep]:
        """Return the program steps of this plan and of its bodies."""
        return [
            step for plan in self.walk() for step in plan.steps if isinstance(step, ProgramStep)
        ]


class Replanned(Exception):
    """Tells the executor to run a plan in place of a program, which has done nothing.

    The plan's programs stay open for as long as the exception lives.
    """

    def __init__(self, plan: Plan, inputs: Sequence[Data], owner: object) -> None:
        self.plan, self.inputs, self._owner = plan, inputs, owner


def describe(partition: Graph) -> str:
    """Name a partition in an error."""
    nodes = partition.nodes
    if len(nodes) == 1:
        return str(nodes[0])
    return f"the {len(nodes)} nodes from {nodes[0]} to {nodes[-1]}"
