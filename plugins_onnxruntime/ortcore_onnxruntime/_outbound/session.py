"""The provider in one of onnxruntime's sessions: it offers groups of nodes, and compiles them.

onnxruntime asks what a provider takes, and only then has it compile, with no way to decline. An
ortcore provider may decline as it compiles. So groups are compiled before they are offered.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from ortcore.errors import Fail, OrtError
from ortcore_onnxruntime._outbound.conversion import Conversion
from ortcore_onnxruntime._outbound.core import CompiledGroup, OpenDevice, Refused, Registry, warn
from ortcore_onnxruntime._outbound.grouping import Grouper, HostGroup
from ortcore_onnxruntime._outbound.host_graph import HostGraph
from ortcore_onnxruntime._outbound.kernel import FusedKernel
from ortcore_providers import ElementType, Node


class Offer(NamedTuple):
    groups: list[tuple[int, ...]]
    refusals: list[bytes]
    """A line for onnxruntime's log about each of the other nodes."""


class Session:
    def __init__(
        self,
        name: str,
        registry: Registry,
        device: OpenDevice,
        threads: int,
        config: dict[str, str],
        names_collide: bool,
        own_operators: Container[str],
    ) -> None:
        """With `names_collide`, the host can fuse nodes only once, so only the main graph's are."""
        self._names_collide = names_collide
        self._has_fused = False
        self.concurrent = device.backend.backend.concurrent and not device.backend.backend.stream
        self._name = name
        self._type_rules = registry.type_rules
        self._own_operators = own_operators
        self._device = device
        self._threads = threads
        self._config = config
        self._offered: dict[HostGroup, CompiledGroup | str] = {}
        """The latest offer. A string is an error, kept until onnxruntime would not swallow it."""

    def claim(self, host: HostGraph) -> Offer:
        """Choose and compile groups of one graph's nodes."""
        if self._names_collide and (host.owners or self._has_fused):
            warn(
                f"This onnxruntime cannot give {self._name} the bodies of control flow or of "
                "functions, so its other providers run them. Upgrade it to 1.24.4 or later."
            )
            return Offer([], [])
        try:
            self._discard_except([])
            refusals = self._compile_groups(host)
        except Exception as error:
            warn(f"{self._name} failed, so onnxruntime's other providers run the graph: {error}")
            raise
        for index, reason in refusals.items():
            node = host.nodes[index]
            # onnxruntime's own error would say only that the node has no provider.
            if f"{node.domain}.{node.op_type}" in self._own_operators and not node.provider:
                warn(f"{self._name} declined {node}, whose operator it defines: {reason}")
        lines = [
            f"{self._name} declined {host.nodes[index]}: {reason}".encode(errors="replace")
            for index, reason in sorted(refusals.items())
            if not host.nodes[index].provider
        ]
        return Offer([group.nodes for group in self._offered], lines)

    def kernel(self, inputs: Sequence[str], outputs: Sequence[str]) -> FusedKernel:
        """Return the kernel of the group that onnxruntime has fused into one node."""
        group = next((each for each in self._offered if set(each.outputs) == set(outputs)), None)
        if group is None:
            raise Fail(f"{self._name} was asked to compile {outputs}, which it did not offer.")
        compiled, self._has_fused = self._offered.pop(group), True
        if isinstance(compiled, str):
            raise Fail(compiled)
        return FusedKernel(compiled, [group.outputs.index(name) for name in outputs], inputs)

    def _compile_groups(self, host: HostGraph) -> dict[int, str]:
        """Fill `_offered`, regrouping while nodes are refused, and return the reasons for those."""
        whole = Conversion(host, range(len(host.nodes)), self._type_rules, {})
        unread = [host.nodes[index] for index in whole.refusals]
        needed = [*host.outputs, *(name for node in unread for name in node.inputs + node.captures)]
        claimed, reasons = self._device.claim(whole.graph(n for n in needed if n in whole.values))
        refusals = whole.refusals | _by_origin(whole, reasons)
        origins = [[whole.origin(node) for node in nodes] for nodes in claimed]
        grouper = Grouper(host, [[i for i in each if i is not None] for each in origins])
        while True:
            groups = grouper.groups(refusals)
            self._discard_except(groups)
            more = {
                i: why for each in groups for i, why in self._at_edge(host, whole, each).items()
            }
            for group in () if more else groups:
                if group not in self._offered:
                    more |= self._compile(host, whole, group)
            if not more:
                return refusals
            refusals |= more

    def _at_edge(self, host: HostGraph, whole: Conversion, group: HostGroup) -> dict[int, str]:
        """Refuse the nodes that would exchange with onnxruntime what a fused node cannot."""
        reasons = {}
        for name in (*group.inputs, *group.outputs):
            given, value = host.values[name], whole.values.get(name)
            if given.read is not None:
                continue
            if value is None or value.element_type != given.element_type:
                reasons[name] = "onnxruntime exchanges only tensors of known types with a plugin"
            elif (
                value.element_type is ElementType.STRING and not self._device.backend.device.is_host
            ):
                reasons[name] = "onnxruntime cannot copy strings to or from a device"
        return {
            index: f"{name!r} would pass between it and onnxruntime, but {reasons[name]}"
            for index in (group.nodes if reasons else ())
            for name in host.nodes[index].inputs + host.nodes[index].outputs
            if name in reasons
        }

    def _compile(self, host: HostGraph, whole: Conversion, group: HostGroup) -> dict[int, str]:
        """Add a group to `_offered`, or return the reasons for the nodes that stand in the way."""
        part = Conversion(host, group.nodes, self._type_rules, whole.values)
        if part.refusals:
            return part.refusals
        try:
            graph = part.graph(group.outputs)
            self._offered[group] = self._device.compile(graph, self._threads, self._config)
        except Refused as refused:
            first = next(iter(refused.reasons.values()))
            return _by_origin(part, refused.reasons) or dict.fromkeys(group.nodes, first)
        except OrtError as error:
            self._offered[group] = str(error)
        return {}

    def _discard_except(self, groups: Sequence[HostGroup]) -> None:
        for group in self._offered.keys() - groups:
            if isinstance(compiled := self._offered.pop(group), CompiledGroup):
                compiled.discard()


def _by_origin(conversion: Conversion, reasons: Mapping[Node, str]) -> dict[int, str]:
    origins = {conversion.origin(node): reason for node, reason in reasons.items()}
    return {index: reason for index, reason in origins.items() if index is not None}
