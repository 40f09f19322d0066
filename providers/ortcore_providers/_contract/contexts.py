"""What the core hands to a backend when it compiles, and to a program when it runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from ortcore_providers._contract.roles import Stream
from ortcore_providers._graph.element_types import Array, ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._native import Arena, Buffer, Cancellation, Tensor


class CompileContext(Protocol):
    """Places weights, and carries the session's settings.

    Weights go to the device's read-only memory, shared with every session that has the same ones.
    They can be used once the session has been created, for as long as the program holds them.
    """

    @property
    def threads(self) -> int:
        """`intra_op_num_threads`: how many host threads one run may use; 0 leaves it open."""

    @property
    def optimize(self) -> bool:
        """False if the caller turned graph optimisation off, and so wants no fusion."""

    @property
    def config(self) -> Mapping[str, str]:
        """The session's config entries."""

    @property
    def arena(self) -> Arena:
        """The default memory, for a program that keeps workspace between runs."""

    @property
    def on_host(self) -> Mapping[str, bool]:
        """The `Claims.on_host` of all this backend's claims, merged."""

    def weight(self, value: Value) -> Tensor:
        """Return a constant value, as it is, on the device."""

    def packed_weight(
        self,
        sources: Sequence[Value],
        layout: str,
        nbytes: int,
        pack: Callable[[Sequence[Array], Array], None],
    ) -> Buffer:
        """Return constant values in a form of the provider's own, on the device.

        `pack(arrays, target)` writes all of `target`, `nbytes` of uint8 in host memory. It is not
        called if the same values are already there with the same `layout`, so that string must
        name everything else that the result depends on.
        """


class Profiler(Protocol):
    def record(self, name: str, nodes: Sequence[Node], start_ns: int, end_ns: int) -> None:
        """Note one kernel, with the nodes that it computed, on `time.monotonic_ns`'s clock."""


class RunContext(Protocol):
    """One run of one program. Buffers dropped during it are reused in the stream's order."""

    @property
    def stream(self) -> Stream | None:
        """Where to queue work. Inputs are ready in its order, and the core waits for it."""

    @property
    def config(self) -> Mapping[str, str]:
        """The run's config entries."""

    @property
    def profiler(self) -> Profiler | None:
        """Set only while the session is profiling."""

    @property
    def bound_outputs(self) -> Sequence[Tensor | None]:
        """Where the caller wants each output, or empty if nowhere. None overlaps an input."""

    @property
    def arena(self) -> Arena:
        """The default memory, for native code on a device without streams."""

    @property
    def cancellation(self) -> Cancellation | None:
        """What `check_cancelled` reads, for native code."""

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
