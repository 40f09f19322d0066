"""How a program describes its steps, for `explain` and for profiles."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ortcore_providers._graph.graph import Node, Value


@dataclass(eq=False, repr=False)
class StepDescription:
    """One step of a program, such as a fused kernel. Steps compare by identity."""

    name: str
    """What it does, such as "Conv". Profiles add up the steps of one name."""
    nodes: Sequence[Node]
    """The partition's nodes that it computes, or helps to. See `Node.origins`."""
    inputs: Sequence[Value]
    """The values that it reads. A weight that is packed may be left out."""
    outputs: Sequence[Value]
    """The values that it writes. They may be the program's own."""
    kind: Literal["kernel", "numpy", "view", "host"] = "kernel"
    """A "view" moves no data, and "host" is shape arithmetic that is done outside the device."""
    weights: Collection[int] = ()
    """The positions of the inputs that are weights, although their values have no `constant`."""
    lowered: Sequence[Node] = ()
    """Those of `nodes` that the program runs as several simpler operators."""
    bodies: Mapping[str, Sequence[StepDescription]] = field(default_factory=dict)
    """The steps of each body of an If, Loop or Scan, by attribute name."""
