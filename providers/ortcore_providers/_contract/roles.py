"""The provider contract: Provider -> Device -> Backend -> Program.

Subclass each role and implement its abstract methods. Every other member has a default that suits
a device that computes in ordinary host memory. Any call may raise `DeviceLost`.
"""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, TypeAlias

import pluggy

from ortcore_providers._contract.allocator import Allocator, ArenaConfig, MemoryKind
from ortcore_providers._contract.contexts import CompileContext, RunContext
from ortcore_providers._contract.steps import StepDescription
from ortcore_providers._contract.stream import Stream
from ortcore_providers._errors import InvalidArgument
from ortcore_providers._graph.data import Data
from ortcore_providers._graph.graph import Graph, Node
from ortcore_providers._graph.value_types import ValueType
from ortcore_providers._native import Buffer

CONTRACT_VERSION = 1
"""The version of the provider contract that this release implements."""

hookimpl = pluggy.HookimplMarker("ortcore")
"""Marks a plugin's `ortcore_providers()` function, which returns a list of `Provider`."""

TypeRule: TypeAlias = Callable[[Sequence[ValueType | None], Mapping[str, Any]], Sequence[ValueType]]
"""A function from a node's input types and attributes to the types of all its possible outputs."""


class DeviceType(enum.Enum):
    """The kind of hardware that a device is."""

    CPU = "cpu"
    GPU = "gpu"
    NPU = "npu"


@dataclass(frozen=True, slots=True)
class DeviceIdentity:
    """Identifies a device. Together with a `MemoryKind`, it identifies a memory."""

    type: DeviceType = DeviceType.CPU
    """The kind of hardware."""
    vendor_id: int = 0
    """The PCI vendor ID, such as 0x10DE."""
    device_id: int = 0
    """The number that the option `device_id` selects."""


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
    duplicates: Mapping[Node, Sequence[Node]] = field(default_factory=dict)
    """For a claimed node, earlier nodes of the graph that its partition should compute for itself.

    Whoever claims such a node still runs it for its other readers, if there are any.
    `claim_qdq_groups` uses this for a DequantizeLinear that is shared.
    """


class Provider(ABC):
    """A named source of devices, which a plugin offers.

    Creating one must be cheap, so leave drivers and large imports to `devices`.
    """

    name: str
    """What users put in `providers=`, such as "AcmeExecutionProvider"."""
    contract_version: int
    """The `CONTRACT_VERSION` that the provider was written for, as a literal."""
    vendor: str = ""
    """Who makes the provider, as listings of devices show it."""
    options: type = NoOptions
    """A dataclass whose fields have defaults and are bool, int, float, str or a Literal, or one
    of those or None. The core converts users' settings; `__post_init__` may raise ValueError.
    One field may be a `dict[str, str]`, which collects every setting that has no field."""
    listed: bool = True
    """If False, it is used only when named: no listing shows it or asks for its devices. With a
    `device_id` option, it then checks that number itself."""
    expected_failures: Mapping[str, str] = {}
    """The cases of `ortcore check` that are known to fail, by name or pattern, with the reasons."""

    @abstractmethod
    def devices(self) -> Sequence[Device]:
        """Return the devices, or raise `Unavailable` with the remedy. Called once."""

    def find_device(self, options: Any) -> Device | None:
        """Return the device that options other than `device_id` name, or None if they name none.

        It may be one that `devices` could not list. Return the same object each time.
        """
        return None

    def type_rules(self) -> Mapping[str, TypeRule]:
        """Return type rules for operators that ONNX does not define, by `Node.operator`.

        ortcore has its own for the com.microsoft operators that the CPU runs. Yours come first.

        A `Bridge` and the providers that it returns may answer for operators that the mapping does
        not list. Those count only in the sessions that use the provider.
        """
        return {}


class Device(ABC):
    """One piece of hardware, with its memories.

    The two buffers of a copy have the same non-zero size and do not overlap. A copy that is given
    a stream may be queued, and the core keeps both buffers alive. Without one, it must finish
    before it returns. The default copies work wherever the host can address both buffers.
    """

    identity: DeviceIdentity = DeviceIdentity()
    """Which device this is. One of type CPU is given host-addressable buffers without a copy."""
    name: str = ""
    """The name shown to people, such as "NVIDIA H100"."""
    label: str = ""
    """The name in `device_type=` arguments, such as "cuda". By default, the type in lower case."""
    emulated: bool = False
    """Whether it is slower than the CPU provider by nature. It is then used only when named."""
    survives_fork: bool = True
    """Whether a forked child may use the device. The core reads it at each fork."""
    exclusive: bool = False
    """Whether it does one thing at a time, across all the sessions of a process.

    The core then holds a lock while it opens, compiles, runs, copies or closes, and waits for the
    stream before it lets go. Allocators, `claim` and waits may still be called at any time.
    """
    float16_range: bool = False
    """Whether it computes wider floats as float16, and so cannot hold a number beyond 65504.

    The core keeps such numbers away from it, and `check` and `diff` allow for its rounding.
    """
    allocators: Mapping[MemoryKind, Allocator] = {}
    """An allocator for each memory. DEFAULT falls back on host memory, and READ_ONLY on DEFAULT."""

    @abstractmethod
    def open(self, options: Any) -> Backend:
        """Return a backend for one session. `options` is an instance of `Provider.options`."""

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
    """Whether `compile` needs exact shapes. The core then compiles as new shapes arrive."""
    compiler_version: str = ""
    """Set this to have programs saved and loaded. One is loaded only under the same text."""
    architecture: str = ""
    """The hardware that a saved program needs. By default, the device's name."""
    lowerings: bool = True
    """Whether a node that it declines is offered to it as simpler ones, before later providers."""
    concurrent: bool = True
    """Whether several threads may run its programs at once. If not, the core holds a lock."""
    tolerance: float = 0.0
    """The relative error that its arithmetic may add to that of the element type."""
    arena: ArenaConfig | None = None
    """The settings of the session's own pool of default memory, or None to use the shared pool."""
    stream: Stream | None = None
    """The stream for every run, such as the caller's. By default each run borrows one."""

    def use_operator_libraries(self, paths: Sequence[str]) -> None:
        """Take note of the session's custom operator libraries. Called before `claim`, if any."""

    def decline(self, node: Node) -> Declined | None:
        """Return why the backend cannot run `node`, or None if it can."""
        return "the provider implements neither decline() nor claim()"

    def claim(self, graph: Graph, nodes: Sequence[Node]) -> Claims:
        """Choose among `nodes`, the unclaimed part of `graph`. The default calls `decline`."""
        reasons = {node: reason for node in nodes if (reason := self.decline(node)) is not None}
        return Claims([(node,) for node in nodes if node not in reasons], reasons)

    @abstractmethod
    def compile(self, partition: Graph, context: CompileContext) -> Program | Declined:
        """Compile claimed nodes, or return why not, which passes them to the next provider."""

    def save_program(self, program: Program) -> bytes | Declined:
        """Return a program that `compile` has just made as bytes, weights included, or why not."""
        return "the provider does not implement save_program()"

    def load_program(self, content: memoryview, context: CompileContext) -> Program | Declined:
        """Return the program that `save_program` gave `content` for, or why it cannot be loaded.

        The core has checked that the content is whole. It is read-only, and may be kept.
        """
        return "the provider does not implement load_program()"

    def tuning_results(self) -> Mapping[str, Any] | None:
        """Return the kernels that it chose by timing, as {"validators": ..., "results": ...}."""
        return None

    def adopt_tuning_results(self, results: Mapping[str, Any]) -> None:
        """Use another session's `tuning_results`, or raise `InvalidArgument` with the reason."""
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
    aliases: Mapping[int, int] = MappingProxyType({})
    """For each output that can be computed in an input's memory, the position of that input.

    If the caller has bound the two to one tensor, and nothing outside the partition needs the
    old value, `context.output` returns the input's memory. The results must be the same as ever.
    """
    private_weight_bytes: int = 0
    """The bytes of weights that a vendor's runtime holds, outside the device's allocators."""

    @abstractmethod
    def run(self, inputs: Sequence[Data], context: RunContext) -> Sequence[Data]:
        """Compute the partition's outputs, or queue that on `context.stream`.

        Never write to an input, except through an output in `aliases`. An output may be a view of
        an input or a weight, but must not share memory that a later run writes to.
        """

    def describe_steps(self) -> Sequence[StepDescription]:
        """Return its steps in the order of a run, the same objects each time, for `explain`.

        With none, it is shown as one step. An ordinary load or run does not call this.
        """
        return ()

    def close(self) -> None:
        """Release what `compile` took. No run is in progress."""
