"""What the core passes to a backend when it compiles, and to a program when it runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from ortcore_providers._contract.steps import StepDescription
from ortcore_providers._contract.stream import Stream
from ortcore_providers._graph.element_types import Array, ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._native import Arena, Buffer, Cancellation, Tensor


class CompileContext(Protocol):
    """What `Backend.compile` uses to place weights and to read the session's settings.

    Weights go in the device's read-only memory, and are shared by all sessions that use the same
    ones. They are ready once the session has been created, and last while the program holds them.
    """

    @property
    def threads(self) -> int:
        """How many host threads a run may use (`intra_op_num_threads`). 0 lets you choose."""

    @property
    def optimize(self) -> bool:
        """False if the caller turned graph optimisation off, and so wants no fusion."""

    @property
    def config(self) -> Mapping[str, str]:
        """The session's config entries."""

    @property
    def arena(self) -> Arena:
        """The pool of default memory, for a program that keeps workspace between runs."""

    @property
    def on_host(self) -> Mapping[str, bool]:
        """The `Claims.on_host` of all this backend's claims, merged."""

    def weight(self, value: Value) -> Tensor:
        """Return a constant value on the device, in its ordinary row-major layout."""

    def packed_weight(
        self,
        sources: Sequence[Value],
        layout: str,
        nbytes: int,
        pack: Callable[[Sequence[Array], Array], None],
    ) -> Buffer:
        """Return constant values on the device, packed in a layout of the provider's own.

        `pack(arrays, target)` must fill `target`, a uint8 host array of `nbytes` elements. It is
        not called if the same values have already been packed with the same `layout`, so that
        string must name everything else that the result depends on.
        """


class Profiler(Protocol):
    """Collects the timings of a session's profile."""

    def record(self, name: str, nodes: Sequence[Node], start_ns: int, end_ns: int) -> None:
        """Record one kernel and the nodes that it computed. Times are from `time.monotonic_ns`."""

    def record_step(
        self,
        step: StepDescription,
        start_ns: int,
        end_ns: int,
        input_shapes: Sequence[Sequence[int] | None],
        output_shapes: Sequence[Sequence[int] | None],
    ) -> None:
        """Record one of `Program.describe_steps`, with the shapes of its inputs and outputs.

        A value that is not a tensor has None.
        """


class ProvisionalShape(tuple[int, ...]):
    """The shape in which an output is allocated, where a view will later give it another."""


class RunContext(Protocol):
    """What `Program.run` uses to get memory and to queue work, for one run.

    A buffer that is dropped during the run may be reused by later work on the same stream.
    Contexts may gain members, so a wrapper should forward the rest with `__getattr__`.
    """

    @property
    def stream(self) -> Stream | None:
        """The stream to queue work on. That work sees the inputs, and the core waits for it."""

    @property
    def config(self) -> Mapping[str, str]:
        """The run's config entries."""

    @property
    def profiler(self) -> Profiler | None:
        """The profiler, or None unless the session is profiling."""

    @property
    def bound_outputs(self) -> Sequence[Tensor | None]:
        """The tensor that the caller has bound to each output, if any. It may be empty.

        No bound output overlaps an input, except that one in `Program.aliases` may be its input.
        """

    @property
    def arena(self) -> Arena:
        """The pool of default memory, for native code on a device without streams."""

    @property
    def cancellation(self) -> Cancellation | None:
        """The flag that `check_cancelled` reads, for native code."""

    def output(self, index: int, element_type: ElementType, shape: Sequence[int]) -> Tensor:
        """Return the tensor to write an output into: the bound one if it fits, else a new one."""

    def empty(self, element_type: ElementType, shape: Sequence[int]) -> Tensor:
        """Return uninitialised workspace in the default memory."""

    def upload(self, array: Array) -> Tensor:
        """Copy an array into workspace, in the stream's order."""

    def download(self, tensor: Tensor) -> Array:
        """Wait for the stream, and return a tensor's value on the host."""

    def check_cancelled(self) -> None:
        """Raise `Cancelled` if the caller has asked the run to stop. Call it between steps."""
