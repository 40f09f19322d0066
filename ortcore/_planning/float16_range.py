"""Keeps numbers beyond float16's range away from a device that cannot hold them.

Those that come from the model's constants are found when it is planned, and their nodes go to the
next provider. Those that arrive in a run are an error.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from ortcore._memory.copies import tensors_in, to_host
from ortcore._memory.device import DeviceState, host_can_use, owner_of
from ortcore._memory.pending_work import PendingWork
from ortcore.errors import InvalidArgument
from ortcore_providers import Array, Constant, Data, ElementType, Graph, Node, Value

ALLOW_OVERFLOW = "session.allow_float16_overflow"
FLOAT16_MAX = 65504.0

_WIDE = (ElementType.FLOAT, ElementType.DOUBLE, ElementType.BFLOAT16)
# The size of these operators' results does not follow from that of their first operand.
_BOUNDED = frozenset(
    """Atan Cos Erf GroupNormalization Hardmax HardSigmoid InstanceNormalization LayerNormalization
    LpNormalization RMSNormalization Sigmoid Sign Sin Softmax Softsign Tanh""".split()  # noqa: SIM905
)
# These operators' lowerings pass through sums or squares far larger than any operand or result.
_OUTGROWING = frozenset(
    """AveragePool DFT GlobalLpPool GroupNormalization InstanceNormalization LayerNormalization
    LpNormalization LpPool LRN Mean MeanVarianceNormalization NegativeLogLikelihoodLoss QLinearConv
    QLinearMatMul ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean RMSNormalization STFT
    com.microsoft.DynamicQuantizeMatMul com.microsoft.MatMulIntegerToFloat
    com.microsoft.QGemm""".split()  # noqa: SIM905
)


def lowering_may_overflow(node: Node) -> bool:
    """Whether the node's lowering may leave float16's range, though the node itself does not."""
    x = node.input(0)
    if x and node.op_type == "DequantizeLinear":  # It converts the integers before scaling them.
        return x.element_type in (ElementType.INT32, ElementType.UINT16, ElementType.UINT32)
    if x and x.shape and node.operator in ("LogSoftmax", "Softmax"):  # Each term is at most 1.
        length = x.shape[node.attributes["axis"] % len(x.shape)]
        return isinstance(length, int) and length > FLOAT16_MAX
    return node.operator in _OUTGROWING


def beyond_float16(array: Array) -> float | None:
    """Return a finite element that float16 cannot hold, if there is one."""
    if not any(array.dtype == each.dtype for each in _WIDE):
        return None
    with np.errstate(invalid="ignore"):
        if array.min(initial=0) >= -FLOAT16_MAX and array.max(initial=0) <= FLOAT16_MAX:
            return None
        large = array[np.isfinite(array) & (np.abs(array) > FLOAT16_MAX)]
    return float(large[0]) if large.size else None


def fits_float16(data: object) -> bool:
    """Whether float16's range holds every finite element of an array, or of a list of them."""
    if isinstance(data, list):
        return all(map(fits_float16, data))
    return not isinstance(data, np.ndarray) or beyond_float16(data) is None


def check_range(value: Value, data: Data, device: DeviceState, work: PendingWork) -> None:
    """Refuse data that `device` cannot hold. What is in its own memory is not read back."""
    for tensor in tensors_in(data):
        is_there = owner_of(tensor.buffer) is device and not host_can_use(tensor.buffer)
        is_suspect = tensor.element_type in _WIDE and not is_there
        if is_suspect and (number := beyond_float16(to_host(tensor, work).numpy())):
            raise InvalidArgument(
                f"{value.name!r} holds {number:g}, but {device.provider.name} computes in "
                f"float16's range, which ends at {FLOAT16_MAX:g}. Give it smaller numbers, use "
                f"another provider, or set the session's config entry {ALLOW_OVERFLOW} to 1."
            )


class RangeAnalysis:
    """Follows a model's large constants through its graph, bodies and expansions."""

    def __init__(self) -> None:
        self._constants: dict[Constant, float | None] = {}
        self.defaults: Mapping[Value, Constant] = {}
        """The model's initializers that a run may override. They count as constants."""
        self._large: dict[Value, str] = {}
        """The computed values that may be large, each with the constant that is the cause."""

    def refusals(self, graph: Graph) -> dict[Node, str]:
        """Return the nodes that may meet a large number. Call it on a graph before its bodies."""
        return {
            node: f"it computes in float16's range, but {cause} reaches this node"
            for node in graph.nodes
            if (cause := self._follow(node))
        }

    def _follow(self, node: Node) -> str | None:
        if node.operator in ("Shape", "Size"):
            return None
        causes = [cause for cause in self._causes(node) if cause]
        if not causes:
            return None
        for body in node.subgraphs:  # A loop may carry the number to its next iteration.
            self._large.update(dict.fromkeys(filter(_may_be_large, body.inputs), causes[0]))
        if node.operator not in _BOUNDED or any(map(self._cause, node.inputs[1:])):
            self._large.update(dict.fromkeys(filter(_may_be_large, node.writes), causes[0]))
        return causes[0]

    def _causes(self, node: Node) -> Iterator[str | None]:
        for value in node.reads:
            if not _is_idle_bound(node, value):
                yield self._cause(value)
        for name, attribute in node.attributes.items():
            if isinstance(attribute, Graph):
                yield from map(self._follow, attribute.nodes)
                yield from map(self._cause, attribute.outputs)
            elif isinstance(attribute, float | Constant) and (number := self._number(attribute)):
                yield f"{number:g}, from the attribute {name!r} of {node},"

    def _cause(self, value: Value | None) -> str | None:
        if value is None:
            return None
        if (constant := value.constant or self.defaults.get(value)) is None:
            return self._large.get(value)
        number = self._number(constant)
        return f"{number:g}, from the constant {value.name!r}," if number else None

    def _number(self, source: float | Constant) -> float | None:
        if not isinstance(source, Constant):
            return beyond_float16(np.array(source))
        if source.element_type in _WIDE and source not in self._constants:
            self._constants[source] = beyond_float16(source.numpy())
        return self._constants.get(source)


def _may_be_large(value: Value) -> bool:
    """A value with no element type is a sequence or an optional, which may hold floats."""
    return value.element_type in (*_WIDE, None)


def _is_idle_bound(node: Node, value: Value) -> bool:
    """Whether `value` is a Clip's negative minimum or positive maximum, which may be infinite."""
    if node.operator != "Clip" or value is node.inputs[0] or not value.constant:
        return False
    bound = value.constant.numpy()
    return bool((bound > 0).all() if value is not node.input(1) else (bound < 0).all())
