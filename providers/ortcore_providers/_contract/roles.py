"""The provider contract: Provider -> Device -> Backend -> Program.

Subclass each role and write its abstract methods. All else has a default that suits a device
which computes in ordinary host memory. Any call may raise `DeviceLost`.
"""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import pluggy

from ortcore_providers._contract.allocator import Allocator, ArenaConfig, MemoryKind
from ortcore_providers._errors import InvalidArgument
from ortcore_providers._graph.data import Data
from ortcore_providers._graph.graph import Graph, Node
from ortcore_providers._graph.value_types import ValueType
from ortcore_providers._native import Buffer

if TYPE_CHECKING:
    from ortcore_providers._contract.contexts import CompileContext, RunContext

CONTRACT_VERSION = 1

hookimpl = pluggy.HookimplMarker("ortcore")
"""Marks a plugin's `ortcore_providers()` function, which returns a list of `Provider`."""

TypeRule: TypeAlias = Callable[[Sequence[ValueType | None], Mapping[str, Any]], Sequence[ValueType]]
"""From a node's input types and attributes, the types of all the outputs that it may have."""


class DeviceType(enum.Enum):
    CPU = "cpu"
    GPU = "gpu"
    NPU = "npu"


@dataclass(frozen=True, slots=True)
class DeviceIdentity:
    """Which device this is. With a `MemoryKind`, it identifies a memory."""

    type: DeviceType = DeviceType.CPU
    vendor_id: int = 0  # The PCI vendor, such as 0x10DE.
    device_id: int = 0  # What the option `device_id` selects.


@dataclass(frozen=True, slots=True)
class NoOptions:
    """The options of a provider that has none."""


Declined: TypeAlias = str
"""A refusal, which is always a string that gives the reason, such as "it only takes float32".

`Backend.decline`, `Backend.compile` and rewrites return one, and `Claims.reasons` holds them.
"""


@dataclass(frozen=True, slots=True)
class Claims:
    """What `Backend.claim` returns. Each node offered is either in one group or has a reason."""

    groups: Sequence[Sequence[Node]]
    """The nodes taken. A group stays in one partition, so no path may leave it and come back."""
    reasons: Mapping[Node, Declined] = field(default_factory=dict)
    """Why each of the other nodes was declined."""
    on_host: Mapping[str, bool] = field(default_factory=dict)
    """Whether each value that the claimed nodes write will be in host memory, by name.

    It is optional. The core passes it on as `CompileContext.on_host`, so that a backend's
    partitions can agree on where the values between them are.
    """


class Provider(ABC):
    """What a plugin offers. Making one must be cheap: leave drivers and imports to `devices`."""

    name: str
    """What users put in `providers=`, such as "AcmeExecutionProvider"."""
    contract_version: int
    """The `CONTRACT_VERSION` that the provider was written for, as a literal."""
    vendor: str = ""
    options: type = NoOptions
    """A dataclass whose fields have defaults and are bool, int, float, str or a Literal, or one
    of those or None. The core converts users' settings; `__post_init__` may raise ValueError."""
    expected_failures: Mapping[str, str] = {}
    """The cases of `ortcore check` that are known to fail, by name or pattern, with the reasons."""

    @abstractmethod
    def devices(self) -> Sequence[Device]:
        """Return the devices, or raise `Unavailable` with the remedy. Called once."""

    def type_rules(self) -> Mapping[str, TypeRule]:
        """Describe operators that ONNX does not define, keyed as `Node.operator`."""
        return {}


class Stream(ABC):
    """A queue of work on a device, done in order. One thread uses it at a time."""

    handle: int = 0
    """The driver's own name for the queue, for other frameworks."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all the work queued so far, and raise any error that it met."""

    def close(self) -> None:
        """Release the queue, which is idle."""


class Device(ABC):
    """One piece of hardware, with its memories.

    A copy's two buffers have the same non-zero size and do not overlap. With a stream it may be
    queued, and the core keeps both buffers alive; with none it is complete on return. The default
    copies work wherever the host can address both buffers.
    """

    identity: DeviceIdentity = DeviceIdentity()
    """A device of type CPU is given any buffer that the host can address, without a copy."""
    name: str = ""
    """For people, such as "NVIDIA H100"."""
    label: str = ""
    """For `device_type=` arguments, such as "cuda". By default, the type in lower case."""
    emulated: bool = False
    """Slower than the CPU provider by nature, and so used only when it is named."""
    survives_fork: bool = True
    allocators: Mapping[MemoryKind, Allocator] = {}
    """Without DEFAULT, host memory serves; without READ_ONLY, the default allocator does."""

    @abstractmethod
    def open(self, options: Any) -> Backend:
        """Start one session's use of the device, with an instance of `Provider.options`."""

    def upload(self, source: Buffer, target: Buffer, stream: Stream | None) -> None:
        """Copy from a buffer that the host can address into one of this device's."""
        target.copy_from(source)

    def download(self, source: Buffer, target: Buffer, stream: Stream | None) -> None:
        """Copy from one of this device's buffers into one that the host can address."""
        target.copy_from(source)

    def copy(self, source: Buffer, target: Buffer, stream: Stream | None) -> None:
        """Copy into one of this device's buffers from another, or from a peer's."""
        target.copy_from(source)

    def is_peer(self, other: Device) -> bool:
        """Whether `copy` can read `other`'s memory. If not, the core goes through the host."""
        return False

    def create_stream(self) -> Stream | None:
        """Return a new queue, or None if all work is complete when its call returns."""
        return None

    def synchronize(self) -> None:
        """Wait for all work on the device, other frameworks' included."""


class Backend(ABC):
    """A device opened with one session's options."""

    fixed_shapes: bool = False
    """Compile for exact input shapes only. The core then compiles as new shapes arrive."""
    concurrent: bool = True
    """Whether several threads may run its programs at once. If not, they take turns."""
    tolerance: float = 0.0
    """The relative error that its arithmetic may add to that of the element type."""
    arena: ArenaConfig | None = None
    """Gives the session its own arena over the default memory, in place of the shared one."""
    stream: Stream | None = None
    """The queue for every run, such as the caller's. By default each run borrows one."""

    def decline(self, node: Node) -> str | None:
        """Say why the backend cannot run `node`, or return None if it can."""
        return "the provider implements neither decline() nor claim()"

    def claim(self, graph: Graph, nodes: Sequence[Node]) -> Claims:
        """Choose among `nodes`, the part of `graph` still free. By default, one at a time."""
        reasons = {node: reason for node in nodes if (reason := self.decline(node)) is not None}
        return Claims([(node,) for node in nodes if node not in reasons], reasons)

    @abstractmethod
    def compile(self, partition: Graph, context: CompileContext) -> Program | Declined:
        """Turn claimed nodes into a program, or give them back for the next provider."""

    def tuning_results(self) -> Mapping[str, Any] | None:
        """Return the choices that it made by timing, as {"validators": ..., "results": ...}."""
        return None

    def adopt_tuning_results(self, results: Mapping[str, Any]) -> None:
        """Use what `tuning_results` returned elsewhere, or raise `InvalidArgument` with why not."""
        raise InvalidArgument("It has no tunable operators.")

    def release_captured_graph(self, graph_id: int) -> None:
        """Free what it recorded for the runs whose config entry `gpu_graph_id` was `graph_id`."""

    def close(self) -> None:
        """Release what `open` took. Its programs have been closed."""


class Program(ABC):
    """A compiled partition."""

    host_inputs: Collection[int] = ()
    """The positions of inputs that it wants in host memory, such as a shape."""
    host_outputs: Collection[int] = ()
    """The positions of outputs that it returns in host memory."""
    private_weight_bytes: int = 0
    """Weights that a vendor's runtime holds, outside the device's allocators."""

    @abstractmethod
    def run(self, inputs: Sequence[Data], context: RunContext) -> Sequence[Data]:
        """Compute the partition's outputs, or queue that on `context.stream`.

        Never write to an input. An output may be a view of an input or a weight, but must not
        share memory that a later run writes to.
        """

    def close(self) -> None:
        """Release what `compile` took. No run is in progress."""
